"""gpt-oss: windows and sinks, and experts with biases and a clamped activation, in MXFP4."""

from dataclasses import replace

from samebits.workers.checkpoints.expert_names import ExpertNames
from samebits.workers.models.families import (
    mixtral,
)
from samebits.workers.models.families.base import FULL, SLIDING, Family, every_nth_full
from samebits.workers.models.settings import Settings
from samebits.workers.models.spec import ActivationSpec, ModelSpec

_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_EXPERTS = ExpertNames(
    router="mlp.router.weight",
    gate="mlp.experts.gate_up_proj",
    up="mlp.experts.gate_up_proj",
    down="mlp.experts.down_proj",
    interleaved=True,
)


def _finish(config: Settings, spec: ModelSpec, types: list[str]) -> ModelSpec:
    slope, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)
    return replace(spec, activation=ActivationSpec("clamped", slope, limit), sinks=True)


FAMILY = Family(
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    defaults={
        "head_dim": 64,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "sliding_window": 128,
        "rope_parameters": _ROPE,
    },
    rope_theta=150000.0,
    layer_types=(FULL, SLIDING),
    quantization="mxfp4",
    read_experts=lambda config, layers: replace(mixtral.read_experts(config, layers), biases=True),
    read_layer_types=lambda config, layers: every_nth_full(2, layers),
    finish=_finish,
    published_experts=_EXPERTS,
    in_memory_experts=_EXPERTS,
)
