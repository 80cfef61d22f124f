"""What the gated delta rule takes at each position: convolved and normed heads, and the two gates."""

import numpy as np
from numpy import float32

from samebits.kernels import arithmetic
from samebits.kernels.cpu.jit import helper
from samebits.kernels.cpu.layers import tree_sum
from samebits.kernels.cpu.memory import Pointer
from samebits.kernels.cpu.scalars import (
    COARSE,
    FINE,
    LOG2_E,
    ONE,
    ZERO,
    exp2,
    fma,
    from_bf16,
    sigmoid_denominator,
)

_SERIES = tuple(float32(c) for c in reversed(arithmetic.LOG2_SERIES))
_MAX_HALVINGS = float32(arithmetic.MAX_HALVINGS)
_EXP2_MAX = float32(arithmetic.EXP2_MAX)
_UNITS = float32(2.0**arithmetic.DECAY_BITS)


@helper
def convolve(rows: Pointer, stride: int, weights: Pointer, taps: int, width: int, out: Pointer) -> None:
    """silu of each channel's weighted sum over `taps` rows, in fp32."""
    for i in range(width):
        out[i] = ZERO
    for tap in range(taps):
        for i in range(width):
            out[i] += from_bf16(rows[tap * stride + i]) * from_bf16(weights[i * taps + tap])
    for i in range(width):
        out[i] = out[i] / sigmoid_denominator(out[i], COARSE)


@helper
def inverse_length(head: Pointer, size: int, squares: Pointer) -> float32:
    for i in range(size):
        squares[i] = head[i] * head[i]
    return float32(ONE / np.sqrt(tree_sum(squares, size) + float32(arithmetic.L2_EPSILON)))


@helper
def halvings(gate: float32, log_rate: float32, step_bias: float32) -> int:
    """-log2 of a position's decay, in fixed point."""
    y = (gate + step_bias) * LOG2_E
    small = exp2(-abs(y), FINE)
    u = small / (small + float32(2))
    series = _SERIES[0]
    for i in range(1, len(_SERIES)):
        series = fma(series, u * u, _SERIES[i])
    exponent = log_rate * LOG2_E
    rate = exp2(exponent if exponent < _EXP2_MAX else _EXP2_MAX, FINE)
    count = rate * ((y if y > ZERO else ZERO) + u * series)
    return int((count if count < _MAX_HALVINGS else _MAX_HALVINGS) * _UNITS)


@helper
def decay(count: int) -> float32:
    return exp2(float32(-count) * (ONE / _UNITS), FINE)
