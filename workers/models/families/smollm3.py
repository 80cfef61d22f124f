"""SmolLM3: Llama with layers that have no rotary embedding."""

from dataclasses import replace

from samebits.workers.models.families.base import (
    FULL,
    SLIDING,
    Family,
)
from samebits.workers.models.rope_spec import NO_ROPE
from samebits.workers.models.settings import Settings
from samebits.workers.models.spec import ModelSpec


def _read_turning(config: Settings, layers: int) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has the rope."""
    if not config.has("no_rope_layers"):
        return [(layer + 1) % config.integer("no_rope_layer_interval", 4) != 0 for layer in range(layers)]
    if len(flags := config.indices("no_rope_layers")) < layers:
        config.invalid("no_rope_layers", f"a list with a 0 or a 1 for each of the {layers} layers")
    return [bool(flag) for flag in flags[:layers]]


def _read_layer_types(config: Settings, layers: int) -> list[str]:
    return [
        FULL if turns or not config.has("sliding_window") else SLIDING
        for turns in _read_turning(config, layers)
    ]


def _finish(config: Settings, spec: ModelSpec, types: list[str]) -> ModelSpec:
    layers = zip(spec.layer_specs, _read_turning(config, spec.layers), strict=True)
    return replace(
        spec, layer_specs=tuple(each if turns else replace(each, rope=NO_ROPE) for each, turns in layers)
    )


FAMILY = Family(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    defaults={"use_sliding_window": False, "tie_word_embeddings": True, "num_key_value_heads": 4},
    rope_theta=2e6,
    layer_types=(FULL, SLIDING),
    read_layer_types=_read_layer_types,
    finish=_finish,
)
