"""Qwen3: a norm on each query and key head."""

from samebits.workers.models.families import qwen2
from samebits.workers.models.families.base import FULL, SLIDING, Family

FAMILY = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    defaults=qwen2.WINDOW_DEFAULTS | {"head_dim": 128},
    head_norms=True,
    layer_types=(FULL, SLIDING),
    read_layer_types=qwen2.read_layer_types,
)
