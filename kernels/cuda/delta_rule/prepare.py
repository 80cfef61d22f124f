"""The part of the gated delta rule that needs no state, for all spans of a step at once."""

from typing import TypeAlias

import triton
import triton.language as tl

from samebits.kernels.cuda.delta_rule import records, span
from samebits.kernels.cuda.delta_rule.records import HEADER, SPAN
from samebits.kernels.cuda.elementary import over_one_plus_exp
from samebits.kernels.cuda.launch import follow_previous

# The step's rows and their stride, a record, and of its sequence: the row of position 0, and the positions at
# which its rows start and end.
Source: TypeAlias = tl.tuple


@triton.jit
def _find_span(
    rows: tl.tensor,
    stride: tl.tensor,
    step: tl.tensor,
    states: tl.tuple,
    head: tl.tensor,
    FIELDS: tl.constexpr,
    RECORD: tl.constexpr,
) -> tuple[Source, tl.tensor]:
    """That of the grid's first index, and its first position."""
    cache, elements, first_record = states
    fields = step + HEADER + tl.load(step + tl.load(step + 2) + tl.program_id(0)) * FIELDS
    record = records.find_record(cache, elements, fields, first_record + head, RECORD)
    start, first = tl.load(fields + 1), tl.load(fields + 3) + (tl.program_id(0) - tl.load(fields + 5)) * SPAN
    return (rows, stride, record, (tl.load(fields) - start).to(tl.int64), start, tl.load(fields + 2)), first


@triton.jit
def _load_inputs(
    source: Source, places: tl.tuple, positions: tl.tensor, WITH_RING: tl.constexpr, RECORD: tl.constexpr
) -> tl.tensor:
    """`places` are the columns in the step's rows and in the ring."""
    rows, stride, record, shift, start, end = source
    x = tl.load(
        rows + (shift + positions) * stride + places[0], (positions >= start) & (positions < end), 0.0
    )
    if WITH_RING:
        kept = records.input_rows(record, positions, RECORD) + places[1]
        x = tl.where(positions >= start, x, tl.load(kept, (positions >= 0) & (positions < start), 0.0))
    return x


