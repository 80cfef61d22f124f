"""A model's weights, each described as row ranges of checkpoint tensors. Nothing is read here."""

import re

from samebits.workers.models.attention_weights import delta_attention, head_attention, latent_attention
from samebits.workers.models.mlp_weights import mixture, mlps
from samebits.workers.models.spec import ModelSpec
from samebits.workers.models.weight import Described, Weight, cut, gain, whole
from samebits.workers.parallel.shard import UNCUT, Shard

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_KEYS_OF_A_LAYER = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_")


def describe_weights(spec: ModelSpec, shard: Shard = UNCUT) -> dict[str, Weight]:
    """By the names that `load_model` knows them by. Those of a layer start with its number."""
    weights = {
        "embedding": cut(shard.tensor, EMBEDDING, spec.vocab_size, spec.hidden_size),
        "final_gain": gain(spec, "model.norm", spec.hidden_size),
    }
    if not spec.tied_embeddings:
        weights["head"] = cut(shard.tensor, HEAD, spec.vocab_size, spec.hidden_size)
    if width := spec.layers * spec.per_layer_size:
        weights |= {
            "per_layer_embedding": cut(
                shard.tensor, "model.embed_tokens_per_layer.weight", spec.vocab_size, width
            ),
            "per_layer_projection": whole("model.per_layer_model_projection.weight", width, spec.hidden_size),
            "per_layer_gain": gain(spec, "model.per_layer_projection_norm", spec.per_layer_size),
        }
    for layer in range(spec.layers):
        weights.update((f"{layer}.{name}", weight) for name, weight in _layer(spec, shard, layer))
    return weights


def is_spare(spec: ModelSpec, name: str) -> bool:
    """Whether a checkpoint may hold this tensor although the model does not use it."""
    if (keys := _KEYS_OF_A_LAYER.match(name)) and int(keys[1]) < spec.layers:
        return spec.layer(int(keys[1])).source is not None
    skipped = tuple(f"model.layers.{spec.layers + extra}." for extra in range(spec.prediction_layers))
    return name.startswith(skipped) or name.endswith(".rotary_emb.inv_freq")


_NORMS = {
    "before": {"attention_gain": "input", "mlp_gain": "post_attention"},
    "after": {"attention_output_gain": "post_attention", "mlp_output_gain": "post_feedforward"},
}
_NORMS["around"] = _NORMS["after"] | {"attention_gain": "input", "mlp_gain": "pre_feedforward"}


def _layer(spec: ModelSpec, shard: Shard, index: int) -> Described:
    prefix, layer, hidden = f"model.layers.{index}", spec.layer(index), spec.hidden_size
    for name, module in _NORMS[spec.norms].items():
        yield name, gain(spec, f"{prefix}.{module}_layernorm", hidden)
    if spec.latent:
        yield from latent_attention(spec, shard, spec.latent, f"{prefix}.self_attn")
    elif spec.delta and layer.linear:
        yield from delta_attention(spec, shard, spec.delta, f"{prefix}.linear_attn")
    else:
        yield from head_attention(spec, shard, layer, f"{prefix}.self_attn")
    experts = spec.experts if spec.has_experts(index) else None
    if experts:
        yield from mixture(spec, shard, experts, prefix)
    if not experts or experts.beside_mlp:
        yield from mlps(shard, "mlp", [f"{prefix}.mlp"], hidden, layer.mlp_width)
    if size := spec.per_layer_size:
        yield "per_layer_gate", whole(f"{prefix}.per_layer_input_gate.weight", size, hidden)
        yield "per_layer_output", whole(f"{prefix}.per_layer_projection.weight", hidden, size)
        yield "per_layer_gain", gain(spec, f"{prefix}.post_per_layer_input_norm", hidden)
    if spec.layer_scales:
        yield "scale", whole(f"{prefix}.layer_scalar", 1)
