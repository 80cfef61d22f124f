"""Truncating, drawing from and scoring rows of fp32 logits."""

import numpy as np
from numpy import float32

from samebits.kernels.arithmetic import WEIGHT_BITS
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
    keys, weights, ones = zeros(size, np.int64), zeros(size, np.int64), zeros(size, np.int64)
    for row in range(rows):
        raw, scaled = at(floats(logits), row * stride), at(floats(out), row * size)
        divisor, share = floats(temperature)[row], floats(top_p)[row]
        count = np.int64(int32s(top_k)[row])
        least_weight = int(floats(min_p)[row] * _FULL_WEIGHT)
        for i in range(size):
            scaled[i] = raw[i] / divisor
        top = _maximum(scaled, size)
        if not np.isfinite(top) or not (least_weight > 0 or 0 < count < size or share < 1):
            continue
        _weigh(scaled, size, top, weights)
        for i in range(size):
            keys[i], ones[i] = rank_key(scaled[i], i), 1
        last_key = last_key_of_run(keys, ones, size, int(count)) if 0 < count < size else 0
        left = 0
        for i in range(size):
            if weights[i] < least_weight or keys[i] < last_key:
                weights[i], scaled[i] = 0, -INFINITY
            left += weights[i]
        if share < 1 and left > 0:
            target = max(1, multiply_shift(max(0, int(share * 2.0**32)), left, 32))
            last_key = last_key_of_run(keys, weights, size, target)
            for i in range(size):
                if keys[i] < last_key:
                    scaled[i] = -INFINITY
    release((keys, weights, ones))


@kernel
def draw(logits: int, stride: int, noise: int, rows: int, size: int, tokens: int) -> None:
    weights = zeros(size if noise else 0, np.int64)
    for row in range(rows):
        values = at(floats(logits), row * stride)
        top, token = _maximum(values, size), 0
        if not np.isfinite(top):
            token = NO_TOKEN
        elif not noise or int64s(noise)[row] <= GREEDY:
            while values[token] != top:
                token += 1
        else:
            ahead = multiply_shift(int64s(noise)[row], _weigh(values, size, top, weights), 63)
            while ahead >= weights[token]:
                ahead -= weights[token]
                token += 1
        int32s(tokens)[row] = token
    release((weights,))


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
