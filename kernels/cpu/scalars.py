"""The conventions of docs/internals/arithmetic.md for single numbers, and its exponential and logarithm.

numba widens fp32 to fp64 when it meets a Python number, so every constant here is made fp32 first.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy import float32

from samebits.kernels import arithmetic
from samebits.kernels.cpu.jit import helper, instruction

ZERO = float32(0)
ONE = float32(1)
INFINITY = float32(np.inf)
NAN = float32(np.nan)
LOG2_E = float32(arithmetic.LOG2_E)
BF16_MAGNITUDE = 0x7FFF
BF16_INFINITY = 0x7F80

_ROUNDER = float32(arithmetic.ROUNDER)
_EXP2_MIN = float32(arithmetic.EXP2_MIN)
_EXP2_MAX = float32(arithmetic.EXP2_MAX)
# Highest power first.
COARSE = tuple(float32(c) for c in reversed((1, *arithmetic.EXP2_COARSE)))
FINE = tuple(float32(c) for c in reversed((1, *arithmetic.EXP2_FINE)))


def _emit_multiply_shift(builder: Any, *arguments: Any) -> Any:
    a, b, shift = (builder.zext(argument, ir.IntType(128)) for argument in arguments)
    return builder.trunc(builder.lshr(builder.mul(a, b), shift), ir.IntType(64))


bits: Callable[[float32], int] = instruction(
    types.int32(types.float32), lambda builder, x: builder.bitcast(x, ir.IntType(32))
)
# Takes the low 32 bits.
from_bits: Callable[[int], float32] = instruction(
    types.float32(types.int32), lambda builder, x: builder.bitcast(x, ir.FloatType())
)
fma: Callable[[float32, float32, float32], float32] = instruction(
    types.float32(types.float32, types.float32, types.float32), lambda builder, *abc: builder.fma(*abc)
)
# (a * b) >> shift, with a 128-bit product.
multiply_shift: Callable[[int, int, int], int] = instruction(
    types.int64(types.int64, types.int64, types.int64), _emit_multiply_shift
)


@helper
def from_bf16(x: int) -> float32:
    return from_bits(x << 16)


@helper
def to_bf16(x: float32) -> np.uint16:
    rounded = np.uint32(bits(x) + 0x7FFF + ((bits(x) >> 16) & 1)) >> 16
    return np.uint16(rounded if x == x else BF16_MAGNITUDE)


@helper
def from_fp8(x: int) -> float32:
    """E4M3 has a bias of 7, no infinity, and NaN for all ones."""
    magnitude = x & 0x7F
    value = from_bits((magnitude << 20) + ((127 - 7) << 23))
    value = float32(np.int32(magnitude)) * float32(2.0**-9) if magnitude < 8 else value
    value = NAN if magnitude == 0x7F else value
    return from_bits(bits(value) | ((x & 0x80) << 24))


@helper
def from_fp4(x: int) -> float32:
    """E2M1, in the low four bits: 0, 0.5, 1, 1.5, 2, 3, 4 or 6, and a sign."""
    magnitude = x & 7
    value = (magnitude << 22) + (126 << 23) if magnitude > 1 else magnitude * (126 << 23)
    return from_bits(value | ((x & 8) << 28))


@helper
def rank(x: float32) -> np.int32:
    """An integer that sorts as `x` does, with -0 equal to +0 and NaN lowest."""
    return np.int32(_flip_negative(bits(x + ZERO)) if x == x else -(2**31))


@helper
def _flip_negative(x: int) -> int:
    return x ^ ((x >> 31) & 0x7FFFFFFF)


@helper
def largest(values: Any, count: int, least: float32) -> float32:
    """The maximum of `least` and the values that are not NaN. LLVM vectorises this only for integers."""
    best = rank(least)
    for i in range(count):
        best = max(best, rank(values[i]))
    return from_bits(_flip_negative(int(best)))


@helper
def exp2(x: float32, coefficients: tuple[float32, ...]) -> float32:
    x = x if x > _EXP2_MIN else _EXP2_MIN
    shifted = x + _ROUNDER
    fraction = x - (shifted - _ROUNDER)
    power = coefficients[0]
    for i in range(1, len(coefficients)):
        power = fma(power, fraction, coefficients[i])
    return from_bits(bits(power) + (bits(shifted) << 23))


@helper
def sigmoid_denominator(x: float32, coefficients: tuple[float32, ...]) -> float32:
    exponent = x * -LOG2_E
    return ONE + exp2(exponent if exponent < _EXP2_MAX else _EXP2_MAX, coefficients)


@helper
def log_of_weight(weight: int) -> float32:
    """ln(weight / 2^WEIGHT_BITS), for a weight of 1 or more."""
    mantissa, exponent = float(weight), 0
    while mantissa > arithmetic.SQRT_2:
        mantissa, exponent = mantissa / 2, exponent + 1
    u = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for k in range(2 * arithmetic.LOG_TERMS - 1, 0, -2):
        series = series * (u * u) + 1 / k
    return float32((exponent - arithmetic.WEIGHT_BITS) * arithmetic.LN_2 + (2 * u) * series)


@helper
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
