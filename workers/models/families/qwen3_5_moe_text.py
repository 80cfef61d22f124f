"""Qwen3.5 with experts in every layer, and a gated shared expert."""

from dataclasses import replace

from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.families import qwen2_moe, qwen3_5_text
from samebits.workers.models.settings import Settings


def _read_experts(config: Settings, layers: int) -> ExpertSpec:
    return replace(qwen2_moe.read_experts(config, layers), layers=tuple(range(layers)), normalize=True)


FAMILY = replace(
    qwen3_5_text.FAMILY,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    wrappers={"qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"},
    defaults={**qwen3_5_text.FAMILY.defaults, "num_key_value_heads": 2},
    read_experts=_read_experts,
)
