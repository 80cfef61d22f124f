"""Qwen2 and Qwen2.5: a bias on q, k and v."""

from samebits.workers.models.families.base import Biases, Family
from samebits.workers.models.settings import Settings


def _read_biases(config: Settings) -> Biases:
    config.flag("attention_bias")  # checked, though it has no effect here
    return Biases(qkv=True, output=False)


def read_first_window_layer(config: Settings) -> int:
    return config.integer("max_window_layers", least=0)


FAMILY = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults={"use_sliding_window": False, "max_window_layers": 28},
    read_biases=_read_biases,
    read_first_window_layer=read_first_window_layer,
)
