"""From a configuration to what differs between its layers: their types, windows and ropes."""

from dataclasses import replace

from samebits.workers.models.families.base import FULL, LINEAR, SLIDING, Family
from samebits.workers.models.rope_spec import RopeSpec, read_rope, rope_of_layer_type
from samebits.workers.models.settings import Settings
from samebits.workers.models.spec import ModelSpec


def read_ropes(config: Settings, family: Family, positions: int) -> dict[str, RopeSpec]:
    """For full layers and for windowed ones."""
    if family.read_window_theta is None:
        return dict.fromkeys(
            (FULL, SLIDING), read_rope(config, family.rope_theta, positions, family.extra_keys)
        )
    full = read_rope(
        rope_of_layer_type(config, FULL) or config, family.rope_theta, positions, family.extra_keys
    )
    theta, own = family.read_window_theta(config, full.theta), rope_of_layer_type(config, SLIDING)
    return {
        FULL: full,
        SLIDING: read_rope(own, theta, positions, family.extra_keys) if own else RopeSpec(theta, None),
    }


def with_layers(config: Settings, family: Family, spec: ModelSpec, ropes: dict[str, RopeSpec]) -> ModelSpec:
    """Also has the family `finish` the spec."""
    types = config.for_each_layer(
        "layer_types", family.layer_types, family.read_layer_types(config, spec.layers)
    )
    window = _read_window(config, family, types, spec.max_positions)
    usual = spec.layer(0)
    by_type = {
        FULL: usual,
        SLIDING: replace(usual, rope=ropes[SLIDING], window=window),
        LINEAR: replace(usual, linear=True),
    }
    spec = family.finish(config, replace(spec, layer_specs=tuple(by_type[kind] for kind in types)), types)
    for layer in spec.layer_specs:
        if spec.heads % layer.kv_heads or layer.head_size % 2:
            config.invalid(
                config.key_in_use("per_layer_config", "global_head_dim"), "of even heads in whole groups"
            )
        if int(layer.head_size * layer.rope.fraction) % 2 and not layer.rope.proportional:
            config.invalid("partial_rotary_factor", f"an even share of a head's {layer.head_size} elements")
    return replace(spec, layer_specs=()) if set(spec.layer_specs) == {usual} else spec


def _read_window(config: Settings, family: Family, types: list[str], positions: int) -> int:
    """A window that holds all positions is none, also in the fingerprint."""
    if not config.flag("use_sliding_window", True):
        return 0
    if SLIDING not in family.layer_types and config.integer("sliding_window", positions) < positions:
        config.refuse("sliding_window")
    window = config.integer("sliding_window") if SLIDING in types else 0
    return window if window < positions else 0
