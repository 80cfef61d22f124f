"""The attention kernel: one algorithm for prefill and decode, with heads or with latents."""

from dataclasses import dataclass

import triton
import triton.language as tl

from samebits.kernels import arithmetic
from samebits.kernels.cuda import work
from samebits.kernels.cuda.elementary import INFINITY
from samebits.kernels.cuda.launch import admit_next, ceil_div, power_of_two, wait_for_previous
from samebits.kernels.cuda.softmax_states import (
    ONES,
    State,
    add_tile,
    empty,
    is_last_piece,
    load_partial,
    merge,
    merge_partials,
    partial_places,
    store_output,
    store_partial,
)

TILE = tl.constexpr(arithmetic.KEY_TILE)
CHUNK = tl.constexpr(arithmetic.KEY_CHUNK)
FIELDS = tl.constexpr(len(work.Field))
_MERGED_AT_ONCE = tl.constexpr(9)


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
    window: int

    @property
    def padded_size(self) -> int:
        return power_of_two(self.size)

    @property
    def jobs_a_row(self) -> int:
        return ceil_div(self.group, self.lanes)

    @property
    def merged_at_once(self) -> int:
        """How many partial states are loaded together. They must fit in the registers."""
        return max(min(16384 // (self.lanes * self.padded_size), 4), 1)

    @property
    def block_rows(self) -> int:
        """The cache is read as rows of `size + extra` elements."""
        return self.block_size * (1 if self.extra else 2 * self.kv_heads)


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
    state: State,
    queries: tl.tuple,
    positions: tl.tensor,
    first_position: tl.tensor,
    caches: tl.tuple,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    CONFIG: tl.constexpr,
) -> State:
    """Take a chunk's `state` on through its keys from `start` to `end`."""
    query, extra_query = queries
    cache, extra_cache = caches
    top, sums = state[0], state[2]
    totals = tl.broadcast_to(state[1][:, None], (CONFIG.lanes, ONES))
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
        if CONFIG.window:
            seen = tl.arange(0, TILE)[None, :] > (positions - at - CONFIG.window)[:, None]
            scores = tl.where(seen, scores, -INFINITY)
        top, totals, sums = add_tile(top, totals, sums, scores, values)
    return top, tl.max(totals, 1), sums


@triton.jit
def _head_numbers(rows: tl.tensor, lanes: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    heads = (rows * CONFIG.kv_heads + tl.program_id(0)) * CONFIG.group + lanes % CONFIG.group
    return heads.to(tl.int64)[:, None]


@triton.jit
def load_queries(
    queries: tl.tensor, extra_queries: tl.tensor, heads: tl.tensor, active: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    columns = tl.arange(0, CONFIG.padded_size)[None, :]
    query = tl.load(queries + heads * CONFIG.size + columns, active[:, None] & (columns < CONFIG.size), 0.0)
    extra_query = query
    if CONFIG.extra:
        extra_columns = tl.arange(0, CONFIG.extra)[None, :]
        extra_query = tl.load(extra_queries + heads * CONFIG.extra + extra_columns, active[:, None], 0.0)
    return query, extra_query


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
    sinks: tl.tensor,
    AFTER_PREFIXES: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Run the jobs of work.py. The grid is (key heads, any number), so that one graph serves every step.

    `job_span` holds where in `step` the jobs start, and their number. `partials` is None where no job is
    split, and `arrivals` where another kernel merges the pieces.
    """
    admit_next()
    jobs, caches = step + tl.load(job_span), (cache, extra_cache)
    for number in range(tl.program_id(1), tl.load(job_span + 1), tl.num_programs(1)):
        job = jobs + number * FIELDS
        first_lane, lane_count, shift = tl.load(job), tl.load(job + 1), tl.load(job + 2)
        table, key_start, key_end = step + tl.load(job + 3), tl.load(job + 4), tl.load(job + 5)
        first_partial, chunks, pieces = tl.load(job + 6), tl.load(job + 7), tl.load(job + 8)
        wait_for_previous()
        lanes = tl.arange(0, CONFIG.lanes)
        active, rows = lanes < lane_count, (first_lane + lanes) // CONFIG.group
        heads = _head_numbers(rows, first_lane + lanes, CONFIG)
        asking = load_queries(queries, extra_queries, heads, active, CONFIG)
        first_chunk, first_position = key_start // CHUNK, first_lane // CONFIG.group + shift

        state = empty(CONFIG.lanes, CONFIG)
        if AFTER_PREFIXES:
            state = merge_partials(
                partials, first_partial, tl.where(pieces > 0, 0, first_chunk), active, CONFIG
            )
        for chunk_start in range(first_chunk * CHUNK, key_end, CHUNK):
            chunk, start, end = (
                empty(CONFIG.lanes, CONFIG),
                chunk_start,
                tl.minimum(chunk_start + CHUNK, key_end),
            )
            if CONFIG.window:
                start = tl.maximum(start, tl.maximum(first_position - CONFIG.window + 1, 0) // TILE * TILE)
            if AFTER_PREFIXES:  # a prefix may end within a chunk
                start = tl.maximum(start, key_start)
                begun = lanes < tl.where(start > chunk_start, lane_count, 0)
                chunk = load_partial(
                    partial_places(partials, first_partial + first_chunk, lanes, CONFIG), begun
                )
            chunk = _attend_chunk(
                chunk, asking, rows + shift, first_position, caches, table, start, end, CONFIG
            )
            state = merge(state, chunk)

        if partials is None:  # noqa: SIM114  # decided when compiling
            store_output(out, sinks, heads, state, active, CONFIG)
        elif pieces == 0:
            store_output(out, sinks, heads, state, active, CONFIG)
        else:
            store_partial(partial_places(partials, first_partial + first_chunk, lanes, CONFIG), state, active)
            if arrivals is not None and is_last_piece(arrivals, first_partial, pieces, CONFIG.kv_heads):
                merged = merge_partials(partials, first_partial, chunks, active, CONFIG)
                store_output(out, sinks, heads, merged, active, CONFIG)
    if tl.program_id(1) == 0:  # even with no job, since the next kernel waits for this one alone
        wait_for_previous()


@triton.jit
def attend_prefixes(
    queries: tl.tensor,
    extra_queries: tl.tensor,
    cache: tl.tensor,
    extra_cache: tl.tensor,
    step: tl.tensor,
    job_span: tl.tensor,
    partials: tl.tensor,
    DECODE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Run the jobs of prefixes.py, and leave partial states as `attend` reads them with `DECODE`.

    `job_span` also holds where in `step` the members are: each one's row, then its decode jobs' first states.
    """
    admit_next()
    jobs, members = step + tl.load(job_span), step + tl.load(job_span + 2)
    for number in range(tl.program_id(1), tl.load(job_span + 1), tl.num_programs(1)):
        job = jobs + number * FIELDS
        lanes = tl.load(job) + tl.arange(0, CONFIG.lanes)
        active = tl.arange(0, CONFIG.lanes) < tl.load(job + 1)
        table, start, end = step + tl.load(job + 3), tl.load(job + 4), tl.load(job + 5)
        member, own = members + lanes // CONFIG.group * (1 + DECODE.jobs_a_row), lanes % CONFIG.group
        heads = _head_numbers(tl.load(member, active, 0), lanes, CONFIG)
        partial = tl.load(member + 1 + own // DECODE.lanes, active, 0) + start // CHUNK
        wait_for_previous()
        asking = load_queries(queries, extra_queries, heads, active, CONFIG)
        positions = tl.zeros((CONFIG.lanes,), tl.int32) + end  # no key is masked
        state = _attend_chunk(
            empty(CONFIG.lanes, CONFIG),
            asking,
            positions,
            end,
            (cache, extra_cache),
            table,
            start,
            end,
            CONFIG,
        )
        store_partial(partial_places(partials, partial, own % DECODE.lanes, DECODE), state, active)
    if tl.program_id(1) == 0:
        wait_for_previous()


@triton.jit
def merge_pieces(
    step: tl.tensor,
    job_span: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """For MLA, whose states are too large for one program to merge quickly. The jobs are one piece of each
    that was split, and the grid is (1, any number, a job's lanes)."""
    admit_next()
    jobs, lane = step + tl.load(job_span), tl.program_id(2) + tl.arange(0, 1)
    for number in range(tl.program_id(1), tl.load(job_span + 1), tl.num_programs(1)):
        job = jobs + number * FIELDS
        head, lane_count = (tl.load(job) + lane).to(tl.int64)[:, None], tl.load(job + 1)
        first, chunks = tl.load(job + 6), tl.load(job + 7)
        wait_for_previous()
        state = empty(1, CONFIG)
        for start in range(0, chunks, _MERGED_AT_ONCE):
            loaded: tl.tuple = ()
            for at in tl.static_range(_MERGED_AT_ONCE):
                places = partial_places(partials, first + start + at, lane, CONFIG)
                loaded += (load_partial(places, lane < tl.where(start + at < chunks, lane_count, 0)),)
            for at in tl.static_range(_MERGED_AT_ONCE):  # an empty state changes nothing
                state = merge(state, loaded[at])
        store_output(out, None, head, state, lane < lane_count, CONFIG)
    if tl.program_id(1) + tl.program_id(2) == 0:
        wait_for_previous()
