"""The rotary table and the softmax scale, with the same bits on every machine.

Nothing here calls libm, whose results vary. Constants come from `decimal`, which rounds correctly, and the
table from integer arithmetic and float64 adds and multiplies. docs/internals/constants.md defines it.
"""

import math
from decimal import ROUND_HALF_EVEN, Context, Decimal, localcontext

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.workers.models.rope_spec import LinearScaling, Llama3Scaling, RopeSpec, YarnScaling
from samebits.workers.models.spec import ModelSpec

Floats = NDArray[np.float64]

_PRECISE = Context(prec=50, rounding=ROUND_HALF_EVEN)
_TURN = Decimal("6.2831853071795864769252867665590057683943387987502")
# A phase counts 2^-64 of a turn, so that whole turns drop out when a uint64 wraps.
_PHASES = 1 << 64
_RADIANS_PER_PHASE = float(_TURN) / _PHASES
# Taylor coefficients, in powers of the squared angle.
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(8)]
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(8)]
_POSITIONS_IN_CACHE = 512


def rotary_table(spec: ModelSpec, positions: int, layer: int = 0) -> Tensor:
    """fp32 [positions, 2, pairs]: cosines, then sines. Where queries grow, theirs follow."""
    rope, size = spec.layer(layer).rope, spec.layer(layer).head_size
    period = rope.query_period or positions
    with localcontext(_PRECISE):
        frequencies = _frequencies(rope, size if rope.proportional else int(size * rope.fraction))
        steps = np.array([round(f / _TURN * _PHASES) % _PHASES for f in frequencies], dtype=np.uint64)
        steps[int(size * rope.fraction) // 2 :] = 0
        amplitude = _amplitude(rope)
        growths = [
            1 + Decimal(rope.query_growth) * Decimal(1 + n).ln() for n in range(-(-positions // period))
        ]
        for_keys, for_queries = float(amplitude), np.array([float(amplitude * each) for each in growths])
    table = np.empty((positions, 4 if rope.query_growth else 2, len(steps)), dtype=np.float32)
    for start in range(0, positions, _POSITIONS_IN_CACHE):
        rows = table[start : start + _POSITIONS_IN_CACHE]
        places = np.arange(start, start + len(rows), dtype=np.uint64)[:, None]
        cosines, sines = _cos_sin(places * steps)
        rows[:, 0], rows[:, 1] = cosines * for_keys, sines * for_keys
        if rope.query_growth:
            rows[:, 2], rows[:, 3] = (part * for_queries[places // period] for part in (cosines, sines))
    return torch.from_numpy(table)


def softmax_scale(spec: ModelSpec) -> float:
    if spec.multipliers.attention is not None:
        return spec.multipliers.attention
    with localcontext(_PRECISE):
        scale = 1 / Decimal(spec.head_size + (spec.latent.plain_size if spec.latent else 0)).sqrt()
        if spec.latent and isinstance(yarn := spec.rope.scaling, YarnScaling):
            magnitude = _yarn_magnitude(yarn, yarn.mscale_all_dim)
            scale = scale * magnitude * magnitude
        return float(scale)


def _frequencies(rope: RopeSpec, size: int) -> list[Decimal]:
    """Radians per position, for each pair of a head."""
    log_theta = Decimal(rope.theta).ln()
    plain = [(log_theta * -2 * pair / size).exp() for pair in range(size // 2)]
    if rope.scaling is None:
        return plain
    if isinstance(rope.scaling, LinearScaling):
        slowed = [Decimal(1)] * len(plain)
    elif isinstance(rope.scaling, Llama3Scaling):
        slowed = [_llama3_share(rope.scaling, frequency) for frequency in plain]
    else:
        slowed = _yarn_shares(rope.scaling, log_theta, size)
    factor = Decimal(rope.scaling.factor)
    return [f * (1 - share + share / factor) for f, share in zip(plain, slowed, strict=True)]


def _llama3_share(scaling: Llama3Scaling, frequency: Decimal) -> Decimal:
    """How much of the slowdown a pair gets, from 0 to 1."""
    turns = scaling.original_max_position_embeddings * frequency / _TURN
    return 1 - _ramp(turns, Decimal(scaling.low_freq_factor), Decimal(scaling.high_freq_factor))


def _yarn_shares(yarn: YarnScaling, log_theta: Decimal, size: int) -> list[Decimal]:
    def pair_that_makes(turns: float) -> Decimal:
        return size * (yarn.original_max_position_embeddings / (Decimal(turns) * _TURN)).ln() / log_theta / 2

    low, high = pair_that_makes(yarn.beta_fast), pair_that_makes(yarn.beta_slow)
    if yarn.truncate:
        low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
    low, high = max(low, Decimal(0)), min(high, Decimal(size - 1))
    return [_ramp(Decimal(pair), low, high) for pair in range(size // 2)]


def _ramp(x: Decimal, low: Decimal, high: Decimal) -> Decimal:
    if x <= low:
        return Decimal(0)
    return Decimal(1) if x >= high else (x - low) / (high - low)


def _amplitude(rope: RopeSpec) -> Decimal:
    if not isinstance(yarn := rope.scaling, YarnScaling):
        return Decimal(1)
    if yarn.attention_factor:
        return Decimal(yarn.attention_factor)
    if yarn.mscale and yarn.mscale_all_dim:
        return _yarn_magnitude(yarn, yarn.mscale) / _yarn_magnitude(yarn, yarn.mscale_all_dim)
    return _yarn_magnitude(yarn, 1.0)


def _yarn_magnitude(yarn: YarnScaling, mscale: float) -> Decimal:
    return 1 + Decimal(mscale) * Decimal(max(yarn.factor, 1.0)).ln() / 10


def _cos_sin(phases: NDArray[np.uint64]) -> tuple[Floats, Floats]:
    quarters = (phases + np.uint64(1 << 61)) >> np.uint64(62)
    angle = (phases - (quarters << np.uint64(62))).view(np.int64).astype(np.float64) * _RADIANS_PER_PHASE
    square = angle * angle
    cosine, sine = _horner(_COSINE, square), _horner(_SINE, square) * angle
    odd = (quarters == 1) | (quarters == 3)
    sign = np.where(quarters >= 2, -1.0, 1.0)
    return np.where(odd, -sine, cosine) * sign, np.where(odd, cosine, sine) * sign


def _horner(coefficients: list[float], x: Floats) -> Floats:
    result = np.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result *= x
        result += coefficient
    return result
