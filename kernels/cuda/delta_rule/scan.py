"""Taking each state through its prepared spans, and then filling the rings."""

import triton
import triton.language as tl

from samebits.kernels.cuda.delta_rule import records, span
from samebits.kernels.cuda.delta_rule.records import HEADER, RING, SPAN
from samebits.kernels.cuda.launch import follow_previous

_NEVER = tl.constexpr(2**31 - 1)


@triton.jit
def _scan_spans(
    state: tl.tensor,
    faulty: tl.tensor,
    spans: tl.tuple,
    sequence: tl.tuple,
    prepared: tl.tuple,
    out: tl.tensor,
    RECORD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Those from one position to another. `faulty` holds the first position at which each place was."""
    heads, values, squares, factors = prepared
    start, end, shift, first_span = sequence
    size: tl.constexpr = RECORD.key_size
    own, lanes, columns = tl.program_id(1), tl.arange(0, SPAN), tl.arange(0, size)[None, :]
    rows = tl.program_id(2) * state.shape[0] + tl.arange(0, state.shape[0])
    for first in range(spans[0], spans[1], SPAN):
        number = (first_span + first // SPAN).to(tl.int64)
        slot, place = number * RECORD.value_heads + own, number * RECORD.key_heads + own // RECORD.group
        tile = heads + (place * 2 * SPAN + lanes[:, None]) * size + columns
        square = squares + (slot * 2 * SPAN + lanes[:, None]) * SPAN + lanes[None, :]
        factor = factors + slot * 3 * SPAN
        keys, fades = tl.load(tile + SPAN * size), tl.load(factor + SPAN + lanes)[None, :]
        targets = tl.load(values + (slot * SPAN + lanes[None, :]) * RECORD.value_size + rows[:, None])
        positions = (first + lanes)[None, :]
        new = (positions >= start) & (positions < end)

        rounded = records.upper_half(state)
        errors = (targets.to(tl.float32) - tl.dot(rounded, keys.T) * fades) * tl.load(factor + lanes)[None, :]
        errors, bad = span.finite(errors)
        updates, worse = span.finite(tl.dot(errors, tl.load(square).T))
        faulty = tl.minimum(faulty, tl.where((bad | worse) & new, positions, _NEVER))
        faded = (updates.to(tl.float32) * tl.load(factor + 2 * SPAN + lanes)[None, :]).to(tl.bfloat16)
        state = tl.dot(faded, keys, state * tl.load(factor + 2 * SPAN - 1))
        mixed = tl.dot(updates, tl.load(square + SPAN * SPAN).T, tl.dot(rounded, tl.load(tile).T) * fades)
        tl.store(
            out + ((shift + positions) * RECORD.value_heads + own) * RECORD.value_size + rows[:, None],
            mixed,
            new,
        )
    return state, faulty


@triton.jit(do_not_specialize=["first_record"])
def scan(
    prepared: tl.tuple,
    out: tl.tensor,
    ROWS: tl.constexpr,
    faults: tl.tensor,
    step: tl.tensor,
    cache: tl.tensor,
    elements: tl.tensor,
    first_record: tl.tensor,
    FIELDS: tl.constexpr,
    RECORD: tl.constexpr,
) -> None:
    """A program has ROWS rows of one value head's state. It reports a sequence's first fault, if not all."""
    size: tl.constexpr = RECORD.key_size
    own, rows = tl.program_id(1), tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    follow_previous()
    if tl.program_id(0) < tl.load(step):
        fields = step + HEADER + tl.program_id(0) * FIELDS
        start, end = tl.load(fields + 1), tl.load(fields + 2)
        before, after = tl.load(fields + 3), tl.load(fields + 4)
        shift = (tl.load(fields) - start).to(tl.int64)
        sequence = start, end, shift, tl.load(fields + 5) - before // SPAN
        record = records.find_record(cache, elements, fields, first_record + own // RECORD.group, RECORD)
        stored = (
            record
            + (own % RECORD.group * RECORD.value_size + rows[:, None]) * size
            + tl.arange(0, size)[None, :]
        )
        state = records.load_state(
            stored, 0 * rows[:, None] < before, RECORD
        )  # a sequence starts with no state
        faulty = tl.full((ROWS, SPAN), _NEVER, tl.int32)
        state, faulty = _scan_spans(state, faulty, (before, after), sequence, prepared, out, RECORD)
        if before < after:
            records.store_state(stored, state, RECORD)
        faulty = tl.min(_scan_spans(state, faulty, (after, end), sequence, prepared, out, RECORD)[1], 0)
        tl.store(faults + shift + faulty, 1, faulty < _NEVER)


@triton.jit
def _copy(sources: tl.tensor, targets: tl.tensor, wanted: tl.tensor, COUNT: tl.constexpr) -> None:
    columns = tl.arange(0, COUNT)[None, :]
    tl.store(
        targets[:, None] + columns, tl.load(sources[:, None] + columns, wanted[:, None]), wanted[:, None]
    )


@triton.jit(do_not_specialize=["first_record"])
def keep(
    inputs: tl.tuple,
    prepared: tl.tuple,
    faults: tl.tensor,
    step: tl.tensor,
    cache: tl.tensor,
    elements: tl.tensor,
    first_record: tl.tensor,
    FIELDS: tl.constexpr,
    RECORD: tl.constexpr,
) -> None:
    """A kernel of its own, because a long step overwrites rows of the ring that its first span reads."""
    size: tl.constexpr = RECORD.key_size
    own = tl.program_id(1)
    head, member = own // RECORD.group, own % RECORD.group
    follow_previous()
    if tl.program_id(0) < tl.load(step):
        fields = step + HEADER + tl.program_id(0) * FIELDS
        record = records.find_record(cache, elements, fields, first_record + head, RECORD)
        start, positions = tl.load(fields + 1), tl.load(fields + 2) - RING + tl.arange(0, RING)
        new, rows = positions >= start, (tl.load(fields) - start + positions).to(tl.int64)
        kept, convolved = (
            records.input_rows(record, positions, RECORD),
            records.convolved_rows(record, positions, RECORD),
        )
        tokens, gates = inputs[0] + rows * inputs[1], inputs[2] + rows * inputs[3] + own
        numbers = (tl.load(fields + 5) + (positions - tl.load(fields + 3)) // SPAN).to(tl.int64)
        lanes, values_at = positions % SPAN, member * RECORD.value_size
        if member == 0:
            _copy(tokens + head * size, kept, new, size)
            _copy(tokens + (RECORD.key_heads + head) * size, kept + size, new, size)
            _copy(
                prepared[0] + (((numbers * RECORD.key_heads + head) * 2 + 1) * SPAN + lanes) * size,
                convolved,
                new,
                size,
            )
        values = tokens + 2 * RECORD.key_heads * size + own * RECORD.value_size
        _copy(values, kept + 2 * size + values_at, new, RECORD.value_size)
        values = prepared[1] + ((numbers * RECORD.value_heads + own) * SPAN + lanes) * RECORD.value_size
        _copy(values, convolved + size + values_at, new, RECORD.value_size)
        _copy(gates, kept + RECORD.gates_at + member, new, 1)
        _copy(gates + RECORD.value_heads, kept + RECORD.gates_at + RECORD.group + member, new, 1)
