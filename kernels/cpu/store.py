"""What comes before attention: norming and turning heads, and writing keys and values to the cache."""

import numpy as np
from numpy import float32

from samebits.kernels.cpu.jit import helper, kernel
from samebits.kernels.cpu.layers import rms
from samebits.kernels.cpu.memory import Pointer, at, bf16s, floats, int32s, release, zeros
from samebits.kernels.cpu.scalars import BF16_INFINITY, BF16_MAGNITUDE, from_bf16, to_bf16


@kernel
def turn_heads(
    x: int,
    token_stride: int,
    head_stride: int,
    tokens: int,
    heads: int,
    size: int,
    gain: int,
    epsilon: float,
    rotary: int,
    rotary_stride: int,
    half: int,
    positions: int,
    scale: float,
    out: int,
) -> None:
    """bf16(turn(head) * scale) as [tokens, heads, size], with `rms` first if there is an fp32 gain."""
    head = zeros(2 * size + 2, float32)
    for token in range(tokens):
        cos = at(floats(rotary), int32s(positions)[token] * rotary_stride)
        sin = at(cos, half)
        for index in range(heads):
            source = at(bf16s(x), token * token_stride + index * head_stride)
            target = at(bf16s(out), (token * heads + index) * size)
            if gain:
                rms(source, floats(gain), size, epsilon, head)
            else:
                for i in range(size):
                    head[i] = from_bf16(source[i])
            for i in range(half):
                low, high = head[i], head[half + i]
                target[i] = to_bf16((low * cos[i] - high * sin[i]) * float32(scale))
                target[half + i] = to_bf16((high * cos[i] + low * sin[i]) * float32(scale))
            for i in range(2 * half, size):
                target[i] = to_bf16(head[i] * float32(scale))
    release((head,))


@helper
def _copy_finite(source: Pointer, count: int, target: Pointer) -> bool:
    """Returns whether any element was replaced by 0."""
    replaced = False
    for i in range(count):
        bad = (source[i] & BF16_MAGNITUDE) >= BF16_INFINITY
        target[i] = np.uint16(0) if bad else source[i]
        replaced |= bad
    return replaced


@kernel
def write_entries(
    left: int,
    left_size: int,
    right: int,
    right_size: int,
    right_stride: int,
    tokens: int,
    heads: int,
    slots: int,
    cache: int,
    faults: int,
) -> None:
    """Join two [tokens, heads, size] into entries. The right one has its tokens `right_stride` apart."""
    for token in range(tokens):
        for head in range(heads):
            entry = at(bf16s(cache), (int32s(slots)[token] * heads + head) * (left_size + right_size))
            first = at(bf16s(left), (token * heads + head) * left_size)
            second = at(bf16s(right), token * right_stride + head * right_size)
            if _copy_finite(first, left_size, entry) | _copy_finite(second, right_size, at(entry, left_size)):
                int32s(faults)[token] = 1
