"""The arithmetic's dot product, for every input. `lanes.py` describes operands and panels."""

import numpy as np
from numpy import float32, float64

from samebits.kernels.arithmetic import DOT_BITS, DOT_GROUP, DOT_MIN_EXPONENT
from samebits.kernels.cpu.jit import helper
from samebits.kernels.cpu.lanes import GROUP_WORDS, LANES, add_products, transpose_group, unpack_group
from samebits.kernels.cpu.memory import Pointer, at
from samebits.kernels.cpu.scalars import ZERO, bits, from_bf16, from_bits


@helper
def set_row(operand: Pointer, rows: int, row: int, values: Pointer, groups: int) -> None:
    """Make `groups` * 16 bf16 values one row of an operand."""
    for group in range(groups):
        unpack_group(at(values, group * DOT_GROUP), at(operand, (group * rows + row) * GROUP_WORDS))


@helper
def transpose(source: Pointer, stride: int, groups: int, panel: Pointer) -> None:
    """Make a panel of LANES rows of `groups` * 16 bf16 values."""
    for group in range(groups):
        transpose_group(at(source, group * DOT_GROUP), stride, at(panel, group * DOT_GROUP * LANES))


@helper
def dot(
    operand: Pointer, rows: int, groups: int, panel: Pointer, stride: int, starts: Pointer, sums: Pointer
) -> None:
    """sums[row, lane] = dot(operand[row], panel[:, lane], starts[row, lane])"""
    for i in range(rows * LANES):
        sums[i] = starts[i]
    add_products(operand, rows, groups, panel, stride, sums)
    unsettled = False
    for i in range(rows * LANES):
        unsettled |= sums[i] != sums[i]
    if not unsettled:
        return
    for i in range(rows * LANES):
        if sums[i] != sums[i]:
            total = starts[i]
            for group in range(groups):
                words = at(operand, (group * rows + i // LANES) * GROUP_WORDS)
                total = _add_group(words, at(panel, group * DOT_GROUP * stride + i % LANES), stride, total)
                if total != total:
                    break
            sums[i] = total


@helper
def _exponent(x: float32) -> int:
    return max((bits(x) >> 23) & 0xFF, 1) - 127


@helper
def _add_group(values: Pointer, column: Pointer, stride: int, start: float32) -> float32:
    """One step of the rule in fp64, which holds every product and every total exactly."""
    top = _exponent(start) if start != 0 else DOT_MIN_EXPONENT
    plain_sum = float64(start)
    for k in range(DOT_GROUP):
        factor = from_bf16(column[k * stride])
        product = float64(values[k]) * float64(factor)
        plain_sum += product
        if product != 0:
            top = max(top, _exponent(values[k]) + _exponent(factor))
    if not np.isfinite(plain_sum):
        return float32(plain_sum)

    scale = np.int64((1023 + DOT_BITS - top) << 52).view(float64)
    units = int(float64(start) * scale)
    for k in range(DOT_GROUP):
        units += int(float64(values[k]) * float64(from_bf16(column[k * stride])) * scale)
    total = units / scale
    result = float32(total)
    if abs(result) > abs(total) and abs(total) < 2.0**128:
        result = from_bits(bits(result) - 1)
    return result + ZERO
