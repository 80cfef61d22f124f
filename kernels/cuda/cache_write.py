"""What comes before attention: norm, rotation and scaling, and the write into the paged cache."""

from dataclasses import dataclass

import triton
import triton.language as tl

from samebits.kernels.cuda.elementary import INFINITY, inverse_rms
from samebits.kernels.cuda.launch import pass_through, power_of_two


@dataclass(frozen=True)
class Heads:
    """A run of heads, and the powers of two that hold it."""

    count: int
    size: int
    pairs: int  # that turn
    table_rows: int  # of the rotary table, for each position

    @property
    def padded_count(self) -> int:
        return power_of_two(self.count)

    @property
    def padded_size(self) -> int:
        return power_of_two(self.size)


@triton.jit
def _lanes(HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Indexes over the heads and their elements, and which of them are real."""
    heads = tl.arange(0, HEADS.padded_count)[:, None]
    columns = tl.arange(0, HEADS.padded_size)[None, :]
    return heads, columns, (heads < HEADS.count) & (columns < HEADS.size)


@triton.jit
def _load_heads(source: tl.tensor, stride: tl.tensor, SHIFT: tl.constexpr, HEADS: tl.constexpr) -> tl.tensor:
    """In fp32. With a SHIFT of `pairs`, each element that turns is its partner."""
    heads, columns, inside = _lanes(HEADS)
    period: tl.constexpr = 2 * SHIFT if SHIFT else HEADS.size
    return tl.load(source + heads * stride + (columns + SHIFT) % period, inside, 0.0).to(tl.float32)


@triton.jit
def _turn(
    source: tl.tensor,
    stride: tl.tensor,
    angles: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """One token's heads in fp32, normed if there is a gain, and rotated. Waits for the kernel before."""
    half: tl.constexpr = HEADS.pairs
    _, columns, _ = _lanes(HEADS)
    if half:
        cos, sin = tl.load(angles + columns % half), tl.load(angles + half + columns % half)
    if gain is not None:
        own_gain, partner_gain = _load_heads(gain, 0, 0, HEADS), _load_heads(gain, 0, half, HEADS)
    pass_through()
    own, partner = _load_heads(source, stride, 0, HEADS), _load_heads(source, stride, half, HEADS)
    if gain is not None:
        factor = inverse_rms(own, epsilon, HEADS.size)
        own, partner = own * factor * own_gain, partner * factor * partner_gain
    if half:
        turned = own * cos + partner * tl.where(columns < half, sin * -1.0, sin)
        own = turned if 2 * half == HEADS.size else tl.where(columns < 2 * half, turned, own)
    return own


@triton.jit
def _store_queries(queries: tl.tensor, row: tl.tensor, values: tl.tensor, HEADS: tl.constexpr) -> None:
    heads, columns, inside = _lanes(HEADS)
    tl.store(queries + (row * HEADS.count + heads) * HEADS.size + columns, values, inside)


@triton.jit
def _store_finite(
    target: tl.tensor, stride: tl.tensor, values: tl.tensor, fault: tl.tensor, HEADS: tl.constexpr
) -> None:
    heads, columns, inside = _lanes(HEADS)
    rounded = values.to(tl.bfloat16).to(tl.float32)
    finite = tl.abs(rounded) < INFINITY
    tl.store(target + heads * stride + columns, tl.where(finite, rounded, 0.0), inside)
    if tl.max((inside & ~finite).to(tl.int32)) > 0:
        tl.store(fault, 1)


@triton.jit
def write_heads(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    rotary: tl.tensor,
    places: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    faults: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    VALUE_NORM: tl.constexpr,
) -> None:
    """For each row, three programs: its queries, its keys and its values."""
    size: tl.constexpr = KEYS.size
    row = tl.program_id(0).to(tl.int64)
    angles = rotary + tl.load(places + 2 * row) * (KEYS.table_rows * KEYS.pairs)
    slot = tl.load(places + 2 * row + 1).to(tl.int64)
    qkv += row * qkv_stride
    head_stride: tl.constexpr = BLOCK_SIZE * size
    cache += slot // BLOCK_SIZE * (2 * KEYS.count * head_stride) + slot % BLOCK_SIZE * size
    if tl.program_id(1) == 0:
        turned = _turn(qkv, size, angles + (KEYS.table_rows - 2) * KEYS.pairs, query_gain, epsilon, QUERIES)
        _store_queries(queries, row, turned * scale, QUERIES)
    elif slot >= 0:
        if tl.program_id(1) == 1:
            keys = _turn(qkv + QUERIES.count * size, size, angles, key_gain, epsilon, KEYS)
            _store_finite(cache, head_stride, keys, faults + row, KEYS)
        else:
            pass_through()
            values = _load_heads(qkv + (QUERIES.count + KEYS.count) * size, size, 0, KEYS)
            if VALUE_NORM:
                values *= inverse_rms(values, epsilon, size)
            _store_finite(cache + KEYS.count * head_stride, head_stride, values, faults + row, KEYS)


@triton.jit
def write_latents(
    turning: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    latents: tl.tensor,
    latent_stride: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    rotary: tl.tensor,
    places: tl.tensor,
    turned: tl.tensor,
    cache: tl.tensor,
    faults: tl.tensor,
    QUERIES: tl.constexpr,
    KEY: tl.constexpr,
    LATENT: tl.constexpr,
) -> None:
    """For each row, two programs: its queries, and its latent and key."""
    row = tl.program_id(0).to(tl.int64)
    angles = rotary + tl.load(places + 2 * row) * KEY.size
    slot = tl.load(places + 2 * row + 1).to(tl.int64)
    if tl.program_id(1) == 0:
        queries = _turn(turning + row * token_stride, head_stride, angles, None, epsilon, QUERIES)
        _store_queries(turned, row, queries * scale, QUERIES)
    elif slot >= 0:
        source = latents + row * latent_stride
        target = cache + slot * (LATENT.size + KEY.size)
        gains = _load_heads(gain, 0, 0, LATENT)
        key = _turn(source + LATENT.size, 0, angles, None, epsilon, KEY)
        latent = _load_heads(source, 0, 0, LATENT)
        normed = latent * inverse_rms(latent, epsilon, LATENT.size) * gains
        _store_finite(target, 0, normed, faults + row, LATENT)
        _store_finite(target + LATENT.size, 0, key, faults + row, KEY)
