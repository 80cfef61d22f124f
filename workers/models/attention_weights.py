"""The weights of each kind of attention."""

from dataclasses import replace

from samebits.workers.checkpoints.rows import Rows
from samebits.workers.models.spec import DeltaSpec, LatentSpec, LayerSpec, ModelSpec
from samebits.workers.models.weight import Described, Weight, cut, gain, joined, last, whole
from samebits.workers.parallel.shard import WHOLE, Shard


def head_attention(spec: ModelSpec, shard: Shard, layer: LayerSpec, prefix: str) -> Described:
    size, has_keys = layer.head_size, layer.source is None

    def qkv(kind: str, *columns: int) -> Weight:
        """Queries, keys, values, and then the output's gates."""
        both = Rows.whole(f"{prefix}.q_proj.{kind}", spec.heads * size * (1 + spec.output_gate), *columns)
        own = both.cut(shard.tensor)
        runs = [own[at : at + size] for at in range(0, len(own.span), size)]
        queries, gates = (runs[::2], runs[1::2]) if spec.output_gate else ([own], [])
        roles = ("kk" if layer.values_from_keys else "kv") if has_keys else ""
        keys = (Rows.whole(f"{prefix}.{role}_proj.{kind}", layer.kv_heads * size, *columns) for role in roles)
        return joined([*queries, *(part.cut(shard.of_kv_heads(layer.kv_heads)) for part in keys), *gates])

    yield "qkv", qkv("weight", spec.hidden_size)
    if spec.qkv_bias:
        yield "qkv.bias", qkv("bias")
    if spec.head_norms or spec.wide_norms:
        heads, kv_heads = (spec.heads, layer.kv_heads) if spec.wide_norms else (1, 1)
        yield "query_gain", gain(spec, f"{prefix}.q_norm", heads * size)
        if has_keys:
            yield "key_gain", gain(spec, f"{prefix}.k_norm", kv_heads * size)
    if spec.sinks:
        yield "sinks", cut(shard.tensor, f"{prefix}.sinks", spec.heads)
    yield "output", last(shard, [Rows.whole(f"{prefix}.o_proj.weight", spec.hidden_size, spec.heads * size)])
    if spec.output_bias and not (shard.partial_sums and shard.tensor.index):  # a sum takes it once
        share = WHOLE if shard.partial_sums else shard.tensor
        yield "output.bias", cut(share, f"{prefix}.o_proj.bias", spec.hidden_size)


def latent_attention(spec: ModelSpec, shard: Shard, latent: LatentSpec, prefix: str) -> Described:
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
        yield "down", joined([query_down, *latents])
        yield "query_gain", whole(f"{prefix}.q_a_layernorm.weight", latent.query_rank)
        yield "query_up", joined(queries("q_b_proj", latent.query_rank))
    else:
        yield "down", joined(queries("q_proj", spec.hidden_size) + latents)
    yield "latent_gain", whole(f"{prefix}.kv_a_layernorm.weight", latent.size)
    ups = by_head("kv_b_proj", latent.plain_size + latent.value_size, latent.size)
    yield "key_up", joined((head[: latent.plain_size] for head in ups), len(ups))
    yield "value_up", joined((head[latent.plain_size :] for head in ups), len(ups))
    output = Rows.whole(f"{prefix}.o_proj.weight", spec.hidden_size, spec.heads * latent.value_size)
    yield "output", last(shard, [output])


def delta_attention(spec: ModelSpec, shard: Shard, delta: DeltaSpec, prefix: str) -> Described:
    keys, values, heads = (
        delta.key_heads * delta.key_size,
        delta.value_heads * delta.value_size,
        delta.value_heads,
    )

    def split(module: str, sizes: list[int], runs: int = 1, columns: tuple[int, ...] = ()) -> list[Rows]:
        """This rank's rows of each part. The tensor repeats `runs` times a run of every part."""
        rows = Rows.whole(f"{prefix}.{module}.weight", sum(sizes), *(columns or (spec.hidden_size,)))
        parts = []
        for index, size in enumerate(sizes):
            starts = range(sum(sizes[:index]) // runs, sum(sizes), sum(sizes) // runs)
            pieces = [rows[start : start + size // runs] for start in starts]
            if runs == 1:
                parts.append(pieces[0].cut(shard.tensor))
            else:
                parts += (replace(piece, share=shard.tensor) for piece in pieces[shard.tensor.of(runs)])
        return parts

    if delta.by_key_head:
        yield "inputs", joined(split("in_proj_qkvz", [keys, keys, values, values], delta.key_heads))
        yield "gates", joined(split("in_proj_ba", [heads, heads], delta.key_heads))
    else:
        yield "inputs", joined(split("in_proj_qkv", [keys, keys, values]) + split("in_proj_z", [values]))
        yield "gates", joined(split("in_proj_b", [heads]) + split("in_proj_a", [heads]))
    yield "taps", joined(split("conv1d", [keys, keys, values], columns=(1, delta.taps)))
    yield "log_rates", cut(shard.tensor, f"{prefix}.A_log", heads)
    yield "step_biases", cut(shard.tensor, f"{prefix}.dt_bias", heads)
    yield "output_gain", whole(f"{prefix}.norm.weight", delta.value_size)  # which has no offset
    yield "output", last(shard, [Rows.whole(f"{prefix}.out_proj.weight", spec.hidden_size, values)])
