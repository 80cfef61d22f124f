"""Qwen2 and Qwen2.5: a bias on q, k and v."""

from samebits.workers.models.families.base import FULL, SLIDING, Biases, Family
from samebits.workers.models.settings import Settings


def _read_biases(config: Settings) -> Biases:
    config.flag("attention_bias")  # checked, though it has no effect here
    return Biases(qkv=True, output=False)


def read_layer_types(config: Settings, layers: int) -> list[str]:
    first = config.integer("max_window_layers", least=0) if config.has("sliding_window") else layers
    return [FULL if layer < first else SLIDING for layer in range(layers)]


WINDOW_DEFAULTS = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}


FAMILY = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults=WINDOW_DEFAULTS,
    layer_types=(FULL, SLIDING),
    read_biases=_read_biases,
    read_layer_types=read_layer_types,
)
