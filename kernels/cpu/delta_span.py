"""The gated delta rule's arithmetic, for one key head over one span."""

from typing import NamedTuple

import numpy as np
from numpy import float32

from samebits.kernels.arithmetic import DELTA_SPAN as SPAN
from samebits.kernels.arithmetic import DOT_GROUP
from samebits.kernels.cpu.delta_inputs import convolve, decay, halvings, inverse_length
from samebits.kernels.cpu.dot import dot, set_row
from samebits.kernels.cpu.jit import helper
from samebits.kernels.cpu.lanes import GROUP_WORDS, LANES, MAX_ROWS
from samebits.kernels.cpu.memory import Pointer, at, zeros
from samebits.kernels.cpu.scalars import (
    BF16_INFINITY,
    BF16_MAGNITUDE,
    FINE,
    ONE,
    ZERO,
    bits,
    from_bf16,
    sigmoid_denominator,
    to_bf16,
)


class Sizes(NamedTuple):
    key: int
    value: int
    group: int
    taps: int
    row: int  # of the ring
    stride: int  # between the rows of every matrix in the scratch


class Scratch(NamedTuple):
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
def new_scratch(sizes: Sizes) -> Scratch:
    matrix, state = SPAN * sizes.stride, sizes.key * sizes.stride
    return Scratch(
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
    sums: Pointer, left: Pointer, right: Pointer, shape: tuple[int, int, int], stride: int, scratch: Scratch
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
    sums: Pointer, left: Pointer, right: Pointer, shape: tuple[int, int, int], stride: int, scratch: Scratch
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
def prepare_keys(rows: int, query_taps: Pointer, key_taps: Pointer, sizes: Sizes, scratch: Scratch) -> None:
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
def prepare_values(
    rows: int, member: int, taps: Pointer, rate: float32, bias: float32, sizes: Sizes, scratch: Scratch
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
def invert(rows: int, stride: int, scratch: Scratch) -> None:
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
def upper_half(x: float32) -> int:
    return ((bits(x) + 0x8000) >> 16) & 0xFFFF


@helper
def read_out(rows: int, state: Pointer, sizes: Sizes, scratch: Scratch) -> None:
    """Leaves each position's update in `updates`, and its output in `sums`."""
    stride, sums = sizes.stride, scratch.sums
    by_state, by_span = (rows, sizes.key, sizes.value), (rows, SPAN, sizes.value)
    for i in range(sizes.key * stride):
        scratch.rounded[i] = upper_half(state[i])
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
def advance(state: Pointer, sizes: Sizes, scratch: Scratch) -> None:
    stride, last = sizes.stride, scratch.halvings[SPAN - 1]
    for i in range(SPAN):
        fade = decay(last - scratch.halvings[i])
        for place in range(i * stride, i * stride + sizes.value):
            scratch.right[place] = to_bf16(from_bf16(scratch.updates[place]) * fade)
    fade = decay(last)
    for i in range(sizes.key * stride):
        state[i] *= fade
    _add_product(state, scratch.key_columns, scratch.right, (sizes.key, SPAN, sizes.value), stride, scratch)
