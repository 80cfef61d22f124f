"""Qwen3: a norm on each query and key head."""

from samebits.workers.models.families import qwen2
from samebits.workers.models.families.base import Family

FAMILY = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    defaults={"use_sliding_window": False, "max_window_layers": 28, "head_dim": 128},
    head_norms=True,
    read_first_window_layer=qwen2.read_first_window_layer,
)
