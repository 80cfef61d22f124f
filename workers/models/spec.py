"""What a model computes. Importing this does not import torch."""

import json
from dataclasses import dataclass, fields
from typing import Any, Literal

from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.rope_spec import RopeSpec


@dataclass(frozen=True)
class LatentSpec:
    """The sizes of multi-head latent attention."""

    query_rank: int  # 0 if queries are projected in one step
    size: int
    plain_size: int  # of the part of a query or key that is not rotated
    value_size: int
    interleaved: bool  # whether the checkpoint stores rotary pairs side by side


@dataclass(frozen=True)
class DeltaSpec:
    """The sizes of Gated DeltaNet."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    by_key_head: bool  # whether the checkpoint joins the projections, and orders their rows by key head


@dataclass(frozen=True)
class ActivationSpec:
    """The fields of kernels.interface.Activation, which cannot be imported without torch."""

    kind: Literal["silu", "gelu", "clamped"] = "silu"
    slope: float = 0.0
    limit: float = 0.0


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """What may differ between the layers of a model."""

    rope: RopeSpec
    head_size: int
    kv_heads: int
    mlp_width: int
    linear: bool = False  # it has Gated DeltaNet in place of attention
    window: int = 0
    values_from_keys: bool = False  # one projection gives both
    source: int | None = None  # the earlier layer whose keys and values it reads


@dataclass(frozen=True)
class Multipliers:
    """Constant factors."""

    embedding: float = 1.0
    attention: float | None = None  # replaces the usual softmax scale
    residual: float = 1.0
    logits: float = 1.0


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Give a new field, here or in a part, a plain default that means what models did without it.

    Then no fingerprint changes, and a spec that was pickled earlier still has every field.
    """

    vocab_size: int
    hidden_size: int
    layers: int
    mlp_width: int  # 0 if every layer has experts
    epsilon: float
    tied_embeddings: bool
    heads: int
    kv_heads: int  # 1 with MLA
    head_size: int  # with MLA, the size of the rotated part alone
    qkv_bias: bool
    output_bias: bool
    head_norms: bool
    rope: RopeSpec
    latent: LatentSpec | None
    experts: ExpertSpec | None
    multipliers: Multipliers

    layer_specs: tuple[LayerSpec, ...] = ()  # empty if the fields above describe every layer
    delta: DeltaSpec | None = None
    activation: ActivationSpec = ActivationSpec()
    norms: Literal["before", "after", "around"] = "before"  # each block
    gain_offset: float = 0.0  # added to the stored gains
    wide_norms: bool = False  # of all query heads together, and of all key heads
    value_norms: bool = False
    output_gate: bool = False
    sinks: bool = False
    per_layer_size: int = 0  # of an embedding that each layer has for itself
    layer_scales: bool = False
    logit_cap: float = 0.0

    # These do not change the logits that given weights and tokens lead to.
    max_positions: int
    eos_token_ids: tuple[int, ...]
    uses_fp8: bool
    prediction_layers: int  # multi-token-prediction layers, which follow the others and are not loaded
    uses_mxfp4: bool = False

    def layer(self, index: int) -> LayerSpec:
        if self.layer_specs:
            return self.layer_specs[index]
        return LayerSpec(
            rope=self.rope, head_size=self.head_size, kv_heads=self.kv_heads, mlp_width=self.mlp_width
        )

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    @property
    def uses_mla(self) -> bool:
        return self.latent is not None

    @property
    def uses_experts(self) -> bool:
        return self.experts is not None

    def canonical(self) -> str:
        """Everything in the configuration that affects bits, however it was spelled."""
        written = _written_fields(self)
        for name in ("max_positions", "eos_token_ids", "uses_fp8", "prediction_layers"):
            del written[name]
        written.pop("uses_mxfp4", None)
        return json.dumps(written, default=_written_fields, sort_keys=True, separators=(",", ":"))


# Released fingerprints include these even at their defaults. Never add to this, or remove from it.
_ALWAYS_WRITTEN = {
    ExpertSpec: {"shared_width", "router_bias", "scoring", "scale", "groups", "top_groups", "group_leaders"},
    Multipliers: {"embedding", "attention", "residual", "logits"},
}


def _written_fields(part: Any) -> dict[str, Any]:
    """A field at its default is left out, so that adding one changes no existing model's fingerprint."""
    always = {name for kind, names in _ALWAYS_WRITTEN.items() if isinstance(part, kind) for name in names}
    return {
        field.name: getattr(part, field.name)
        for field in fields(part)
        if field.name in always or getattr(part, field.name) != field.default
    }
