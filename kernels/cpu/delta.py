"""The gated delta rule on a CPU. A task takes one key head of one sequence through its spans."""

import numpy as np
import torch
from torch import Tensor, bfloat16

from samebits.kernels.arithmetic import DELTA_SPAN as SPAN
from samebits.kernels.attention.base import DeltaWeights, StateLayout, StepLayout
from samebits.kernels.attention.delta import RING, DeltaRule, Field, describe_sequences
from samebits.kernels.cpu.delta_span import (
    Sizes,
    advance,
    invert,
    new_scratch,
    prepare_keys,
    prepare_values,
    read_out,
    upper_half,
)
from samebits.kernels.cpu.jit import helper
from samebits.kernels.cpu.lanes import LANES
from samebits.kernels.cpu.memory import Pointer, address, at, bf16s, int32s, release
from samebits.kernels.cpu.pool import ParallelKernel
from samebits.kernels.cpu.scalars import (
    ZERO,
    bits,
    from_bf16,
    from_bits,
    round_up,
    to_bf16,
)

_FIELDS = len(Field)


@helper
def _load_states(record: Pointer, empty: bool, sizes: Sizes, states: Pointer) -> None:
    lower = at(record, sizes.group * sizes.key * sizes.value)
    for row in range(sizes.group * sizes.key):
        for d in range(sizes.value):
            word = (record[row * sizes.value + d] << 16) + np.int16(lower[row * sizes.value + d])
            states[row * sizes.stride + d] = ZERO if empty else from_bits(word)


@helper
def _store_states(record: Pointer, sizes: Sizes, states: Pointer) -> None:
    lower = at(record, sizes.group * sizes.key * sizes.value)
    for row in range(sizes.group * sizes.key):
        for d in range(sizes.value):
            value = states[row * sizes.stride + d]
            record[row * sizes.value + d], lower[row * sizes.value + d] = upper_half(value), bits(value)


@helper
def _copy(source: Pointer, count: int, target: Pointer) -> None:
    for i in range(count):
        target[i] = source[i]


@helper
def _take_row(qkv: Pointer, gates: Pointer, head: int, heads: int, sizes: Sizes, row: Pointer) -> None:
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
    record_size: int,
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
        Sizes(key_size, value_size, group, taps, row_size, stride),
        2 * group * key_size * value_size,
    )
    scratch = new_scratch(sizes)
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
            prepare_keys(rows, query_taps, at(query_taps, heads * key_size * taps), sizes, scratch)
            for member in range(group):
                own, state = head * group + member, at(scratch.states, member * key_size * stride)
                value_taps = at(bf16s(weights), (2 * heads * key_size + own * value_size) * taps)
                rate, bias = from_bf16(bf16s(log_rates)[own]), from_bf16(bf16s(step_biases)[own])
                prepare_values(rows, member, value_taps, rate, bias, sizes, scratch)
                invert(rows, stride, scratch)
                read_out(rows, state, sizes, scratch)
                for i in range(max(start - first, 0), rows):
                    target = at(bf16s(out), ((first + i + shift) * heads * group + own) * value_size)
                    for d in range(value_size):
                        target[d] = to_bf16(scratch.sums[i * stride + d])
                    if scratch.faults[i]:
                        int32s(faults)[first + i + shift] = 1
                if first + SPAN < end or first + SPAN == after:
                    advance(state, sizes, scratch)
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
    def begin(self, layout: StepLayout, states: StateLayout) -> tuple[()]:
        # Compiled code checks no bounds.
        if np.any((states.blocks < 0) | (states.blocks >= len(self.cache))):
            raise ValueError(f"A block lies outside the cache's {len(self.cache)}.")
        table, spans = describe_sequences(layout, states)
        self._table, self._spans = torch.from_numpy(table), int(spans.sum())
        return ()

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
            *(record.row_size, record.size),
            *(self.cache.data_ptr(), self.cache.shape[1], layer * record.key_heads),
            *(len(self._table), self._table.data_ptr(), self._table.shape[1]),
            *(self.faults.data_ptr(), out.data_ptr()),
        )
        return out
