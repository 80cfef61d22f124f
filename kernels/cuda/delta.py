"""The gated delta rule on a GPU: prepare the spans, take each state through them, and fill the rings."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.arithmetic import DELTA_SPAN
from samebits.kernels.attention.base import Capacity, DeltaShape, DeltaWeights, StateLayout, StepLayout
from samebits.kernels.attention.delta import DeltaRule, Field, describe_sequences
from samebits.kernels.cuda.delta_inputs import RING, SPAN, find_record, finite, prepare_span
from samebits.kernels.cuda.launch import Constants, follow_previous, launch, power_of_two, upload

# A step starts with its numbers of sequences and of spans, and where the spans' sequences are listed.
_HEADER = tl.constexpr(4)
# With fewer than four warps no product is asynchronous, so a state can stay in registers.
_STATE_ROWS, _WARPS = 32, 2


@triton.jit(do_not_specialize=["first_record"])
def _prepare(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    taps: tl.tensor,
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    heads: tl.tensor,
    values: tl.tensor,
    mixers: tl.tensor,
    factors: tl.tensor,
    faults: tl.tensor,
    step: tl.tensor,
    cache: tl.tensor,
    elements: tl.tensor,
    first_record: tl.tensor,
    FIELDS: tl.constexpr,
    RECORD: tl.constexpr,
) -> None:
    span = tl.program_id(0)
    follow_previous()
    if span < tl.load(step + 1):
        fields = step + _HEADER + tl.load(step + tl.load(step + 2) + span) * FIELDS
        record = find_record(cache, elements, fields, first_record + tl.program_id(1), RECORD)
        inputs, outputs = (qkv, qkv_stride, gates, gate_stride), (heads, values, mixers, factors)
        ring = record + 2 * RECORD.state_size
        prepare_span(inputs, (taps, log_rates, step_biases), fields, ring, span, faults, outputs, RECORD)


@triton.jit
def _upper_half(state: tl.tensor) -> tl.tensor:
    return ((state.to(tl.int32, bitcast=True) + 0x8000) >> 16).to(tl.int16)


@triton.jit(do_not_specialize=["first_record"])
def _scan(
    heads: tl.tensor,
    values: tl.tensor,
    mixers: tl.tensor,
    factors: tl.tensor,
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
    """A program has ROWS rows of one value head's state. Positions are columns, so it is a left operand."""
    size: tl.constexpr = RECORD.key_size
    own, lanes = tl.program_id(1), tl.arange(0, SPAN)
    rows, columns = (tl.program_id(2) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, size)[None, :]
    follow_previous()
    if tl.program_id(0) < tl.load(step):
        fields = step + _HEADER + tl.program_id(0) * FIELDS
        start, end, before, after = (
            tl.load(fields + 1),
            tl.load(fields + 2),
            tl.load(fields + 3),
            tl.load(fields + 4),
        )
        shift, first_span = (tl.load(fields) - start).to(tl.int64), tl.load(fields + 5)
        record = find_record(cache, elements, fields, first_record + own // RECORD.group, RECORD)
        stored = record + (own % RECORD.group * RECORD.value_size + rows) * size + columns
        advancing = (before + SPAN < end) | (before < after)
        width = tl.where(before > 0, size, 0)  # a sequence starts with no state
        upper = tl.load(stored, columns < width, 0).to(tl.int32)
        lower = tl.load(stored + RECORD.state_size, columns < tl.where(advancing, width, 0), 0)
        state = ((upper << 16) + lower.to(tl.int32)).to(tl.float32, bitcast=True)
        for first in range(before, end, SPAN):
            slot = (first_span + (first - before) // SPAN).to(tl.int64) * RECORD.value_heads + own
            tile = heads + (slot // RECORD.group * 2 * SPAN + lanes[:, None]) * size + columns
            square = mixers + (slot * 2 * SPAN + lanes[None, :]) * SPAN + lanes[:, None]
            factor = factors + slot * 3 * SPAN
            queries, keys = tl.load(tile), tl.load(tile + SPAN * size)
            targets = tl.load(values + (slot * SPAN + lanes[None, :]) * RECORD.value_size + rows).to(
                tl.float32
            )
            betas, fades = tl.load(factor + lanes)[None, :], tl.load(factor + SPAN + lanes)[None, :]
            places, new = shift + first + lanes, (first + lanes >= start) & (first + lanes < end)

            rounded = _upper_half(state).to(tl.bfloat16, bitcast=True)
            errors = finite((targets - tl.dot(rounded, keys.T) * fades) * betas, faults + places, new, 0)
            updates = finite(tl.dot(errors, tl.load(square)), faults + places, new, 0)
            mixed = tl.dot(updates, tl.load(square + SPAN * SPAN), tl.dot(rounded, queries.T) * fades)
            tl.store(
                out + (places[None, :] * RECORD.value_heads + own) * RECORD.value_size + rows,
                mixed,
                new[None, :],
            )
            if (first + SPAN < end) | (first + SPAN == after):
                faded = (updates.to(tl.float32) * tl.load(factor + 2 * SPAN + lanes)[None, :]).to(tl.bfloat16)
                state = tl.dot(faded, keys, state * tl.load(factor + 2 * SPAN - 1))
                if first + SPAN == after:
                    tl.store(stored, _upper_half(state))
                    tl.store(stored + RECORD.state_size, state.to(tl.int32, bitcast=True).to(tl.int16))


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, COUNT: tl.constexpr, PADDED: tl.constexpr) -> None:
    columns = tl.arange(0, PADDED)
    tl.store(
        target + columns,
        tl.load(source + columns, columns < COUNT).to(tl.int16, bitcast=True),
        columns < COUNT,
    )


@triton.jit(do_not_specialize=["first_record"])
def _keep(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    PADDED_GROUP: tl.constexpr,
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
    width: tl.constexpr = RECORD.group * RECORD.value_size
    head = tl.program_id(1)
    follow_previous()
    if tl.program_id(0) < tl.load(step):
        fields = step + _HEADER + tl.program_id(0) * FIELDS
        start, end = tl.load(fields + 1), tl.load(fields + 2)
        ring = find_record(cache, elements, fields, first_record + head, RECORD) + 2 * RECORD.state_size
        for position in range(tl.maximum(start, end - RING), end):
            row, kept = (
                (tl.load(fields) - start + position).to(tl.int64),
                ring + position % RING * RECORD.row_size,
            )
            token, gate = qkv + row * qkv_stride, gates + row * gate_stride + head * RECORD.group
            _copy(token + head * size, kept, size, size)
            _copy(token + (RECORD.key_heads + head) * size, kept + size, size, size)
            first_value = token + 2 * RECORD.key_heads * size + head * width
            _copy(first_value, kept + 2 * size, width, PADDED_GROUP * RECORD.value_size)
            _copy(gate, kept + RECORD.gates_at, RECORD.group, PADDED_GROUP)
            _copy(
                gate + RECORD.value_heads, kept + RECORD.gates_at + RECORD.group, RECORD.group, PADDED_GROUP
            )


class TritonDeltaRule(DeltaRule):
    """Keeps a step's description at a fixed address, and launches for the most that its rows could need."""

    def __init__(self, shape: DeltaShape, capacity: Capacity, faults: Tensor) -> None:
        super().__init__(shape, capacity, faults)
        self._fields = len(Field) + capacity.groups.state_blocks
        size = _HEADER.value + capacity.sequences * self._fields + self._most_spans(capacity.tokens)
        self._step = faults.new_zeros(size)

    def _most_spans(self, rows: int) -> int:
        return (rows + min(rows, self.capacity.sequences) * (self.record.lag + DELTA_SPAN - 1)) // DELTA_SPAN

    def begin(self, layout: StepLayout, states: StateLayout) -> None:
        table, spans = describe_sequences(layout, states)
        owners = np.repeat(np.arange(len(table), dtype=np.int32), spans)
        header = np.array([len(table), len(owners), _HEADER.value + table.size, 0], np.int32)
        upload([header, table, owners], self._step)

    def apply(self, layer: int, qkv: Tensor, gates: Tensor, weights: DeltaWeights) -> Tensor:
        record, spans = self.record, self._most_spans(len(qkv))
        sequences, rows = min(len(qkv), self.capacity.sequences), min(_STATE_ROWS, record.value_size)
        prepared = (
            qkv.new_empty((spans, record.key_heads, 2, DELTA_SPAN, record.key_size)),
            qkv.new_empty((spans, record.value_heads, DELTA_SPAN, record.value_size)),
            qkv.new_empty((spans, record.value_heads, 2, DELTA_SPAN, DELTA_SPAN)),
            qkv.new_empty((spans, record.value_heads, 3, DELTA_SPAN), dtype=torch.float32),
        )
        out = qkv.new_empty((len(qkv), record.value_heads * record.value_size))
        inputs = qkv, qkv.stride(0), gates, gates.stride(0)
        states = self.cache.view(torch.int16), self.cache.shape[1], layer * record.key_heads
        common = self.faults, self._step, *states, self._fields, Constants(record)
        launch(_prepare, (spans, record.key_heads), *inputs, *weights, *prepared, *common)
        grid = sequences, record.value_heads, record.value_size // rows
        launch(_scan, grid, *prepared, out, rows, *common, num_warps=_WARPS)
        launch(
            _keep, (sequences, record.key_heads), *inputs, power_of_two(record.group), *common, num_warps=1
        )
        return out
