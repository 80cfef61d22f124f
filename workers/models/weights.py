"""A model's weights, each described as row ranges of checkpoint tensors. Nothing is read here."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from samebits.workers.checkpoints.rows import Rows
from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.spec import LatentSpec, ModelSpec
from samebits.workers.parallel.shard import UNCUT, WHOLE, Shard, Share

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Weight:
    """`parts`, one below the other. With `stack`, they form that many matrices of equal size."""

    parts: tuple[Rows, ...]
    stack: int | None = None
    dtype: torch.dtype = torch.bfloat16  # unless it stays FP8
    columns: Share = WHOLE  # of the columns that are read, those that are kept


Described = Iterator[tuple[str, Weight]]


def describe_weights(spec: ModelSpec, shard: Shard = UNCUT) -> dict[str, Weight]:
    """By the names that `load_model` knows them by. Those of a layer start with its number."""
    weights = {
        "embedding": _cut(shard.tensor, EMBEDDING, spec.vocab_size, spec.hidden_size),
        "final_gain": _whole("model.norm.weight", spec.hidden_size),
    }
    if not spec.tied_embeddings:
        weights["head"] = _cut(shard.tensor, HEAD, spec.vocab_size, spec.hidden_size)
    for layer in range(spec.layers):
        weights.update((f"{layer}.{name}", weight) for name, weight in _layer(spec, shard, layer))
    return weights


def is_spare(spec: ModelSpec, name: str) -> bool:
    """Whether a checkpoint may hold this tensor although the model does not use it."""
    skipped = tuple(f"model.layers.{spec.layers + extra}." for extra in range(spec.prediction_layers))
    return name.startswith(skipped) or name.endswith(".rotary_emb.inv_freq")


def _layer(spec: ModelSpec, shard: Shard, layer: int) -> Described:
    prefix = f"model.layers.{layer}"
    yield "attention_gain", _whole(f"{prefix}.input_layernorm.weight", spec.hidden_size)
    if spec.latent:
        yield from _latent_attention(spec, shard, spec.latent, f"{prefix}.self_attn")
    else:
        yield from _head_attention(spec, shard, f"{prefix}.self_attn")
    yield "mlp_gain", _whole(f"{prefix}.post_attention_layernorm.weight", spec.hidden_size)
    if spec.experts and layer in spec.experts.layers:
        yield from _experts(spec, shard, spec.experts, f"{prefix}.mlp")
    else:
        yield from _mlps(shard, "mlp", [f"{prefix}.mlp"], spec.hidden_size, spec.mlp_width)


def _head_attention(spec: ModelSpec, shard: Shard, prefix: str) -> Described:
    def qkv(kind: str, *columns: int) -> Weight:
        keys = spec.kv_heads, shard.of_kv_heads(spec.kv_heads)
        return _joined(
            Rows.whole(f"{prefix}.{role}_proj.{kind}", heads * spec.head_size, *columns).cut(share)
            for role, (heads, share) in {"q": (spec.heads, shard.tensor), "k": keys, "v": keys}.items()
        )

    yield "qkv", qkv("weight", spec.hidden_size)
    if spec.qkv_bias:
        yield "qkv.bias", qkv("bias")
    if spec.head_norms:
        yield "query_gain", _whole(f"{prefix}.q_norm.weight", spec.head_size)
        yield "key_gain", _whole(f"{prefix}.k_norm.weight", spec.head_size)
    output = Rows.whole(f"{prefix}.o_proj.weight", spec.hidden_size, spec.heads * spec.head_size)
    yield "output", _last(shard, [output])
    if spec.output_bias and not (shard.partial_sums and shard.tensor.index):  # a sum takes it once
        share = WHOLE if shard.partial_sums else shard.tensor
        yield "output.bias", _cut(share, f"{prefix}.o_proj.bias", spec.hidden_size)


def _latent_attention(spec: ModelSpec, shard: Shard, latent: LatentSpec, prefix: str) -> Described:
    def by_head(module: str, size: int, columns: int) -> list[Rows]:
        matrix = Rows.whole(f"{prefix}.{module}.weight", spec.heads * size, columns).cut(shard.tensor)
        return [matrix[start : start + size] for start in range(0, len(matrix.span), size)]

    def half_split(rows: Rows) -> list[Rows]:
        """The last `head_size` rows are rotated. The kernels pair row i with row i + head_size / 2."""
        first = len(rows.span) - spec.head_size
        return [rows[:first], rows[first::2], rows[first + 1 :: 2]] if latent.interleaved else [rows]

    def queries(module: str, columns: int) -> list[Rows]:
        heads = by_head(module, latent.plain_size + spec.head_size, columns)
        return [part for head in heads for part in half_split(head)]

    latents = half_split(
        Rows.whole(f"{prefix}.kv_a_proj_with_mqa.weight", latent.size + spec.head_size, spec.hidden_size)
    )
    if latent.query_rank:
        query_down = Rows.whole(f"{prefix}.q_a_proj.weight", latent.query_rank, spec.hidden_size)
        yield "down", _joined([query_down, *latents])
        yield "query_gain", _whole(f"{prefix}.q_a_layernorm.weight", latent.query_rank)
        yield "query_up", _joined(queries("q_b_proj", latent.query_rank))
    else:
        yield "down", _joined(queries("q_proj", spec.hidden_size) + latents)
    yield "latent_gain", _whole(f"{prefix}.kv_a_layernorm.weight", latent.size)
    ups = by_head("kv_b_proj", latent.plain_size + latent.value_size, latent.size)
    yield "key_up", _joined((head[: latent.plain_size] for head in ups), len(ups))
    yield "value_up", _joined((head[latent.plain_size :] for head in ups), len(ups))
    output = Rows.whole(f"{prefix}.o_proj.weight", spec.hidden_size, spec.heads * latent.value_size)
    yield "output", _last(shard, [output])


def _experts(spec: ModelSpec, shard: Shard, experts: ExpertSpec, prefix: str) -> Described:
    yield "router", _whole(f"{prefix}.gate.weight", experts.count, spec.hidden_size)
    if experts.router_bias:
        bias = Rows.whole(f"{prefix}.gate.e_score_correction_bias", experts.count)
        yield "router_bias", Weight((bias,), dtype=torch.float32)
    held = shard.experts_on(shard.experts.index, experts.count)
    cutting = UNCUT if shard.spreads_experts else shard
    modules = [f"{prefix}.experts.{expert}" for expert in held]
    for name, weight in _mlps(cutting, "experts", modules, spec.hidden_size, experts.width):
        parts = weight.parts
        if shard.spreads_experts:
            parts = tuple(replace(part, share=shard.experts) for part in parts)
        yield name, replace(weight, parts=parts, stack=len(held))
    if experts.shared_width:
        modules = [f"{prefix}.shared_experts"]
        yield from _mlps(cutting, "shared", modules, spec.hidden_size, experts.shared_width)


def _mlps(shard: Shard, name: str, modules: list[str], hidden: int, width: int) -> Described:
    gate_up = (f"{module}.{role}_proj.weight" for module in modules for role in ("gate", "up"))
    down = (f"{module}.down_proj.weight" for module in modules)
    yield (
        f"{name}.gate_up",
        _joined(Rows.whole(tensor, width, hidden).cut(shard.tensor) for tensor in gate_up),
    )
    yield f"{name}.down", _last(shard, [Rows.whole(tensor, hidden, width) for tensor in down])


def _last(shard: Shard, matrices: list[Rows]) -> Weight:
    """A block's last matrix."""
    if shard.partial_sums:
        return Weight(tuple(matrices), columns=shard.tensor)
    return _joined(matrix.cut(shard.tensor) for matrix in matrices)


def _whole(name: str, *shape: int) -> Weight:
    return Weight((Rows.whole(name, *shape),))


def _cut(share: Share, name: str, *shape: int) -> Weight:
    return Weight((Rows.whole(name, *shape).cut(share),))


def _joined(parts: Iterable[Rows], stack: int | None = None) -> Weight:
    return Weight(tuple(parts), stack)
