"""Choosing a token's experts, and combining their outputs."""

import numpy as np
from numpy import float32

from samebits.kernels.arithmetic import ROUTER_EPSILON
from samebits.kernels.cpu.jit import helper, kernel
from samebits.kernels.cpu.layers import tree_sum
from samebits.kernels.cpu.memory import Pointer, at, bf16s, floats, int32s, release, zeros
from samebits.kernels.cpu.ranking import best_keys, index_of, rank_key
from samebits.kernels.cpu.scalars import (
    FINE,
    INFINITY,
    LOG2_E,
    ONE,
    ZERO,
    exp2,
    fma,
    from_bf16,
    largest,
    sigmoid_denominator,
    to_bf16,
)

# Taken from a rank key, this puts it below all others and keeps its index.
_LEFT_OUT = 1 << 60


@helper
def _softmax(logits: Pointer, experts: int, scratch: Pointer, scores: Pointer) -> None:
    top = largest(logits, experts, -INFINITY)
    for i in range(experts):
        scores[i] = scratch[i] = exp2((logits[i] - top) * LOG2_E, FINE)
    total = tree_sum(scratch, experts)
    for i in range(experts):
        scores[i] /= total


@helper
def _leave_out_groups(
    merits: Pointer, keys: Pointer, size: int, groups: int, top_groups: int, leaders: int, best: Pointer
) -> None:
    group_keys = zeros(groups, np.int64)
    for group in range(groups):
        best_keys(at(keys, group * size), size, leaders, best)
        merit = ZERO
        for i in range(min(leaders, size)):
            merit += merits[index_of(best[i])]
        group_keys[group] = rank_key(merit, group)
    best_keys(group_keys, groups, top_groups, best)
    for i in range(groups * size):
        if group_keys[i // size] < best[top_groups - 1]:
            keys[i] -= _LEFT_OUT
    release((group_keys,))


@kernel
def route(
    logits: int,
    stride: int,
    bias: int,
    tokens: int,
    experts: int,
    top_k: int,
    softmax: bool,
    normalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
    leaders: int,
    ids: int,
    weights: int,
) -> None:
    scores, merits = zeros(experts, float32), zeros(2 * experts + 2, float32)
    keys, best = zeros(experts, np.int64), zeros(experts, np.int64)
    for token in range(tokens):
        row = at(floats(logits), token * stride)
        if softmax:
            _softmax(row, experts, merits, scores)
        else:
            for i in range(experts):
                scores[i] = ONE / sigmoid_denominator(row[i], FINE)
        for i in range(experts):
            merits[i] = scores[i] + floats(bias)[i] if bias else scores[i]
            keys[i] = rank_key(merits[i], i)
        if top_groups < groups:
            _leave_out_groups(merits, keys, experts // groups, groups, top_groups, leaders, best)
        best_keys(keys, experts, top_k, best)
        total = ZERO
        for slot in range(top_k):
            total += scores[index_of(best[slot])]
        divisor = total + float32(ROUTER_EPSILON) if normalize else ONE
        for slot in range(top_k):
            expert = index_of(best[slot])
            int32s(ids)[token * top_k + slot] = expert
            floats(weights)[token * top_k + slot] = (scores[expert] / divisor) * float32(scale)
    release((scores, merits, keys, best))


@kernel
def combine(outputs: int, weights: int, shared: int, tokens: int, slots: int, width: int, out: int) -> None:
    sums = zeros(width, float32)
    for token in range(tokens):
        for item in range(token * slots, (token + 1) * slots):
            weight, output = floats(weights)[item], at(bf16s(outputs), item * width)
            for i in range(width):
                sums[i] = fma(weight, from_bf16(output[i]), sums[i])
        for i in range(width):
            total = sums[i] + from_bf16(bf16s(shared)[token * width + i]) if shared else sums[i]
            bf16s(out)[token * width + i] = to_bf16(total)
            sums[i] = ZERO
    release((sums,))
