"""The gated delta rule on a CPU. A task takes one key head of one sequence through its spans."""

from typing import NamedTuple

import numpy as np
import torch
from numpy import float32
from torch import Tensor, bfloat16

from samebits.kernels.arithmetic import DELTA_SPAN as SPAN
from samebits.kernels.arithmetic import DOT_GROUP
from samebits.kernels.attention.base import DeltaWeights, StateLayout, StepLayout
from samebits.kernels.attention.delta import RING, DeltaRule, Field, describe_sequences
from samebits.kernels.cpu.delta_inputs import convolve, decay, halvings, inverse_length
from samebits.kernels.cpu.dot import dot, set_row
from samebits.kernels.cpu.jit import helper
from samebits.kernels.cpu.lanes import GROUP_WORDS, LANES, MAX_ROWS
from samebits.kernels.cpu.memory import Pointer, address, at, bf16s, int32s, release, zeros
from samebits.kernels.cpu.pool import ParallelKernel
from samebits.kernels.cpu.scalars import (
    BF16_INFINITY,
    BF16_MAGNITUDE,
    FINE,
    ONE,
    ZERO,
    bits,
    from_bf16,
    from_bits,
    round_up,
    sigmoid_denominator,
    to_bf16,
)

_FIELDS = len(Field)


class _Sizes(NamedTuple):
    key: int
    value: int
    group: int
    taps: int
    row: int  # of the ring
    stride: int  # between the rows of every matrix in the scratch


class _Scratch(NamedTuple):
    """Matrices have a row for each position of a span, but for those that say otherwise."""

    raw: Pointer  # like the ring's rows, from `taps - 1` positions before the span
    convolved: Pointer
    squares: Pointer
    queries: Pointer
    keys: Pointer
    key_columns: Pointer  # [key size, SPAN]
    values: Pointer
    betas: Pointer
    halvings: Pointer  # summed from the span's start
    faults: Pointer
    key_products: Pointer  # fp32, as is the next
    query_products: Pointer
    links: Pointer
    inverse: Pointer
    left: Pointer
    right: Pointer
    updates: Pointer
    sums: Pointer  # fp32
    states: Pointer  # fp32 [group, key size, value size]
    rounded: Pointer  # [key size, value size]
    operand: Pointer
    starts: Pointer
    results: Pointer


