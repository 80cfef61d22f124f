"""Norms and the residual add."""

import numpy as np
from numpy import float32

from samebits.kernels.cpu.jit import helper, kernel
from samebits.kernels.cpu.memory import Pointer, at, bf16s, floats, release, zeros
from samebits.kernels.cpu.scalars import ONE, ZERO, from_bf16, to_bf16


@helper
def tree_sum(values: Pointer, count: int) -> float32:
    """Sum values that are not -0, so that padding changes nothing. Needs room for 2 * count + 2 of them."""
    level, above = values, at(values, count + 1)
    while count > 1:
        level[count] = ZERO
        count = (count + 1) // 2
        for i in range(count):
            above[i] = level[2 * i] + level[2 * i + 1]
        level, above = above, level
    return float32(level[0])


@helper
def rms(x: Pointer, gain: Pointer, width: int, epsilon: float, out: Pointer) -> None:
    """From bf16 to fp32, with an fp32 gain. `out` needs the room that `tree_sum` does."""
    for i in range(width):
        out[i] = from_bf16(x[i]) * from_bf16(x[i])
    factor = ONE / np.sqrt(tree_sum(out, width) * float32(1 / width) + float32(epsilon))
    for i in range(width):
        out[i] = (from_bf16(x[i]) * factor) * gain[i]


@kernel
def norm(x: int, stride: int, gain: int, epsilon: float, rows: int, width: int, out: int) -> None:
    normed = zeros(2 * width + 2, float32)
    for row in range(rows):
        rms(at(bf16s(x), row * stride), floats(gain), width, epsilon, normed)
        for i in range(width):
            bf16s(out)[row * width + i] = to_bf16(normed[i])
    release((normed,))


@kernel
def add(
    x: int, x_stride: int, residual: int, residual_stride: int, scale: float, rows: int, width: int, out: int
) -> None:
    for row in range(rows):
        new, old = at(bf16s(x), row * x_stride), at(bf16s(residual), row * residual_stride)
        for i in range(width):
            bf16s(out)[row * width + i] = to_bf16(from_bf16(old[i]) + from_bf16(new[i]) * float32(scale))
