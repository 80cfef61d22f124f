"""The elementary functions of docs/internals/arithmetic.md, for use inside kernels."""

import triton
import triton.language as tl

from samebits.kernels import arithmetic

INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(arithmetic.LOG2_E)
_ROUNDER = tl.constexpr(arithmetic.ROUNDER)
_EXP2_MIN = tl.constexpr(arithmetic.EXP2_MIN)
_EXP2_MAX = tl.constexpr(arithmetic.EXP2_MAX)
_INVERSE_SEED = tl.constexpr(0x7EF00000)  # less the bits of a number, about those of its inverse
_JUST_OVER_ONE = tl.constexpr(1 + 2**-23)
_WARP_RUN = tl.constexpr(256)  # the bf16 elements that a warp loads at once
_COARSE = tl.constexpr(arithmetic.EXP2_COARSE)
_FINE = tl.constexpr(arithmetic.EXP2_FINE)
_COARSE_DEGREE = tl.constexpr(len(arithmetic.EXP2_COARSE))
_FINE_DEGREE = tl.constexpr(len(arithmetic.EXP2_FINE))


@triton.jit
def exp2(x: tl.tensor, FINE: tl.constexpr) -> tl.tensor:
    coefficients: tl.constexpr = _FINE if FINE else _COARSE
    degree: tl.constexpr = _FINE_DEGREE if FINE else _COARSE_DEGREE
    x = tl.maximum(x, _EXP2_MIN)
    rounded = x + _ROUNDER
    rest = x - (rounded - _ROUNDER)
    power = tl.fma(rest, coefficients[degree - 1], coefficients[degree - 2])
    for i in tl.static_range(degree - 2):
        power = tl.fma(power, rest, coefficients[degree - 3 - i])
    power = tl.fma(power, rest, 1.0)
    bits = power.to(tl.int32, bitcast=True) + (rounded.to(tl.int32, bitcast=True) << 23)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def over_one_plus_exp(numerator: tl.tensor, x: tl.tensor, FINE: tl.constexpr) -> tl.tensor:
    """numerator / (1 + e^-x): the sigmoid for a numerator of 1, and silu for x."""
    return tl.div_rn(numerator, 1.0 + exp2(tl.minimum(x * -LOG2_E, _EXP2_MAX), FINE))


@triton.jit
def silu(gate: tl.tensor) -> tl.tensor:
    """The bits of `over_one_plus_exp(gate, gate, False)`, for a bf16 `gate` alone. A test tries them all.

    A correctly rounded divide has a branch, so a thread could not overlap those of its many outputs.
    """
    x = gate.to(tl.float32)
    divisor = 1.0 + exp2(tl.minimum(x * -LOG2_E, _EXP2_MAX), False)
    inverse = (_INVERSE_SEED - divisor.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    error = tl.fma(divisor * -1.0, inverse, 1.0)
    inverse = tl.fma(inverse, tl.fma(error, error, error), inverse)
    # Newton's step comes from below, which would leave one quotient on the wrong side of a tie.
    inverse = tl.fma(inverse, tl.fma(divisor * -1.0, inverse, _JUST_OVER_ONE), inverse)
    quotient = x * inverse
    excess = tl.maximum(tl.fma(divisor, quotient, x * -1.0), -1e38)  # no NaN, so that an infinity stays one
    return tl.fma(excess * -1.0, inverse, quotient)


@triton.jit
def to_bf16(x: tl.tensor) -> tl.tensor:
    """In pairs. For values that are widened again, the compiler would take a slow instruction for each."""
    if tl.target_info.cuda_capability_geq(8, 0):
        return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [x], tl.bfloat16, True, 2)
    return x.to(tl.bfloat16)


@triton.constexpr_function
def _levels(width: int) -> int:
    return width.bit_length() - 1


@triton.jit
def tree_sum(x: tl.tensor) -> tl.tensor:
    """[rows, a power of two] to [rows, 1]. A wider tl.sum would add in an order that follows the layout."""
    for _ in tl.static_range(_levels(x.shape[1])):
        x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@triton.jit
def inverse_rms(x: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, 1], for fp32 rows that are zero past WIDTH."""
    squares = x * x
    if x.shape[0] == 1 and x.shape[1] > 2 * _WARP_RUN:
        # Each level of the tree that crosses warps would take barriers. So all warps get every run's sum.
        RUNS: tl.constexpr = x.shape[1] // _WARP_RUN
        sums = tl.reshape(tree_sum(tl.reshape(squares, (RUNS, _WARP_RUN))), (1, RUNS))
        squares = tl.gather(sums, tl.arange(0, RUNS)[None, :], 1)
    return tl.div_rn(1.0, tl.sqrt_rn(tree_sum(squares) * (1.0 / WIDTH) + epsilon))


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def to_ordered(x: tl.tensor) -> tl.tensor:
    """An int32 that sorts as the fp32 `x` does, with -0 equal to +0."""
    return _flip_negatives((x + 0.0).to(tl.int32, bitcast=True))


@triton.jit
def from_ordered(ordered: tl.tensor) -> tl.tensor:
    return _flip_negatives(ordered).to(tl.float32, bitcast=True)
