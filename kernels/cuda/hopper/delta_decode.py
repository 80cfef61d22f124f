"""The gated delta rule for a step with one row for each sequence, in one kernel.

A program has one value head. It convolves only the new position, and finds the span's others in the record.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from samebits.kernels.cuda.delta_rule import records, span
from samebits.kernels.cuda.delta_rule.records import HEADER, SPAN
from samebits.kernels.cuda.elementary import over_one_plus_exp
from samebits.kernels.cuda.hopper.pipeline import Shared, column_numbers, load_async, row_numbers, rows_layout
from samebits.kernels.cuda.launch import admit_next, launch, wait_for_previous

WARPS = gl.constexpr(4)
_REGISTERS = 168  # so that three programs fit on a processor
# The warps divide a state's rows among them, and each has all of a span's small matrices.
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [WARPS.value, 1], [16, 8]))
_LEFT = gl.constexpr(gl.DotOperandLayout(0, _SUMS.value, 2))
_RIGHT = gl.constexpr(gl.DotOperandLayout(1, _SUMS.value, 2))
_RUNS = gl.constexpr(gl.DotOperandLayout(0, _SUMS.value, 8))
_LINE = gl.constexpr(gl.BlockedLayout([1], [32], [WARPS.value], [0]))
_SWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 0]))
_SLICE = gl.constexpr(32)  # of a state's columns, which pass through registers together
_NARROW = gl.constexpr(8)  # the narrowest right operand


@gluon.jit
def _down(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, _SUMS))[:, None]


@gluon.jit
def _across(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(0, _SUMS))[None, :]


@gluon.jit
def _dot(left: gl.tensor, right: gl.tensor, sums: gl.tensor = None) -> gl.tensor:
    """Of `left` and the transpose of `right`. Then neither moves between threads."""
    if sums is None:
        sums = gl.full([left.shape[0], right.shape[0]], 0.0, gl.float32, _SUMS)
    return hopper.mma_v2(
        gl.convert_layout(left, _LEFT), gl.convert_layout(right.permute([1, 0]), _RIGHT), sums
    )


@gluon.jit
def _dot_stored(left: Shared, right: Shared) -> gl.tensor:
    sums = gl.full([left.shape[0], right.shape[0]], 0.0, gl.float32, _SUMS)
    DEPTH: gl.constexpr = left.shape[1]
    for at in gl.static_range(0, DEPTH, _SLICE):
        columns = right.slice(at, _SLICE, 1).permute([1, 0]).load(_RIGHT)
        sums = hopper.mma_v2(left.slice(at, _SLICE, 1).load(_LEFT), columns, sums)
    return sums


@gluon.jit
def _inverse(keys: Shared, betas: gl.tensor, halvings: gl.tensor) -> gl.tensor:
    """The arithmetic's T. Its transpose is computed beside it, which costs less than transposing."""
    rows, columns = row_numbers(SPAN, _SUMS), column_numbers(SPAN, _SUMS)
    fades = span.decay(_down(halvings) - _across(halvings))
    links = span.links(_dot_stored(keys, keys), fades, _down(betas), rows, columns)
    inverse = span.first_level(links, rows, columns)
    transposed = gl.convert_layout(inverse.permute([1, 0]), _SUMS)
    for level in gl.static_range(1, span.LEVELS):
        inner = _dot(transposed, span.links_of_level(links, rows, columns, level)).to(gl.bfloat16)
        transposed = _dot(inner, inverse, transposed.to(gl.float32)).to(gl.bfloat16)
        inverse = _dot(inverse, inner, inverse.to(gl.float32)).to(gl.bfloat16)
    return inverse


@gluon.jit
def _updates(tiles: gl.tuple, betas: gl.tensor, halvings: gl.tensor) -> gl.tuple:
    """[rows of the state, positions], and which are at fault."""
    state, keys, values = tiles
    inverse = _inverse(keys, betas, halvings)
    predicted = _dot_stored(state, keys) * _across(span.decay(halvings))
    errors, bad = span.finite(
        (values.permute([1, 0]).load(_SUMS).to(gl.float32) - predicted) * _across(betas)
    )
    updates, worse = span.finite(_dot(errors, inverse))
    return updates, bad | worse


