"""The attention kernel: one algorithm for prefill and decode, with heads or with latents."""

from dataclasses import dataclass
from typing import TypeAlias

import triton
import triton.language as tl

from samebits.kernels import arithmetic
from samebits.kernels.cuda import work
from samebits.kernels.cuda.elementary import INFINITY, exp2
from samebits.kernels.cuda.launch import admit_next, power_of_two, wait_for_previous

TILE = tl.constexpr(arithmetic.KEY_TILE)
_CHUNK = tl.constexpr(arithmetic.KEY_CHUNK)
LOWEST = tl.constexpr(arithmetic.LOWEST_SCORE)
_WHOLE = tl.constexpr(work.WHOLE)
FIELDS = tl.constexpr(len(work.Field))
# The narrowest matrix of ones that a tensor core multiplies by.
ONES = tl.constexpr(8)

# For each lane: the highest score [lanes], the total weight [lanes] and the weighted values [lanes, size].
State: TypeAlias = tl.tuple


@dataclass(frozen=True)
class AttentionConfig:
    """What the kernel is compiled for."""

    lanes: int
    group: int
    kv_heads: int
    size: int  # of a value, and of the part of a key that comes first
    extra: int  # with MLA, the size of the key's rotated part; there the first part is also the value
    block_size: int
    by_tma: bool

    @property
    def padded_size(self) -> int:
        return power_of_two(self.size)

    @property
    def merge_stages(self) -> int:
        """Partial states are loaded ahead only where a few fit in shared memory."""
        return 3 if self.lanes * self.padded_size <= 8192 else 1

    @property
    def block_rows(self) -> int:
        """The cache is read as rows of `size + extra` elements."""
        return self.block_size * (1 if self.extra else 2 * self.kv_heads)


@triton.jit
def _empty(CONFIG: tl.constexpr) -> State:
    return (
        tl.full((CONFIG.lanes,), LOWEST, tl.float32),
        tl.zeros((CONFIG.lanes,), tl.float32),
        tl.zeros((CONFIG.lanes, CONFIG.padded_size), tl.float32),
    )


@triton.jit
def merge_factors(first_top: tl.tensor, second_top: tl.tensor) -> tl.tuple:
    """The top of two merged states, and what each is multiplied by."""
    top = tl.maximum(first_top, second_top)
    return top, exp2(first_top - top, False), exp2(second_top - top, False)


@triton.jit
def _merge(first: State, second: State) -> State:
    top, a, b = merge_factors(first[0], second[0])
    return top, first[1] * a + second[1] * b, first[2] * a[:, None] + second[2] * b[:, None]


