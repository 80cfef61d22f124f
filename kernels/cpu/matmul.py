"""Every linear layer: rows that are sorted into groups, each group multiplied by one matrix of a stack."""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from samebits.kernels.arithmetic import DOT_GROUP, FP8_BLOCK, MXFP4_BLOCK
from samebits.kernels.cpu.dot import dot, set_row
from samebits.kernels.cpu.jit import helper
from samebits.kernels.cpu.lanes import GROUP_WORDS, LANES, MAX_ROWS
from samebits.kernels.cpu.memory import Pointer, at, bf16s, floats, fp8s, int64s, release, zeros
from samebits.kernels.cpu.pool import ParallelKernel
from samebits.kernels.cpu.scalars import from_bf16, from_bits, from_fp4, from_fp8, round_up, to_bf16

# Fetching and unpacking a panel takes about as long as multiplying it by this many rows.
PANEL_COST = 2


def to_panels(stack: Tensor, multiple: int) -> Tensor:
    """From [matrices, rows, columns] to [matrices, panels, columns, LANES], padded with zeros."""
    matrices, rows, columns = stack.shape
    whole, depth = rows // LANES, round_up(columns, multiple)
    panels = torch.zeros(matrices, round_up(rows, LANES) // LANES, depth, LANES, dtype=stack.dtype)
    by_row = panels.transpose(2, 3)[..., :columns]
    by_row[:, :whole] = stack[:, : whole * LANES].reshape(matrices, whole, LANES, columns)
    by_row[:, whole:, : rows % LANES] = stack[:, None, whole * LANES :]
    return panels


@helper
def _dequantize(values: Pointer, scales: Pointer, columns: int, panel: Pointer) -> None:
    for k in range(columns):
        block_scales = at(scales, k // FP8_BLOCK * LANES)
        for lane in range(LANES):
            panel[k * LANES + lane] = to_bf16(from_fp8(values[k * LANES + lane]) * block_scales[lane])


@helper
def _widen_mxfp4(values: Pointer, exponents: Pointer, columns: int, panel: Pointer) -> None:
    for k in range(columns):
        codes, powers, shift = at(values, k // 2 * LANES), at(exponents, k // MXFP4_BLOCK * LANES), k % 2 * 4
        for lane in range(LANES):
            panel[k * LANES + lane] = to_bf16(from_fp4(codes[lane] >> shift) * from_bits(powers[lane] << 23))


@helper
def _cost(rows: int) -> int:
    return rows + round_up(rows, MAX_ROWS) // MAX_ROWS * PANEL_COST


@helper
def _multiply(
    piece: int,
    pieces: int,
    x: int,
    slots: int,
    token_stride: int,
    slot_stride: int,
    order: int,
    bounds: int,
    matrices: int,
    values: int,
    scales: int,
    is_mxfp4: int,
    bias: int,
    outputs: int,
    columns: int,
    scale: int,
    out: int,
    out_is_fp32: int,
) -> None:
    """Matrix m takes the items order[bounds[m] : bounds[m + 1]]. An item is token * slots + slot.

    `scale` is given as fp32 bits.
    """
    depth = round_up(columns, DOT_GROUP)
    groups, panels = depth // DOT_GROUP, round_up(outputs, LANES) // LANES
    edges, cost, most_rows = int64s(bounds), 0, 0
    for matrix in range(matrices):
        cost += _cost(edges[matrix + 1] - edges[matrix]) * panels
        most_rows = max(most_rows, min(edges[matrix + 1] - edges[matrix], MAX_ROWS))
    padded_row = zeros(depth, np.uint16)
    operand = zeros(groups * most_rows * GROUP_WORDS, float32)
    dequantized = zeros(depth * LANES if scales else 0, np.uint16)
    starts, sums = zeros(most_rows * LANES, float32), zeros(most_rows * LANES, float32)

    # Laid end to end by cost, the panels of all blocks of rows are cut into one run for each piece.
    run_start, run_end = cost * piece // pieces, cost * (piece + 1) // pieces
    for matrix in range(matrices):
        for first in range(edges[matrix], edges[matrix + 1], MAX_ROWS):
            items, rows = at(int64s(order), first), min(MAX_ROWS, edges[matrix + 1] - first)
            each = _cost(rows)
            first_panel, end_panel = max(run_start // each, 0), min(run_end // each, panels)
            run_start, run_end = run_start - each * panels, run_end - each * panels
            if first_panel >= end_panel:
                continue
            for row in range(rows):
                source = at(bf16s(x), items[row] // slots * token_stride + items[row] % slots * slot_stride)
                for k in range(columns):
                    padded_row[k] = source[k]
                set_row(operand, rows, row, padded_row, groups)
            for index in range(first_panel, end_panel):
                place = (matrix * panels + index) * LANES
                if is_mxfp4:
                    exponents = at(fp8s(scales), place * (columns // MXFP4_BLOCK))
                    _widen_mxfp4(at(fp8s(values), place * (columns // 2)), exponents, columns, dequantized)
                elif scales:
                    panel_scales = at(floats(scales), place * (round_up(columns, FP8_BLOCK) // FP8_BLOCK))
                    _dequantize(at(fp8s(values), place * depth), panel_scales, columns, dequantized)
                panel = dequantized if scales else at(bf16s(values), place * depth)
                dot(operand, rows, groups, panel, LANES, starts, sums)
                for row in range(rows):
                    target = items[row] * outputs + index * LANES
                    lanes = min(LANES, outputs - index * LANES)
                    first_bias = matrix * outputs + index * LANES
                    _finish(at(sums, row * LANES), lanes, scale, bias, first_bias, out, target, out_is_fp32)
    release((padded_row, operand, dequantized, starts, sums))


@helper
def _finish(
    sums: Pointer, lanes: int, scale: int, bias: int, first: int, out: int, target: int, out_is_fp32: int
) -> None:
    for lane in range(lanes):
        value = sums[lane] * from_bits(scale)
        if bias:
            value += from_bf16(bf16s(bias)[first + lane])
        if out_is_fp32:
            floats(out)[target + lane] = value
        else:
            bf16s(out)[target + lane] = to_bf16(value)


multiply = ParallelKernel(_multiply)
