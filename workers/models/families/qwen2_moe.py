"""Qwen1.5's and Qwen2's mixture of experts, with a gated shared expert."""

from dataclasses import replace

from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.families import qwen2, qwen3_moe
from samebits.workers.models.families.base import FULL, SLIDING, Biases, Family
from samebits.workers.models.settings import Settings


def read_experts(config: Settings, layers: int) -> ExpertSpec:
    width = config.integer("shared_expert_intermediate_size")
    return replace(qwen3_moe.read_experts(config, layers), shared_width=width, shared_gate=True)


def _read_layer_types(config: Settings, layers: int) -> list[str]:
    last = config.integer("max_window_layers", least=0)
    return [SLIDING if layer % 2 == 0 and layer < last else FULL for layer in range(layers)]


FAMILY = Family(
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    defaults=qwen2.WINDOW_DEFAULTS,
    layer_types=(FULL, SLIDING),
    read_biases=lambda config: Biases(qkv=config.flag("qkv_bias", True), output=False),
    read_experts=read_experts,
    read_layer_types=_read_layer_types,
)