@triton.jit
def _sum_taps(
    source: Source,
    taps: tl.tensor,
    places: tl.tuple,
    positions: tl.tensor,
    WITH_RING: tl.constexpr,
    RECORD: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((SPAN, places[0].shape[1]), tl.float32)
    for tap in tl.static_range(RECORD.taps):
        x = _load_inputs(source, places, positions + (tap + 1 - RECORD.taps), WITH_RING, RECORD)
        # Loaded in the shape of `x`, the weights get its layout, and nothing moves between threads.
        weights = tl.load(tl.broadcast_to(taps + tap * RECORD.channels + places[0], x.shape))
        total += x.to(tl.float32) * weights.to(tl.float32)
    return total


@triton.jit
def _convolved(
    source: Source,
    taps: tl.tensor,
    firsts: tl.tuple,
    first: tl.tensor,
    SIZE: tl.constexpr,
    RECORD: tl.constexpr,
) -> tl.tensor:
    """SIZE channels, of which `firsts` gives the first in the step's rows and in the ring."""
    columns, positions = tl.arange(0, SIZE)[None, :], first + tl.arange(0, SPAN)[:, None]
    places = firsts[0] + columns, firsts[1] + columns
    if first + 1 - RECORD.taps < source[4]:
        total = _sum_taps(source, taps, places, positions, True, RECORD)
    else:
        total = _sum_taps(source, taps, places, positions, False, RECORD)
    return over_one_plus_exp(total, total, False)


@triton.jit(do_not_specialize=["first_record"])
def convolve(
    inputs: tl.tuple,
    taps: tl.tensor,
    prepared: tl.tuple,
    faults: tl.tensor,
    step: tl.tensor,
    cache: tl.tensor,
    elements: tl.tensor,
    first_record: tl.tensor,
    FIELDS: tl.constexpr,
    RECORD: tl.constexpr,
) -> None:
    """One span of a key head's queries, its keys or one of its value heads. `taps` is [taps, channels]."""
    size: tl.constexpr = RECORD.key_size
    head, part, lanes = tl.program_id(1), tl.program_id(2), tl.arange(0, SPAN)
    follow_previous()
    if tl.program_id(0) < tl.load(step + 1):
        source, first = _find_span(
            inputs[0], inputs[1], step, (cache, elements, first_record), head, FIELDS, RECORD
        )
        place = tl.program_id(0).to(tl.int64) * RECORD.key_heads + head
        if part < 2:
            channel = (part * RECORD.key_heads + head) * size
            units = _convolved(source, taps, (channel, part * size), first, size, RECORD)
            units *= span.inverse_lengths(units)
            tile = (
                prepared[0]
                + ((place * 2 + part) * SPAN + lanes[:, None]) * size
                + tl.arange(0, size)[None, :]
            )
            if part == 0:
                tl.store(tile, units * RECORD.query_scale)
            else:
                keys, bad = span.finite(units)
                tl.store(tile, keys)
                new = (first + lanes >= source[4]) & (first + lanes < source[5])
                tl.store(faults + source[3] + first + lanes, 1, new & (tl.max(bad.to(tl.int32), 1) > 0))
        else:
            member = part - 2
            channel = 2 * RECORD.key_heads * size + (head * RECORD.group + member) * RECORD.value_size
            firsts = channel, 2 * size + member * RECORD.value_size
            rows = prepared[1] + ((place * RECORD.group + member) * SPAN + lanes[:, None]) * RECORD.value_size
            values = _convolved(source, taps, firsts, first, RECORD.value_size, RECORD)
            tl.store(rows + tl.arange(0, RECORD.value_size)[None, :], values)


@triton.jit(do_not_specialize=["first_record"])
def find_mixers(
    inputs: tl.tuple,
    rates: tl.tuple,
    prepared: tl.tuple,
    faults: tl.tensor,
    step: tl.tensor,
    cache: tl.tensor,
    elements: tl.tensor,
    first_record: tl.tensor,
    FIELDS: tl.constexpr,
    RECORD: tl.constexpr,
) -> None:
    """The arithmetic's T and P, and the factors of each position, for one span of one value head."""
    size: tl.constexpr = RECORD.key_size
    number, own, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, SPAN)
    head, rows, columns = own // RECORD.group, lanes[:, None], lanes[None, :]
    follow_previous()
    if number < tl.load(step + 1):
        source, first = _find_span(
            inputs[2], inputs[3], step, (cache, elements, first_record), head, FIELDS, RECORD
        )
        in_ring = RECORD.gates_at + own % RECORD.group
        writes = _load_inputs(source, (own, in_ring), first + lanes, True, RECORD)
        forgets = _load_inputs(
            source, (RECORD.value_heads + own, in_ring + RECORD.group), first + lanes, True, RECORD
        )
        betas, halvings = span.gate_factors(
            writes, forgets, (tl.load(rates[0] + own), tl.load(rates[1] + own))
        )
        slot = number * RECORD.value_heads + own
        factors = prepared[3] + slot * 3 * SPAN + lanes
        tl.store(factors, betas)
        tl.store(factors + SPAN, span.decay(halvings))
        tl.store(factors + 2 * SPAN, span.decay(tl.max(halvings) - halvings))

        tile = (
            prepared[0]
            + ((number * RECORD.key_heads + head) * 2 * SPAN + rows) * size
            + tl.arange(0, size)[None, :]
        )
        keys, fades = tl.load(tile + SPAN * size), span.decay(halvings[:, None] - halvings[None, :])
        square = prepared[2] + (slot * 2 * SPAN + rows) * SPAN + columns
        tl.store(square + SPAN * SPAN, tl.where(columns <= rows, tl.dot(tl.load(tile), keys.T) * fades, 0.0))
        links = span.links(tl.dot(keys, keys.T), fades, betas[:, None], rows, columns)
        inverse = span.first_level(links, rows, columns)
        for level in tl.static_range(1, span.LEVELS):
            inner = tl.dot(span.links_of_level(links, rows, columns, level), inverse).to(tl.bfloat16)
            inverse = tl.dot(inverse, inner, inverse.to(tl.float32)).to(tl.bfloat16)
        tl.store(square, inverse)