@helper
def _new_scratch(sizes: _Sizes) -> _Scratch:
    matrix, state = SPAN * sizes.stride, sizes.key * sizes.stride
    return _Scratch(
        raw=zeros((SPAN + sizes.taps) * sizes.row, np.uint16),
        convolved=zeros(sizes.stride, float32),
        squares=zeros(2 * sizes.stride + 2, float32),
        queries=zeros(matrix, np.uint16),
        keys=zeros(matrix, np.uint16),
        key_columns=zeros(state, np.uint16),
        values=zeros(matrix, np.uint16),
        betas=zeros(SPAN, float32),
        halvings=zeros(SPAN, np.int64),
        faults=zeros(SPAN, np.int32),
        key_products=zeros(matrix, float32),
        query_products=zeros(matrix, float32),
        links=zeros(matrix, np.uint16),
        inverse=zeros(matrix, np.uint16),
        left=zeros(matrix, np.uint16),
        right=zeros(matrix, np.uint16),
        updates=zeros(matrix, np.uint16),
        sums=zeros(matrix, float32),
        states=zeros(sizes.group * state, float32),
        rounded=zeros(state, np.uint16),
        operand=zeros(sizes.stride // DOT_GROUP * MAX_ROWS * GROUP_WORDS, float32),
        starts=zeros(MAX_ROWS * LANES, float32),
        results=zeros(MAX_ROWS * LANES, float32),
    )


@helper
def _add_product(
    sums: Pointer, left: Pointer, right: Pointer, shape: tuple[int, int, int], stride: int, scratch: _Scratch
) -> None:
    """sums[i, j] = dot(left[i], right[:, j], sums[i, j]), for a `shape` of rows, depth and columns."""
    height, depth, width = shape
    for first in range(0, height, MAX_ROWS):
        rows = min(MAX_ROWS, height - first)
        for row in range(rows):
            set_row(scratch.operand, rows, row, at(left, (first + row) * stride), depth // DOT_GROUP)
        for column in range(0, width, LANES):
            corner = at(sums, first * stride + column)
            for row in range(rows):
                for lane in range(LANES):
                    scratch.starts[row * LANES + lane] = corner[row * stride + lane]
            panel = at(right, column)
            dot(scratch.operand, rows, depth // DOT_GROUP, panel, stride, scratch.starts, scratch.results)
            for row in range(rows):
                for lane in range(LANES):
                    corner[row * stride + lane] = scratch.results[row * LANES + lane]


@helper
def _product(
    sums: Pointer, left: Pointer, right: Pointer, shape: tuple[int, int, int], stride: int, scratch: _Scratch
) -> None:
    for i in range(shape[0] * stride):
        sums[i] = ZERO
    _add_product(sums, left, right, shape, stride, scratch)


@helper
def _finite(x: float32, fault: Pointer) -> np.uint16:
    rounded = to_bf16(x)
    if (rounded & BF16_MAGNITUDE) >= BF16_INFINITY:
        fault[0] = 1
        return np.uint16(0)
    return rounded


@helper
def _prepare_keys(
    rows: int, query_taps: Pointer, key_taps: Pointer, sizes: _Sizes, scratch: _Scratch
) -> None:
    size, stride, head = sizes.key, sizes.stride, scratch.convolved
    scale = float32(1 / np.sqrt(size))
    for i in range(rows):
        raw, scratch.faults[i] = at(scratch.raw, i * sizes.row), 0
        convolve(raw, sizes.row, query_taps, sizes.taps, size, head)
        factor = inverse_length(head, size, scratch.squares)
        for d in range(size):
            scratch.queries[i * stride + d] = to_bf16((head[d] * factor) * scale)
        convolve(at(raw, size), sizes.row, key_taps, sizes.taps, size, head)
        factor = inverse_length(head, size, scratch.squares)
        for d in range(size):
            key = _finite(head[d] * factor, at(scratch.faults, i))
            scratch.keys[i * stride + d] = scratch.key_columns[d * stride + i] = key
    _product(scratch.key_products, scratch.keys, scratch.key_columns, (rows, size, SPAN), stride, scratch)
    _product(
        scratch.query_products, scratch.queries, scratch.key_columns, (rows, size, SPAN), stride, scratch
    )


@helper
def _prepare_values(
    rows: int, member: int, taps: Pointer, rate: float32, bias: float32, sizes: _Sizes, scratch: _Scratch
) -> None:
    total, gates_at = 0, 2 * sizes.key + sizes.group * sizes.value + member
    for i in range(rows):
        raw = at(scratch.raw, i * sizes.row)
        first = at(raw, 2 * sizes.key + member * sizes.value)
        convolve(first, sizes.row, taps, sizes.taps, sizes.value, scratch.convolved)
        for d in range(sizes.value):
            scratch.values[i * sizes.stride + d] = to_bf16(scratch.convolved[d])
        gates = at(raw, (sizes.taps - 1) * sizes.row + gates_at)
        scratch.betas[i] = ONE / sigmoid_denominator(from_bf16(gates[0]), FINE)
        total += halvings(from_bf16(gates[sizes.group]), rate, bias)
        scratch.halvings[i] = total


@helper
def _invert(rows: int, stride: int, scratch: _Scratch) -> None:
    """(I - links)^-1, by blocks along the diagonal that double in size.

    Rows of the scratch past `rows` are left over from other spans. They are finite, and meet zeros.
    """
    for i in range(rows):
        for j in range(SPAN):
            place, link = i * stride + j, ZERO
            if j < i:
                fade = decay(scratch.halvings[i] - scratch.halvings[j])
                link = (scratch.key_products[place] * fade) * -scratch.betas[i]
            scratch.links[place], scratch.inverse[place] = to_bf16(link), to_bf16(ONE if i == j else ZERO)
    size, shape = 1, (rows, SPAN, SPAN)
    while size < SPAN:
        for i in range(rows):
            for j in range(SPAN):
                place = i * stride + j
                scratch.left[place] = scratch.links[place] if (i ^ j) // size == 1 else np.uint16(0)
        _product(scratch.sums, scratch.left, scratch.inverse, shape, stride, scratch)
        for i in range(rows):
            for place in range(i * stride, i * stride + SPAN):
                scratch.right[place] = to_bf16(scratch.sums[place])
                scratch.sums[place] = from_bf16(scratch.inverse[place])
        _add_product(scratch.sums, scratch.inverse, scratch.right, shape, stride, scratch)
        for i in range(rows):
            for place in range(i * stride, i * stride + SPAN):
                scratch.inverse[place] = to_bf16(scratch.sums[place])
        size *= 2


@helper
def _upper_half(x: float32) -> int:
    return ((bits(x) + 0x8000) >> 16) & 0xFFFF


@helper
def _read_out(rows: int, state: Pointer, sizes: _Sizes, scratch: _Scratch) -> None:
    """Leaves each position's update in `updates`, and its output in `sums`."""
    stride, sums = sizes.stride, scratch.sums
    by_state, by_span = (rows, sizes.key, sizes.value), (rows, SPAN, sizes.value)
    for i in range(sizes.key * stride):
        scratch.rounded[i] = _upper_half(state[i])
    _product(sums, scratch.keys, scratch.rounded, by_state, stride, scratch)
    for i in range(rows):
        fade = decay(scratch.halvings[i])
        for place in range(i * stride, i * stride + sizes.value):
            error = (from_bf16(scratch.values[place]) - sums[place] * fade) * scratch.betas[i]
            scratch.right[place] = _finite(error, at(scratch.faults, i))
    _product(sums, scratch.inverse, scratch.right, by_span, stride, scratch)
    for i in range(rows):
        for place in range(i * stride, i * stride + sizes.value):
            scratch.updates[place] = _finite(sums[place], at(scratch.faults, i))
    _product(sums, scratch.queries, scratch.rounded, by_state, stride, scratch)
    for i in range(rows):
        fade = decay(scratch.halvings[i])
        for place in range(i * stride, i * stride + sizes.value):
            sums[place] *= fade
        for j in range(SPAN):
            weight = ZERO
            if j <= i:
                fade = decay(scratch.halvings[i] - scratch.halvings[j])
                weight = scratch.query_products[i * stride + j] * fade
            scratch.left[i * stride + j] = to_bf16(weight)
    _add_product(sums, scratch.left, scratch.updates, by_span, stride, scratch)


@helper
def _advance(state: Pointer, sizes: _Sizes, scratch: _Scratch) -> None:
    stride, last = sizes.stride, scratch.halvings[SPAN - 1]
    for i in range(SPAN):
        fade = decay(last - scratch.halvings[i])
        for place in range(i * stride, i * stride + sizes.value):
            scratch.right[place] = to_bf16(from_bf16(scratch.updates[place]) * fade)
    fade = decay(last)
    for i in range(sizes.key * stride):
        state[i] *= fade
    _add_product(state, scratch.key_columns, scratch.right, (sizes.key, SPAN, sizes.value), stride, scratch)


@helper
def _load_states(record: Pointer, empty: bool, sizes: _Sizes, states: Pointer) -> None:
    lower = at(record, sizes.group * sizes.key * sizes.value)
    for row in range(sizes.group * sizes.key):
        for d in range(sizes.value):
            word = (record[row * sizes.value + d] << 16) + np.int16(lower[row * sizes.value + d])
            states[row * sizes.stride + d] = ZERO if empty else from_bits(word)


@helper
def _store_states(record: Pointer, sizes: _Sizes, states: Pointer) -> None:
    lower = at(record, sizes.group * sizes.key * sizes.value)
    for row in range(sizes.group * sizes.key):
        for d in range(sizes.value):
            value = states[row * sizes.stride + d]
            record[row * sizes.value + d], lower[row * sizes.value + d] = _upper_half(value), bits(value)


@helper
def _copy(source: Pointer, count: int, target: Pointer) -> None:
    for i in range(count):
        target[i] = source[i]


@helper
def _take_row(qkv: Pointer, gates: Pointer, head: int, heads: int, sizes: _Sizes, row: Pointer) -> None:
    """One key head's part of a token's inputs, as a row of the ring."""
    key, values, group = sizes.key, sizes.group * sizes.value, sizes.group
    _copy(at(qkv, head * key), key, row)
    _copy(at(qkv, (heads + head) * key), key, at(row, key))
    _copy(at(qkv, 2 * heads * key + head * values), values, at(row, 2 * key))
    _copy(at(gates, head * group), group, at(row, 2 * key + values))
    _copy(at(gates, (heads + head) * group), group, at(row, 2 * key + values + group))


@helper
def _apply(
    piece: int,
    pieces: int,
    qkv: int,
    qkv_stride: int,
    gates: int,
    gate_stride: int,
    weights: int,
    log_rates: int,
    step_biases: int,
    heads: int,
    group: int,
    key_size: int,
    value_size: int,
    taps: int,
    row_size: int,
    cache: int,
    block_elements: int,
    first_record: int,
    sequences: int,
    table: int,
    table_stride: int,
    faults: int,
    out: int,
) -> None:
    stride = round_up(max(key_size, value_size, SPAN), LANES)
    sizes, ring_at = (
        _Sizes(key_size, value_size, group, taps, row_size, stride),
        2 * group * key_size * value_size,
    )
    scratch, record_size = _new_scratch(sizes), ring_at + RING * row_size
    for task in range(piece, sequences * heads, pieces):
        fields, head = at(int32s(table), task // heads * table_stride), task % heads
        start, end, before, after = fields[1], fields[2], fields[3], fields[4]
        shift = fields[0] - start
        block, index = divmod(first_record + head, block_elements // record_size)
        record = at(bf16s(cache), fields[_FIELDS + block] * block_elements + index * record_size)
        ring = at(record, ring_at)
        _load_states(record, before == 0, sizes, scratch.states)
        for first in range(before, end, SPAN):
            rows = min(SPAN, end - first)
            for position in range(first - taps + 1, first + rows):
                raw = at(scratch.raw, (position - first + taps - 1) * row_size)
                if position >= start:
                    token = at(bf16s(qkv), (position + shift) * qkv_stride)
                    _take_row(
                        token, at(bf16s(gates), (position + shift) * gate_stride), head, heads, sizes, raw
                    )
                else:
                    for i in range(row_size):
                        raw[i] = ring[position % RING * row_size + i] if position >= 0 else np.uint16(0)
            query_taps = at(bf16s(weights), head * key_size * taps)
            _prepare_keys(rows, query_taps, at(query_taps, heads * key_size * taps), sizes, scratch)
            for member in range(group):
                own, state = head * group + member, at(scratch.states, member * key_size * stride)
                value_taps = at(bf16s(weights), (2 * heads * key_size + own * value_size) * taps)
                rate, bias = from_bf16(bf16s(log_rates)[own]), from_bf16(bf16s(step_biases)[own])
                _prepare_values(rows, member, value_taps, rate, bias, sizes, scratch)
                _invert(rows, stride, scratch)
                _read_out(rows, state, sizes, scratch)
                for i in range(max(start - first, 0), rows):
                    target = at(bf16s(out), ((first + i + shift) * heads * group + own) * value_size)
                    for d in range(value_size):
                        target[d] = to_bf16(scratch.sums[i * stride + d])
                    if scratch.faults[i]:
                        int32s(faults)[first + i + shift] = 1
                if first + SPAN < end or first + SPAN == after:
                    _advance(state, sizes, scratch)
            if first + SPAN == after:
                _store_states(record, sizes, scratch.states)
        for position in range(max(start, end - RING), end):
            token, kept = (
                at(bf16s(qkv), (position + shift) * qkv_stride),
                at(ring, position % RING * row_size),
            )
            _take_row(token, at(bf16s(gates), (position + shift) * gate_stride), head, heads, sizes, kept)
    release(scratch)


_kernel = ParallelKernel(_apply)


class CpuDeltaRule(DeltaRule):
    def begin(self, layout: StepLayout, states: StateLayout) -> None:
        # Compiled code checks no bounds.
        if np.any((states.blocks < 0) | (states.blocks >= len(self.cache))):
            raise ValueError(f"A block lies outside the cache's {len(self.cache)}.")
        table, spans = describe_sequences(layout, states)
        self._table, self._spans = torch.from_numpy(table), int(spans.sum())

    def apply(self, layer: int, qkv: Tensor, gates: Tensor, weights: DeltaWeights) -> Tensor:
        record, rows = self.record, len(qkv)
        out = torch.zeros(rows, record.value_heads * record.value_size, dtype=bfloat16)
        _kernel(
            3 * SPAN * self._spans * record.key_heads * record.state_size,
            *(address(qkv, bfloat16, rows, record.channels), qkv.stride(0)),
            *(address(gates, bfloat16, rows, 2 * record.value_heads), gates.stride(0)),
            address(weights.taps, bfloat16, record.channels * record.taps),
            *(address(each, bfloat16, record.value_heads) for each in weights[1:]),
            *(record.key_heads, record.group, record.key_size, record.value_size, record.taps),
            *(record.row_size, self.cache.data_ptr(), self.cache.shape[1], layer * record.key_heads),
            *(len(self._table), self._table.data_ptr(), self._table.shape[1]),
            *(self.faults.data_ptr(), out.data_ptr()),
        )
        return out
