"""The part of the gated delta rule that needs no state, for all spans of a step at once."""

import triton
import triton.language as tl

from samebits.kernels import arithmetic
from samebits.kernels.attention import delta
from samebits.kernels.cuda.elementary import INFINITY, LOG2_E, exp2, over_one_plus_exp, tree_sum

SPAN = tl.constexpr(arithmetic.DELTA_SPAN)
RING = tl.constexpr(delta.RING)
_FIELDS = tl.constexpr(len(delta.Field))
_LEVELS = tl.constexpr(arithmetic.DELTA_SPAN.bit_length() - 1)
_L2_EPSILON = tl.constexpr(arithmetic.L2_EPSILON)
_SERIES = tl.constexpr(arithmetic.LOG2_SERIES)
_TERMS = tl.constexpr(len(arithmetic.LOG2_SERIES))
_MAX_HALVINGS = tl.constexpr(arithmetic.MAX_HALVINGS)
_EXP2_MAX = tl.constexpr(arithmetic.EXP2_MAX)
_UNITS = tl.constexpr(2.0**arithmetic.DECAY_BITS)


@triton.jit
def find_record(
    cache: tl.tensor, elements: tl.tensor, fields: tl.tensor, number: tl.tensor, RECORD: tl.constexpr
) -> tl.tensor:
    """A sequence's record of this number, as int16."""
    in_block = elements // RECORD.size
    block = tl.load(fields + _FIELDS + number // in_block).to(tl.int64)
    return cache + block * elements + number % in_block * RECORD.size


@triton.jit
def finite(x: tl.tensor, faults: tl.tensor, new: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """In bf16, with 0 for what is not finite. That sets the fault of its position, if that is `new`."""
    rounded = x.to(tl.bfloat16).to(tl.float32)
    good = tl.abs(rounded) < INFINITY
    tl.store(faults, 1, new & (tl.min(good.to(tl.int32), AXIS) == 0))
    return tl.where(good, rounded, 0.0).to(tl.bfloat16)


@triton.jit
def _load_inputs(
    sources: tl.tuple, places: tl.tuple, positions: tl.tensor, bounds: tl.tuple, RECORD: tl.constexpr
) -> tl.tensor:
    """fp32, from this step's rows or the ring. `places` are the columns in each."""
    rows, stride, ring = sources
    start, end = bounds
    new = tl.load(
        rows + positions.to(tl.int64) * stride + places[0], (positions >= start) & (positions < end), 0.0
    )
    kept = ring + (positions + RING) % RING * RECORD.row_size + places[1]
    old = tl.load(kept, (positions >= 0) & (positions < start), 0).to(tl.bfloat16, bitcast=True)
    return tl.where(positions >= start, new.to(tl.float32), old.to(tl.float32))


@triton.jit
def _convolve(
    sources: tl.tuple,
    taps: tl.tensor,
    firsts: tl.tuple,
    positions: tl.tensor,
    bounds: tl.tuple,
    SIZE: tl.constexpr,
    RECORD: tl.constexpr,
) -> tl.tensor:
    """One head, whose first channel in the step's rows and in the ring `firsts` gives."""
    columns = tl.arange(0, SIZE)[None, :]
    places, total = (firsts[0] + columns, firsts[1] + columns), tl.zeros((SPAN, SIZE), tl.float32)
    for tap in tl.static_range(RECORD.taps):
        x = _load_inputs(sources, places, positions[:, None] + (tap + 1 - RECORD.taps), bounds, RECORD)
        total += x * tl.load(taps + places[0] * RECORD.taps + tap).to(tl.float32)
    return over_one_plus_exp(total, total, False)


@triton.jit
def _unit(head: tl.tensor) -> tl.tensor:
    return head * tl.div_rn(1.0, tl.sqrt_rn(tree_sum(head * head) + _L2_EPSILON))


@triton.jit
def _halvings(gate: tl.tensor, log_rate: tl.tensor, step_bias: tl.tensor) -> tl.tensor:
    """-log2 of each position's decay, in fixed point."""
    y = (gate + step_bias) * LOG2_E
    small = exp2(tl.abs(y) * -1.0, True)
    u = tl.div_rn(small, small + 2.0)
    series = tl.fma(u * u, _SERIES[_TERMS - 1], _SERIES[_TERMS - 2])
    for i in tl.static_range(_TERMS - 2):
        series = tl.fma(series, u * u, _SERIES[_TERMS - 3 - i])
    rate = exp2(tl.minimum(log_rate * LOG2_E, _EXP2_MAX), True)
    return (tl.minimum(rate * (tl.maximum(y, 0.0) + u * series), _MAX_HALVINGS) * _UNITS).to(tl.int64)


@triton.jit
def _decay(halvings: tl.tensor) -> tl.tensor:
    return exp2(tl.maximum(halvings, 0).to(tl.float32) * (-1.0 / _UNITS), True)


@triton.jit
def _invert(links: tl.tensor) -> tl.tensor:
    """(I - links)^-1, by blocks along the diagonal that double in size."""
    rows, columns = tl.arange(0, SPAN)[:, None], tl.arange(0, SPAN)[None, :]
    # The first level multiplies by the identity.
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, links, 0.0)).to(tl.bfloat16)
    for level in tl.static_range(1, _LEVELS):
        across = tl.where((rows ^ columns) >> level == 1, links, 0.0).to(tl.bfloat16)
        inverse = tl.dot(inverse, tl.dot(across, inverse).to(tl.bfloat16), inverse.to(tl.float32)).to(
            tl.bfloat16
        )
    return inverse