@triton.jit
def cache_row(table: tl.tensor, at: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Where the key at `at` lies, for the first key head."""
    return tl.load(table + at // CONFIG.block_size) * CONFIG.block_rows + at % CONFIG.block_size


@triton.jit
def _cache_rows(table: tl.tensor, at: tl.tensor, end: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The cache rows of the tile of keys at `at`, or its first row alone for TMA."""
    if CONFIG.block_size >= TILE:
        rows = cache_row(table, at, CONFIG)
        if not CONFIG.by_tma:
            rows += tl.arange(0, TILE)
    else:
        keys = at + tl.arange(0, TILE)
        blocks = tl.load(table + keys // CONFIG.block_size, keys < end, 0)
        rows = blocks * CONFIG.block_rows + keys % CONFIG.block_size
    return rows


@triton.jit
def _load_cached(
    cache: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Rows past the `wanted` first may hold anything in the cache: that is finite, and their weight is 0."""
    if CONFIG.by_tma:
        tile = cache.load([rows, START])
    else:
        columns = START + tl.arange(0, WIDTH)[None, :]
        row_size: tl.constexpr = CONFIG.size + CONFIG.extra
        inside = (tl.arange(0, TILE) < wanted)[:, None] & (columns < row_size)
        tile = tl.load(cache + rows.to(tl.int64)[:, None] * row_size + columns, inside, 0.0)
    return tile


@triton.jit
def _mask(scores: tl.tensor, at: tl.tensor, positions: tl.tensor, first_position: tl.tensor) -> tl.tensor:
    if at + TILE > first_position + 1:
        scores = tl.where(tl.arange(0, TILE)[None, :] <= (positions - at)[:, None], scores, -INFINITY)
    return scores


@triton.jit
def _attend_chunk(
    query: tl.tensor,
    extra_query: tl.tensor,
    positions: tl.tensor,
    first_position: tl.tensor,
    cache: tl.tensor,
    extra_cache: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    CONFIG: tl.constexpr,
) -> State:
    top, _, sums = _empty(CONFIG)
    totals = tl.zeros((CONFIG.lanes, ONES), tl.float32)
    ones = tl.full((TILE, ONES), 1.0, tl.float32).to(tl.bfloat16)
    tl.assume(start < end)
    for at in range(start, end, TILE):
        rows = _cache_rows(table, at, end, CONFIG) + tl.program_id(0) * CONFIG.block_size
        keys = _load_cached(cache, rows, end - at, 0, CONFIG.padded_size, CONFIG)
        scores = _mask(tl.dot(query, keys.T), at, positions, first_position)
        if CONFIG.extra:
            # One mask would do. A branch after each product stops Triton from having both warp groups
            # compute all of it.
            extra_keys = _load_cached(extra_cache, rows, end - at, CONFIG.size, CONFIG.extra, CONFIG)
            scores = _mask(tl.dot(extra_query, extra_keys.T, scores), at, positions, first_position)
            values = keys
        else:
            rows += CONFIG.kv_heads * CONFIG.block_size
            values = _load_cached(cache, rows, end - at, 0, CONFIG.padded_size, CONFIG)
        new_top = tl.maximum(top, tl.max(scores, 1))
        fade = exp2(top - new_top, False)[:, None]
        weights = exp2(scores - new_top[:, None], False).to(tl.bfloat16)
        totals *= fade
        sums *= fade
        totals = tl.dot(weights, ones, totals)
        sums = tl.dot(weights, values, sums)
        top = new_top
    return top, tl.max(totals, 1), sums


@triton.jit
def _partial_places(partials: tl.tensor, partial: tl.tensor, CONFIG: tl.constexpr) -> State:
    """A partial state lies in memory as its sums, then its tops, then its totals."""
    lanes = tl.arange(0, CONFIG.lanes)
    sums = partials + (partial * CONFIG.kv_heads + tl.program_id(0)) * (
        CONFIG.lanes * (CONFIG.padded_size + 2)
    )
    tops = sums + CONFIG.lanes * CONFIG.padded_size + lanes
    return (
        tops,
        tops + CONFIG.lanes,
        sums + lanes[:, None] * CONFIG.padded_size + tl.arange(0, CONFIG.padded_size),
    )


@triton.jit
def _store_output(target: tl.tensor, state: State, inside: tl.tensor) -> None:
    tl.store(target, state[2] * tl.div_rn(1.0, state[1])[:, None], inside)


@triton.jit
def attend(
    queries: tl.tensor,
    extra_queries: tl.tensor,
    cache: tl.tensor,
    extra_cache: tl.tensor,
    step: tl.tensor,
    job_span: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    out: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Run the jobs of work.py. The grid is (key heads, any number), so that one graph serves every step.

    `job_span` holds where in `step` the jobs start, and their number. `partials` is None where no job is
    split. `arrivals` is all zeros before and after.
    """
    admit_next()
    kv_head = tl.program_id(0)
    jobs = step + tl.load(job_span)
    for number in range(tl.program_id(1), tl.load(job_span + 1), tl.num_programs(1)):
        job = jobs + number * FIELDS
        first_lane, lane_count, shift = tl.load(job), tl.load(job + 1), tl.load(job + 2)
        table, key_start, key_end = step + tl.load(job + 3), tl.load(job + 4), tl.load(job + 5)
        first_partial, chunks = tl.load(job + 6), tl.load(job + 7)
        wait_for_previous()

        lanes = first_lane + tl.arange(0, CONFIG.lanes)
        active = tl.arange(0, CONFIG.lanes) < lane_count
        rows = lanes // CONFIG.group
        heads = (rows * CONFIG.kv_heads + kv_head) * CONFIG.group + lanes % CONFIG.group
        heads = heads.to(tl.int64)[:, None]
        columns = tl.arange(0, CONFIG.padded_size)[None, :]
        inside = active[:, None] & (columns < CONFIG.size)
        query = tl.load(queries + heads * CONFIG.size + columns, inside, 0.0)
        extra_query = query
        if CONFIG.extra:
            extra_columns = tl.arange(0, CONFIG.extra)[None, :]
            extra_query = tl.load(extra_queries + heads * CONFIG.extra + extra_columns, active[:, None], 0.0)

        state = _empty(CONFIG)
        for start in range(key_start, key_end, _CHUNK):
            end = tl.minimum(start + _CHUNK, key_end)
            first_position = first_lane // CONFIG.group + shift
            chunk = _attend_chunk(
                query,
                extra_query,
                rows + shift,
                first_position,
                cache,
                extra_cache,
                table,
                start,
                end,
                CONFIG,
            )
            state = _merge(state, chunk)

        target = out + heads * CONFIG.size + columns
        if partials is None:
            _store_output(target, state, inside)
        else:
            if first_partial == _WHOLE:
                _store_output(target, state, inside)
            else:
                tops, totals, sums = _partial_places(partials, first_partial + key_start // _CHUNK, CONFIG)
                tl.store(tops, state[0])
                tl.store(totals, state[1])
                tl.store(sums, state[2], inside)
                # The whole program's stores must come before the one thread that announces them.
                tl.debug_barrier()
                arrived = arrivals + first_partial * CONFIG.kv_heads + kv_head
                if tl.atomic_add(arrived, 1, sem="acq_rel") == chunks - 1:
                    tl.store(arrived, 0)
                    merged = _empty(CONFIG)
                    for partial in tl.range(
                        first_partial, first_partial + chunks, num_stages=CONFIG.merge_stages
                    ):
                        tops, totals, sums = _partial_places(partials, partial, CONFIG)
                        merged = _merge(merged, (tl.load(tops), tl.load(totals), tl.load(sums, inside, 0.0)))
                    _store_output(target, merged, inside)
    if tl.program_id(1) == 0:  # even with no job, since the next kernel waits for this one alone
        wait_for_previous()
