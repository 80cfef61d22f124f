"""What a model computes. Importing this does not import torch."""

import json
from dataclasses import dataclass, fields
from typing import Any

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
class Multipliers:
    """Granite's constants."""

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

    # These do not change the logits that given weights and tokens lead to.
    max_positions: int
    eos_token_ids: tuple[int, ...]
    uses_fp8: bool
    prediction_layers: int  # multi-token-prediction layers, which follow the others and are not loaded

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
