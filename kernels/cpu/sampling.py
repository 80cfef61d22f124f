"""Truncating, drawing from and scoring rows of fp32 logits."""

import numpy as np
from numpy import float32

from samebits.kernels.arithmetic import MIX_MULTIPLIERS, MIX_STEP, WEIGHT_BITS
from samebits.kernels.cpu.jit import helper, kernel
from samebits.kernels.cpu.memory import Pointer, at, floats, int32s, int64s, release, zeros
from samebits.kernels.cpu.ranking import best_keys, index_of, last_key_of_run, rank_key
from samebits.kernels.cpu.scalars import (
    FINE,
    INFINITY,
    LOG2_E,
    NAN,
    exp2,
    largest,
    log_of_weight,
    multiply_shift,
)
from samebits.kernels.interface import GREEDY, NO_TOKEN

_FULL_WEIGHT = float32(2**WEIGHT_BITS)
_MIX_STEP, _MIX_FIRST, _MIX_SECOND = map(np.uint64, (MIX_STEP, *MIX_MULTIPLIERS))


@helper
def _maximum(logits: Pointer, vocabulary: int) -> float32:
    """Not finite for a row that is refused."""
    has_nan = False
    for i in range(vocabulary):
        has_nan |= logits[i] != logits[i]
    return NAN if has_nan else largest(logits, vocabulary, -INFINITY)


@helper
def _weigh(logits: Pointer, vocabulary: int, top: float32, weights: Pointer) -> int:
    """Returns the sum of the weights."""
    total = 0
    for i in range(vocabulary):
        weight = int(exp2((logits[i] - top) * LOG2_E, FINE) * _FULL_WEIGHT)
        weights[i] = weight
        total += weight
    return total


@helper
def _narrow(
    scaled: Pointer, size: int, top: float32, top_k: int, min_p: float32, keys: Pointer, weights: Pointer
) -> int:
    """Remove what min-p and top-k remove. Fills `keys` and `weights`, and returns the weight that is left."""
    for i in range(size):
        keys[i], weights[i] = rank_key(scaled[i], i), 1
    last_key = last_key_of_run(keys, weights, size, top_k) if 0 < top_k < size else 0
    _weigh(scaled, size, top, weights)
    least_weight, left = int(min_p * _FULL_WEIGHT), 0
    for i in range(size):
        if weights[i] < least_weight or keys[i] < last_key:
            weights[i], scaled[i] = 0, -INFINITY
        left += weights[i]
    return left


@helper
def _scale(raw: Pointer, size: int, temperature: float32, scaled: Pointer) -> float32:
    """Returns the maximum."""
    factor = float32(1) / temperature
    for i in range(size):
        scaled[i] = raw[i] * factor
    return _maximum(scaled, size)


@helper
def _top_p_weight(top_p: float32, left: int) -> int:
    return max(1, multiply_shift(max(0, int(top_p * 2.0**32)), left, 32))


@helper
def _pick(weights: Pointer, total: int, bits: int) -> int:
    token, ahead = 0, multiply_shift(bits, total, 63)
    while ahead >= weights[token]:
        ahead -= weights[token]
        token += 1
    return token


@helper
def _next_bits(bits: int) -> int:
    state = np.uint64(bits) + _MIX_STEP
    state = (state ^ (state >> np.uint64(30))) * _MIX_FIRST
    state = (state ^ (state >> np.uint64(27))) * _MIX_SECOND
    return int(np.int64((state ^ (state >> np.uint64(31))) >> np.uint64(1)))


@helper
def _pick_within(weights: Pointer, keys: Pointer, size: int, total: int, limit: int, bits: int) -> int:
    """Pick until less than `limit` of the weight is ahead of the token."""
    while True:
        token = _pick(weights, total, bits)
        key, total = keys[token], 0
        for i in range(size):
            weights[i] = weights[i] if keys[i] > key else 0
            total += weights[i]
        if total < limit:
            return token
        bits = _next_bits(bits)


@kernel
def truncate(
    logits: int,
    stride: int,
    temperature: int,
    top_k: int,
    top_p: int,
    min_p: int,
    rows: int,
    size: int,
    out: int,
) -> None:
    keys, weights = zeros(size, np.int64), zeros(size, np.int64)
    for row in range(rows):
        scaled, share = at(floats(out), row * size), floats(top_p)[row]
        top = _scale(at(floats(logits), row * stride), size, floats(temperature)[row], scaled)
        if not np.isfinite(top):
            continue
        left = _narrow(scaled, size, top, int32s(top_k)[row], floats(min_p)[row], keys, weights)
        if share < 1 and left > 0:
            last_key = last_key_of_run(keys, weights, size, _top_p_weight(share, left))
            for i in range(size):
                if keys[i] < last_key:
                    scaled[i] = -INFINITY
    release((keys, weights))


@kernel
def draw(
    logits: int,
    stride: int,
    temperature: int,
    top_k: int,
    top_p: int,
    min_p: int,
    noise: int,
    rows: int,
    size: int,
    tokens: int,
) -> None:
    """`noise` may be null, and so may the four before it together."""
    scratch = size if noise else 0
    keys, weights, scaled = zeros(scratch, np.int64), zeros(scratch, np.int64), zeros(scratch, np.float32)
    for row in range(rows):
        values, bits = at(floats(logits), row * stride), int64s(noise)[row] if noise else GREEDY
        shaped = temperature != 0 and bits > GREEDY
        top = _scale(values, size, floats(temperature)[row], scaled) if shaped else _maximum(values, size)
        token = 0
        if not np.isfinite(top):
            token = NO_TOKEN
        elif bits <= GREEDY:
            while values[token] != top:
                token += 1
        elif shaped:
            left = _narrow(scaled, size, top, int32s(top_k)[row], floats(min_p)[row], keys, weights)
            limit = _top_p_weight(floats(top_p)[row], left) if floats(top_p)[row] < 1 else left
            token = _pick_within(weights, keys, size, left, limit, bits)
        else:
            token = _pick(weights, _weigh(values, size, top, weights), bits)
        int32s(tokens)[row] = token
    release((keys, weights))
    release((scaled,))


@kernel
def logprobs(
    logits: int, stride: int, tokens: int, rows: int, size: int, count: int, chosen: int, ids: int, tops: int
) -> None:
    scratch, best = zeros(size, np.int64), zeros(count, np.int64)
    for row in range(rows):
        values, token = at(floats(logits), row * stride), int32s(tokens)[row]
        top = _maximum(values, size)
        log_total = log_of_weight(_weigh(values, size, top, scratch)) if np.isfinite(top) else NAN
        floats(chosen)[row] = (values[token] - top) - log_total if 0 <= token < size else NAN
        if count:
            for i in range(size):
                scratch[i] = rank_key(values[i], i)
            best_keys(scratch, size, count, best)
        for i in range(count):
            int32s(ids)[row * count + i] = index_of(best[i])
            floats(tops)[row * count + i] = (values[index_of(best[i])] - top) - log_total
    release((scratch, best))