@triton.jit
def prepare_span(
    inputs: tl.tuple,
    weights: tl.tuple,
    fields: tl.tensor,
    ring: tl.tensor,
    span: tl.tensor,
    faults: tl.tensor,
    outputs: tl.tuple,
    RECORD: tl.constexpr,
) -> None:
    """For the key head that is the grid's second index, and each of its value heads."""
    qkv, qkv_stride, gates, gate_stride = inputs
    taps, log_rates, step_biases = weights
    heads_out, values_out, mixers_out, factors_out = outputs
    size: tl.constexpr = RECORD.key_size
    head, lanes = tl.program_id(1), tl.arange(0, SPAN)
    start, end = tl.load(fields + 1), tl.load(fields + 2)
    shift, bounds = (tl.load(fields) - start).to(tl.int64), (start, end)
    positions = tl.load(fields + 3) + (span - tl.load(fields + 5)) * SPAN + lanes
    new = (positions >= start) & (positions < end)
    sources, gate_sources = (
        (qkv + shift * qkv_stride, qkv_stride, ring),
        (gates + shift * gate_stride, gate_stride, ring),
    )

    queries = _unit(_convolve(sources, taps, (head * size, 0), positions, bounds, size, RECORD))
    queries = (queries * RECORD.query_scale).to(tl.bfloat16)
    keys = _convolve(sources, taps, ((RECORD.key_heads + head) * size, size), positions, bounds, size, RECORD)
    keys = finite(_unit(keys), faults + shift + positions, new, 1)
    place = span.to(tl.int64) * RECORD.key_heads + head
    tile = heads_out + (place * 2 * SPAN + lanes[:, None]) * size + tl.arange(0, size)[None, :]
    tl.store(tile, queries)
    tl.store(tile + SPAN * size, keys)
    key_products, query_products = tl.dot(keys, keys.T), tl.dot(queries, keys.T)

    for member in tl.static_range(RECORD.group):
        own, slot = head * RECORD.group + member, place * RECORD.group + member
        firsts = 2 * RECORD.key_heads * size + own * RECORD.value_size, 2 * size + member * RECORD.value_size
        values = _convolve(sources, taps, firsts, positions, bounds, RECORD.value_size, RECORD)
        columns = tl.arange(0, RECORD.value_size)[None, :]
        tl.store(values_out + (slot * SPAN + lanes[:, None]) * RECORD.value_size + columns, values)

        write = _load_inputs(gate_sources, (own, RECORD.gates_at + member), positions, bounds, RECORD)
        places = RECORD.value_heads + own, RECORD.gates_at + RECORD.group + member
        forget = _load_inputs(gate_sources, places, positions, bounds, RECORD)
        betas = over_one_plus_exp(1.0, write, True)
        each = _halvings(
            forget, tl.load(log_rates + own).to(tl.float32), tl.load(step_biases + own).to(tl.float32)
        )
        halvings = tl.cumsum(each, 0)
        fades = _decay(halvings[:, None] - halvings[None, :])
        links = tl.where(
            lanes[None, :] < lanes[:, None], (key_products * fades) * (betas * -1.0)[:, None], 0.0
        )
        square = mixers_out + (slot * 2 * SPAN + lanes[:, None]) * SPAN + lanes[None, :]
        tl.store(square, _invert(links))
        tl.store(
            square + SPAN * SPAN, tl.where(lanes[None, :] <= lanes[:, None], query_products * fades, 0.0)
        )
        factors = factors_out + slot * 3 * SPAN + lanes
        tl.store(factors, betas)
        tl.store(factors + SPAN, _decay(halvings))
        tl.store(factors + 2 * SPAN, _decay(tl.sum(each) - halvings))
