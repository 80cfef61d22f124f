"""The rotary embedding that a configuration asks for, in the spelling of transformers 4 or 5."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path

from samebits.workers.models.settings import Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_max_position_embeddings: int
    low_freq_factor: float
    high_freq_factor: float


@dataclass(frozen=True)
class YarnScaling:
    """0 stands for a setting that was not given."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    attention_factor: float
    mscale: float
    mscale_all_dim: float


Scaling = LinearScaling | Llama3Scaling | YarnScaling


@dataclass(frozen=True)
class RopeSpec:
    theta: float
    scaling: Scaling | None
    fraction: float = 1.0  # of a head that turns
    proportional: bool = False  # the pairs span the whole head, and those past the fraction stand still
    # Queries grow by this times ln(1 + position // query_period).
    query_growth: float = 0.0
    query_period: int = 0


NO_ROPE = RopeSpec(1.0, None, fraction=0.0)


def read_rope(config: Settings, default_theta: float, max_positions: int, keys: Collection[str]) -> RopeSpec:
    """`keys` are those of the rope's settings that only some families take."""
    parameters = config.section("rope_parameters")
    rope = config.section("rope_scaling") if config.values.get("rope_scaling") else parameters
    holder = next((place for place in (rope, parameters) if place.has("rope_theta")), config)
    theta = holder.number("rope_theta", default_theta)
    if theta <= 1:
        holder.invalid("rope_theta", "above 1")
    fraction = 1.0
    for place in (config, parameters, rope):
        if "partial_rotary_factor" not in keys:
            place.choice("partial_rotary_factor", [1.0], 1.0)
        elif (fraction := place.number("partial_rotary_factor", fraction)) > 1:
            place.invalid("partial_rotary_factor", "at most 1")

    kinds = ["default", "linear", "llama3", "yarn", *(["proportional"] if "proportional" in keys else [])]
    kind = rope.choice(rope.key_in_use("rope_type", "type"), kinds, "default")
    scaling = _read_scaling(rope, kind, max_positions)
    # "finetuned" matters only to dynamic YaRN.
    known = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "finetuned", "attn_factor", *keys}
    known.update(field.name for field in (fields(scaling) if scaling else ()))
    for key in filter(rope.has, sorted(rope.values.keys() - known)):
        rope.refuse(key, "If the model is right without it, remove it from the file.")
    if rope.has("attn_factor"):
        _warn_of_attn_factor(rope.path, rope.prefix)
    growth = rope.number("llama_4_scaling_beta", 0, zero=True)
    period = rope.integer("original_max_position_embeddings") if growth else 0
    return RopeSpec(theta, scaling, fraction, kind == "proportional", growth, period)


def rope_of_layer_type(config: Settings, layer_type: str) -> Settings | None:
    """For `read_rope`, if the file has rope parameters for each type of layer."""
    by_type = config.section("rope_parameters")
    if not by_type.has(layer_type):
        return None
    return Settings(config.path, {"rope_parameters": by_type.section(layer_type).values}, f"({layer_type}) ")


@cache  # a start reads the file several times
def _warn_of_attn_factor(path: Path, prefix: str) -> None:
    logger.warning(
        "%s sets %sattn_factor, which is ignored, as in transformers. YaRN's amplitude is attention_factor.",
        path,
        prefix,
    )


def _read_scaling(rope: Settings, kind: str, max_positions: int) -> Scaling | None:
    if kind == "default" or (kind == "proportional" and not rope.has("factor")):
        return None
    if kind in ("linear", "proportional"):
        return LinearScaling(rope.number("factor"))
    original = rope.integer("original_max_position_embeddings", max_positions)
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high < low:
            rope.invalid("high_freq_factor", "at least low_freq_factor")
        return Llama3Scaling(rope.number("factor"), original, low, high)
    return YarnScaling(
        factor=rope.number("factor", max_positions / original),
        original_max_position_embeddings=original,
        beta_fast=rope.number("beta_fast", 32),
        beta_slow=rope.number("beta_slow", 1),
        truncate=rope.flag("truncate", True),
        attention_factor=rope.number("attention_factor") if rope.has("attention_factor") else 0.0,
        mscale=rope.number("mscale", 0, zero=True),
        mscale_all_dim=rope.number("mscale_all_dim", 0, zero=True),
    )
