"""The arithmetic of one span, which prefill and decode share."""

import triton
import triton.language as tl

from samebits.kernels import arithmetic
from samebits.kernels.cuda.elementary import LOG2_E, exp2, over_one_plus_exp, tree_sum

LEVELS = tl.constexpr(arithmetic.DELTA_SPAN.bit_length() - 1)
_OVERFLOW = tl.constexpr((2 - 2**-8) * 2.0**127)  # the least that bf16 rounds to infinity
_L2_EPSILON = tl.constexpr(arithmetic.L2_EPSILON)
_SERIES = tl.constexpr(arithmetic.LOG2_SERIES)
_TERMS = tl.constexpr(len(arithmetic.LOG2_SERIES))
_MAX_HALVINGS = tl.constexpr(arithmetic.MAX_HALVINGS)
_EXP2_MAX = tl.constexpr(arithmetic.EXP2_MAX)
_UNITS = tl.constexpr(2.0**arithmetic.DECAY_BITS)


@triton.jit
def finite(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """In bf16, with 0 for what is not finite, and where that is."""
    good = tl.abs(x) < _OVERFLOW
    return tl.where(good, x, 0.0).to(tl.bfloat16), ~good


@triton.jit
def inverse_lengths(heads: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, tl.sqrt_rn(tree_sum(heads * heads) + _L2_EPSILON))


@triton.jit
def _halvings(gate: tl.tensor, log_rate: tl.tensor, step_bias: tl.tensor) -> tl.tensor:
    """-log2 of each position's decay, in fixed point."""
    y = (gate + step_bias) * LOG2_E
    small = exp2(tl.abs(y) * -1.0, True)
    u = tl.div_rn(small, small + 2.0)
    series = tl.fma(u * u, _SERIES[_TERMS - 1], _SERIES[_TERMS - 2])
    for i in tl.static_range(_TERMS - 2):
        series = tl.fma(series, u * u, _SERIES[_TERMS - 3 - i])
    rate = exp2(tl.minimum(log_rate * LOG2_E, _EXP2_MAX), True)
    return (tl.minimum(rate * (tl.maximum(y, 0.0) + u * series), _MAX_HALVINGS) * _UNITS).to(tl.int64)


@triton.jit
def decay(halvings: tl.tensor) -> tl.tensor:
    return exp2(tl.maximum(halvings, 0).to(tl.float32) * (-1.0 / _UNITS), True)


@triton.jit
def gate_factors(writes: tl.tensor, forgets: tl.tensor, rates: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Each position's beta, and its halvings since the span began. `rates` are A_log and dt_bias."""
    each = _halvings(forgets.to(tl.float32), rates[0].to(tl.float32), rates[1].to(tl.float32))
    return over_one_plus_exp(1.0, writes.to(tl.float32), True), tl.cumsum(each, 0)


@triton.jit
def links(
    products: tl.tensor, fades: tl.tensor, betas: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """The arithmetic's A. T is the inverse of I - A, by blocks along the diagonal that double in size."""
    return tl.where(columns < rows, (products * fades) * (betas * -1.0), 0.0)


@triton.jit
def links_of_level(links: tl.tensor, rows: tl.tensor, columns: tl.tensor, LEVEL: tl.constexpr) -> tl.tensor:
    return tl.where((rows ^ columns) >> LEVEL == 1, links, 0.0).to(tl.bfloat16)


@triton.jit
def first_level(links: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """It would multiply by the identity."""
    return tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, links, 0.0)).to(tl.bfloat16)