@gluon.jit
def _kept(
    record: gl.tensor, first: gl.tensor, end: gl.tensor, member: gl.tensor, RECORD: gl.constexpr
) -> gl.tuple:
    """A span's keys, values, write gates and decay gates. They are 0 from the position `end` on."""
    SIZE: gl.constexpr = RECORD.key_size
    ROWS: gl.constexpr = rows_layout(SPAN, SIZE, WARPS)
    positions, line = first + row_numbers(SPAN, ROWS), first + gl.arange(0, SPAN, _LINE)
    keys = records.convolved_rows(record, positions, RECORD) + column_numbers(SIZE, ROWS)
    gates = records.input_rows(record, line, RECORD) + RECORD.gates_at + member
    return (
        gl.load(keys, positions < end, 0.0),
        gl.load(keys + (1 + member) * SIZE, positions < end, 0.0),
        gl.load(gates, line < end, 0.0),
        gl.load(gates + RECORD.group, line < end, 0.0),
    )


@gluon.jit
def _regrouped(x: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Reorders a slice's columns, or restores them, so that a thread's sums lie side by side in memory."""
    pairs = x.reshape([x.shape[0], 4, 4, 2]).permute([0, 2, 1, 3])
    return gl.convert_layout(pairs.reshape([x.shape[0], _SLICE]), LAYOUT)


@gluon.jit
def _advance(
    tiles: gl.tuple,
    record: gl.tensor,
    member: gl.tensor,
    first: gl.tensor,
    rates: gl.tuple,
    RECORD: gl.constexpr,
) -> None:
    """Take the record's state over the whole span that starts at `first`."""
    SIZE: gl.constexpr = RECORD.key_size
    kept = _kept(record, first, first + SPAN, member, RECORD)
    tiles[1].store(kept[0])
    tiles[2].store(kept[1])
    betas, halvings = span.gate_factors(kept[2], kept[3], rates)
    async_copy.wait_group(0)
    tl.debug_barrier()
    whole = gl.max(halvings, 0)
    updates = _updates(tiles, betas, halvings)[0].to(gl.float32) * _across(span.decay(whole - halvings))
    faded, fade = gl.convert_layout(updates.to(gl.bfloat16), _LEFT), span.decay(whole)
    keys = records.convolved_rows(record, first + row_numbers(SPAN, _RUNS), RECORD) + column_numbers(
        _SLICE, _RUNS
    )
    places = record + (member * SIZE + row_numbers(SIZE, _RUNS)) * SIZE + column_numbers(_SLICE, _RUNS)
    for at in range(0, SIZE, _SLICE):
        part = _regrouped(records.load_state(places + at, first > 0, RECORD), _SUMS)
        part = hopper.mma_v2(faded, _regrouped(gl.load(keys + at), _RIGHT), part * fade)
        records.store_state(places + at, _regrouped(part, _RUNS), RECORD)
    tl.debug_barrier()


@gluon.jit
def _fetch_state(state: Shared, stored: gl.tensor, begun: gl.tensor) -> None:
    SIZE: gl.constexpr = state.shape[0]
    ROWS: gl.constexpr = rows_layout(SIZE, SIZE, WARPS)
    rows = row_numbers(SIZE, ROWS)
    load_async(state, stored + rows * SIZE + column_numbers(SIZE, ROWS), (rows >= 0) & begun)
    async_copy.commit_group()


@gluon.jit
def _convolve(
    token: gl.tensor,
    taps: gl.tensor,
    record: gl.tensor,
    position: gl.tensor,
    fault: gl.tensor,
    RECORD: gl.constexpr,
) -> gl.tensor:
    """The query, the key, the values and the values again, a warp each. This waits, and keeps them."""
    SIZE: gl.constexpr = RECORD.key_size
    PARTS: gl.constexpr = gl.BlockedLayout([1, SIZE // 32], [1, 32], [WARPS, 1], [1, 0])
    own, part = gl.program_id(0), gl.minimum(row_numbers(WARPS, PARTS), 2)
    columns, is_values = column_numbers(SIZE, PARTS), part == 2
    channels = (part * RECORD.key_heads + gl.where(is_values, own, own // RECORD.group)) * SIZE + columns
    in_ring = (part + gl.where(is_values, own % RECORD.group, 0)) * SIZE + columns
    weights = taps + channels * RECORD.taps
    total = gl.zeros((WARPS, SIZE), gl.float32, PARTS)
    for tap in gl.static_range(RECORD.taps - 1):
        at = position + tap + 1 - RECORD.taps
        x = gl.load(records.input_rows(record, at, RECORD) + in_ring, at >= 0, 0.0)
        total += x.to(gl.float32) * gl.load(weights + tap).to(gl.float32)
    last = gl.load(weights + RECORD.taps - 1).to(gl.float32)
    wait_for_previous()
    x = gl.load(token + channels)
    total += x.to(gl.float32) * last
    total = over_one_plus_exp(total, total, False)
    unit = total * gl.convert_layout(span.inverse_lengths(total), PARTS)
    key, bad = span.finite(unit)
    result = gl.where(part == 1, key, gl.where(is_values, total, unit * RECORD.query_scale).to(gl.bfloat16))
    # A key head's programs all write the same query and key.
    gl.store(records.input_rows(record, position, RECORD) + in_ring, x)
    gl.store(records.convolved_rows(record, position, RECORD) - SIZE + in_ring, result, part > 0)
    gl.store(fault + 0 * channels, 1, bad & (part == 1))
    return result


@gluon.jit(do_not_specialize=["first_record"])
def _decode(
    inputs: gl.tuple,
    weights: gl.tuple,
    out: gl.tensor,
    faults: gl.tensor,
    step: gl.tensor,
    cache: gl.tensor,
    elements: gl.tensor,
    first_record: gl.tensor,
    FIELDS: gl.constexpr,
    RECORD: gl.constexpr,
) -> None:
    """No other kernel of the step uses these records, so it starts on them before it waits."""
    SIZE: gl.constexpr = RECORD.key_size
    qkv, qkv_stride, gates, gate_stride = inputs
    own, row = gl.program_id(0), gl.program_id(1).to(gl.int64)
    member, fields = own % RECORD.group, step + HEADER + row * FIELDS
    admit_next()
    if row >= gl.load(step):
        wait_for_previous()
        return
    position, before, after = gl.load(fields + 1), gl.load(fields + 3), gl.load(fields + 4)
    record = records.find_record(cache, elements, fields, first_record + own // RECORD.group, RECORD)
    stored, rates = record + member * SIZE * SIZE, (gl.load(weights[1] + own), gl.load(weights[2] + own))
    state = gl.allocate_shared_memory(gl.bfloat16, [SIZE, SIZE], _SWIZZLED)
    keys = gl.allocate_shared_memory(gl.bfloat16, [SPAN, SIZE], _SWIZZLED)
    values = gl.allocate_shared_memory(gl.bfloat16, [SPAN, SIZE], _SWIZZLED)
    if before < after:
        _fetch_state(state, stored, before > 0)
        _advance((state, keys, values), record, member, before, rates, RECORD)
    _fetch_state(state, stored, after > 0)
    old_keys, old_values, writes, forgets = _kept(record, after, position, member, RECORD)

    parts = _convolve(qkv + row * qkv_stride, weights[0], record, position, faults + row, RECORD)
    write, forget = (
        gl.load(gates + row * gate_stride + own),
        gl.load(gates + row * gate_stride + RECORD.value_heads + own),
    )
    kept_gates = records.input_rows(record, position, RECORD) + RECORD.gates_at + member
    gl.store(kept_gates, write)
    gl.store(kept_gates + RECORD.group, forget)
    lanes, lane = gl.arange(0, SPAN, _LINE), position - after
    betas, halvings = span.gate_factors(
        gl.where(lanes == lane, write, writes), gl.where(lanes == lane, forget, forgets), rates
    )

    new = gl.allocate_shared_memory(gl.bfloat16, [_NARROW, SIZE], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    new.slice(0, WARPS).store(parts)
    ROWS: gl.constexpr = old_keys.type.layout
    is_new = row_numbers(SPAN, ROWS) == lane
    keys.store(gl.where(is_new, new.slice(1, 1).load(ROWS), old_keys))
    values.store(gl.where(is_new, new.slice(2, 1).load(ROWS), old_values))
    async_copy.wait_group(0)
    tl.debug_barrier()

    updates, bad = _updates((state, keys, values), betas, halvings)
    # Only the first column of a product with `new` counts: that of the query.
    own_halvings = gl.max(gl.where(lanes <= lane, halvings, 0), 0)
    mixer = _dot_stored(keys, new) * _down(span.decay(own_halvings - halvings))
    mixer = gl.where(row_numbers(SPAN, _SUMS) <= lane, mixer, 0.0).to(gl.bfloat16)
    mixed = _dot(updates, mixer.permute([1, 0]), _dot_stored(state, new) * span.decay(own_halvings))
    rows, columns = row_numbers(SIZE, _SUMS), column_numbers(_NARROW, _SUMS)
    gl.store(out + (row * RECORD.value_heads + own) * SIZE + rows + columns, mixed, columns == 0)
    spoilt = gl.max((bad & (column_numbers(SPAN, _SUMS) == lane)).to(gl.int32), 1)[:, None]
    gl.store(faults + row + 0 * rows, 1, spoilt > 0)


def decode(sequences: int, heads: int, *arguments: object) -> None:
    launch(_decode, (heads, sequences), *arguments, num_warps=WARPS.value, maxnreg=_REGISTERS)
