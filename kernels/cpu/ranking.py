"""Rank order without sorting. A key packs a value and its index, so that a higher key ranks earlier."""

import numpy as np
from numpy import float32

from samebits.kernels.arithmetic import MAX_VOCABULARY
from samebits.kernels.cpu.jit import helper
from samebits.kernels.cpu.memory import Pointer, release, zeros
from samebits.kernels.cpu.scalars import rank

_LAST_INDEX = MAX_VOCABULARY - 1
_INDEX_BITS = _LAST_INDEX.bit_length()
_DIGIT_BITS = 11
_DIGITS = 1 << _DIGIT_BITS
_FIRST_SHIFT = (32 + _INDEX_BITS - 1) // _DIGIT_BITS * _DIGIT_BITS


@helper
def rank_key(value: float32, index: int) -> int:
    return ((int(rank(value)) + 2**31) << _INDEX_BITS) | (_LAST_INDEX - index)


@helper
def index_of(key: int) -> int:
    return _LAST_INDEX - (key & _LAST_INDEX)


@helper
def best_keys(keys: Pointer, count: int, wanted: int, best: Pointer) -> None:
    """Write the `wanted` highest keys, highest first. Meant for a few of them, and at least one."""
    for i in range(count):
        if i >= wanted and keys[i] < best[wanted - 1]:
            continue
        place = min(i, wanted - 1)
        while place > 0 and best[place - 1] < keys[i]:
            best[place] = best[place - 1]
            place -= 1
        best[place] = keys[i]


@helper
def last_key_of_run(keys: Pointer, amounts: Pointer, count: int, target: int) -> int:
    """Where the shortest run in rank order ends whose amounts reach `target`, from 1 up to their sum."""
    totals, candidates = zeros(_DIGITS, np.int64), zeros(count, np.int32)
    for i in range(count):
        candidates[i] = i
    # Find the key digit by digit, keeping the candidates that share the digits so far.
    for shift in range(_FIRST_SHIFT, -1, -_DIGIT_BITS):
        for digit in range(_DIGITS):
            totals[digit] = 0
        for i in range(count):
            totals[(keys[candidates[i]] >> shift) % _DIGITS] += amounts[candidates[i]]
        digit = _DIGITS - 1
        while totals[digit] < target:
            target -= totals[digit]
            digit -= 1
        kept = 0
        for i in range(count):
            candidates[kept] = candidates[i]
            kept += (keys[candidates[i]] >> shift) % _DIGITS == digit
        count = kept
    key: int = keys[candidates[0]]
    release((totals, candidates))
    return key
