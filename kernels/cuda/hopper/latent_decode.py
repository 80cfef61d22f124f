"""Decode attention with latents in a step of few lanes, whose jobs are too few to fill the GPU.

The first kernel spreads the scores over the keys. The second spreads the sums over the columns, and weighs
all the tiles of a chunk at once.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from samebits.kernels.arithmetic import KEY_CHUNK
from samebits.kernels.cuda.elementary import INFINITY, exp2
from samebits.kernels.cuda.hopper.jobs import CHUNK_TILES
from samebits.kernels.cuda.hopper.pipeline import column_numbers, load_async, reinterpret, row_numbers
from samebits.kernels.cuda.launch import Constants, admit_next, launch, prefetch, wait_for_previous
from samebits.kernels.cuda.paged_attention import (
    CHUNK,
    FIELDS,
    TILE,
    AttentionConfig,
    cache_row,
    load_queries,
)
from samebits.kernels.cuda.softmax_states import LOWEST, State, is_last_piece, merge_factors

_KEYS = 32  # that a program scores at once
_LANES, _COLUMNS = gl.constexpr(8), gl.constexpr(64)  # that a program adds up
_JOBS_AT_ONCE = 24
_MERGED_AT_ONCE = gl.constexpr(4)
# A state has its sums as [columns, lanes], and the totals in every row.
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [8, 1], [16, 8]))
# [tiles, lanes, keys], with a warp for each tile.
_SCORES = gl.constexpr(gl.BlockedLayout([1, 1, 16], [1, 8, 4], [8, 1, 1], [2, 1, 0]))


@triton.jit
def _score_latents(
    queries: tl.tensor,
    extra_queries: tl.tensor,
    cache: tl.tensor,
    step: tl.tensor,
    job_span: tl.tensor,
    scores: tl.tensor,
    length: tl.tensor,
    KEYS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Fills [lanes, length] up to the end of each job's last tile. The grid is (any number, any number)."""
    admit_next()
    jobs = step + tl.load(job_span)
    width: tl.constexpr = CONFIG.size + CONFIG.extra
    for number in range(tl.program_id(1), tl.load(job_span + 1), tl.num_programs(1)):
        job = jobs + number * FIELDS
        lanes = (tl.load(job) + tl.arange(0, CONFIG.lanes))[:, None]
        active = tl.arange(0, CONFIG.lanes) < tl.load(job + 1)
        table, start, end = step + tl.load(job + 3), tl.load(job + 4), tl.load(job + 5)
        first, tiles_end = start + tl.program_id(0) * KEYS, tl.cdiv(end, TILE) * TILE
        for at in range(first, tiles_end, tl.num_programs(0) * KEYS):
            keys = at + tl.arange(0, KEYS)
            run = cache + cache_row(table, at, CONFIG).to(tl.int64) * width
            rows = run + tl.arange(0, KEYS) * width
            prefetch(rows, width)
            wait_for_previous()
            query, extra_query = load_queries(queries, extra_queries, lanes, active, CONFIG)
            latents = tl.load(rows[:, None] + tl.arange(0, CONFIG.size))
            rotated = tl.load(rows[:, None] + CONFIG.size + tl.arange(0, CONFIG.extra))
            sums = tl.dot(extra_query, rotated.T, tl.dot(query, latents.T))
            tl.store(scores + lanes * length + keys, tl.where(keys < end, sums, -INFINITY), active[:, None])
    if tl.program_id(0) + tl.program_id(1) == 0:
        wait_for_previous()


@gluon.jit
def _empty() -> State:
    zeros = gl.zeros([_COLUMNS, _LANES], gl.float32, _SUMS)
    return gl.full([_LANES], LOWEST, gl.float32, gl.SliceLayout(0, _SUMS)), zeros, zeros


@gluon.jit
def _merge(first: State, second: State) -> State:
    top, a, b = merge_factors(first[0], second[0])
    a, b = a[None, :], b[None, :]
    return top, first[1] * a + second[1] * b, first[2] * a + second[2] * b


@gluon.jit
def _ask_values(
    cache: gl.tensor,
    table: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
    values: gl.shared_memory_descriptor,
    CONFIG: gl.constexpr,
) -> None:
    """It waits for the kernel before."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([16, 8], [4, 8], [8, 1], [1, 0])
    keys = row_numbers(CHUNK, LAYOUT)
    tiles = start + keys // TILE * TILE
    rows = cache_row(table, gl.where(tiles < end, tiles, start), CONFIG).to(gl.int64)
    width: gl.constexpr = CONFIG.size + CONFIG.extra
    places = cache + rows * width + (keys % TILE * width + column_numbers(_COLUMNS, LAYOUT))
    wait_for_previous()
    load_async(reinterpret(values, gl.bfloat16, [CHUNK, _COLUMNS], values.layout), places, tiles < end)
    async_copy.commit_group()


@gluon.jit
def _numbers(SIZE: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    """Along one axis of _SCORES."""
    if AXIS == 2:
        numbers = column_numbers(SIZE, gl.SliceLayout(0, _SCORES))[None, :, :]
    elif AXIS == 1:
        numbers = column_numbers(SIZE, gl.SliceLayout(2, _SCORES))[:, :, None]
    else:
        numbers = row_numbers(SIZE, gl.SliceLayout(2, _SCORES))[:, :, None]
    return numbers


@gluon.jit
def _weigh(scores: gl.tensor, memory: gl.tuple) -> None:
    """Leaves each tile's top, its weights, and what the sums before it are multiplied by."""
    highest, tops, fades, weights = memory
    highest.store(gl.max(scores, 2))
    others = highest.permute([1, 0]).load(gl.SliceLayout(0, _SCORES))[None, :, :]
    earlier = _numbers(CHUNK_TILES, 2) < _numbers(CHUNK_TILES, 0)
    before = gl.max(gl.where(earlier, others, LOWEST), 2)  # the last is never earlier
    top = gl.maximum(before, gl.max(scores, 2))
    reinterpret(tops, gl.float32, highest.shape, highest.layout).store(top)
    reinterpret(fades, gl.float32, highest.shape, highest.layout).store(exp2(before - top, False))
    rows: gl.constexpr = CHUNK_TILES * _LANES
    exact = exp2(scores - top[:, :, None], False).reshape([rows, TILE])
    reinterpret(weights, gl.bfloat16, [rows, TILE], weights.layout).store(exact.to(gl.bfloat16))


@gluon.jit
def _add_tiles(count: gl.tensor, values: gl.shared_memory_descriptor, memory: gl.tuple) -> State:
    _, tops, fades, weights = memory
    LEFT: gl.constexpr = gl.DotOperandLayout(0, _SUMS, 2)
    _, totals, sums = _empty()
    async_copy.wait_group(0)
    tl.debug_barrier()
    for tile in range(count):
        fade = fades.index(tile).load(gl.SliceLayout(0, _SUMS))[None, :]
        right = weights.index(tile).permute([1, 0]).load(gl.DotOperandLayout(1, _SUMS, 2))
        totals = hopper.mma_v2(gl.full([_COLUMNS, TILE], 1.0, gl.bfloat16, LEFT), right, totals * fade)
        sums = hopper.mma_v2(values.index(tile).permute([1, 0]).load(LEFT), right, sums * fade)
    top = tops.index(count - 1).load(gl.SliceLayout(0, _SUMS))
    tl.debug_barrier()
    return top, totals, sums


@gluon.jit
def _partial_places(partials: gl.tensor, partial: gl.tensor) -> State:
    state = partials + (partial * gl.num_programs(0) + gl.program_id(0)) * (_LANES * (_COLUMNS + 2))
    lanes, rows = gl.arange(0, _LANES, gl.SliceLayout(0, _SUMS)), row_numbers(_COLUMNS, _SUMS)
    tops = state + lanes
    return tops, tops[None, :] + _LANES + rows * 0, tops[None, :] + (rows + 2) * _LANES


@gluon.jit
def _merge_partials(partials: gl.tensor, first: gl.tensor, count: gl.tensor) -> State:
    merged = _empty()
    for start in range(0, count, _MERGED_AT_ONCE):
        loaded: gl.tuple = ()
        for at in gl.static_range(_MERGED_AT_ONCE):
            tops, totals, sums = _partial_places(partials, first + start + at)
            real = start + at < count
            loaded += ((gl.load(tops, real, LOWEST), gl.load(totals, real, 0.0), gl.load(sums, real, 0.0)),)
        for at in gl.static_range(_MERGED_AT_ONCE):  # an empty state changes nothing
            merged = _merge(merged, loaded[at])
    return merged


@gluon.jit
def _mix_latents(
    scores: gl.tensor,
    length: gl.tensor,
    cache: gl.tensor,
    step: gl.tensor,
    job_span: gl.tensor,
    partials: gl.tensor,
    arrivals: gl.tensor,
    out: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """The grid is (strips of columns times runs of lanes, any number)."""
    admit_next()
    STRIPS: gl.constexpr = CONFIG.size // _COLUMNS
    first_column, skipped = gl.program_id(0) % STRIPS * _COLUMNS, gl.program_id(0) // STRIPS * _LANES
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    row: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    values = gl.allocate_shared_memory(gl.bfloat16, [CHUNK_TILES, TILE, _COLUMNS], swizzled)
    memory = (
        gl.allocate_shared_memory(
            gl.float32, [CHUNK_TILES, _LANES], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        ),
        gl.allocate_shared_memory(gl.float32, [CHUNK_TILES, _LANES], row),
        gl.allocate_shared_memory(gl.float32, [CHUNK_TILES, _LANES], row),
        gl.allocate_shared_memory(gl.bfloat16, [CHUNK_TILES, _LANES, TILE], swizzled),
    )
    jobs = step + gl.load(job_span)
    for number in range(gl.program_id(1), gl.load(job_span + 1), gl.num_programs(1)):
        job = jobs + number * FIELDS
        first_lane, lane_count = gl.load(job) + skipped, gl.load(job + 1) - skipped
        table, start, end = step + gl.load(job + 3), gl.load(job + 4), gl.load(job + 5)
        first_partial, chunks, pieces = gl.load(job + 6), gl.load(job + 7), gl.load(job + 8)
        state = _empty()
        for chunk in range(start, end, CHUNK):
            lanes, tiles = _numbers(_LANES, 1), chunk // CHUNK * CHUNK + _numbers(CHUNK_TILES, 0) * TILE
            places = scores + (first_lane + lanes) * length + tiles + _numbers(TILE, 2)
            _ask_values(cache + first_column, table, chunk, end, values, CONFIG)
            _weigh(gl.load(places, (lanes < lane_count) & (tiles < end), -INFINITY), memory)
            state = _merge(state, _add_tiles(gl.cdiv(gl.minimum(end - chunk, CHUNK), TILE), values, memory))
        last = pieces == 0
        if not last:
            own = _partial_places(partials, first_partial + start // CHUNK)
            for part in gl.static_range(3):
                gl.store(own[part], state[part])
            last = is_last_piece(arrivals, first_partial, pieces, gl.num_programs(0))
            if last:
                state = _merge_partials(partials, first_partial, chunks)
        if last:
            heads = column_numbers(_LANES, _SUMS)
            targets = out + (first_lane + heads) * CONFIG.size + first_column + row_numbers(_COLUMNS, _SUMS)
            gl.store(targets, (state[2] * gl.div_rn(1.0, state[1])).to(gl.bfloat16), heads < lane_count)
    if gl.program_id(0) + gl.program_id(1) == 0:
        wait_for_previous()


def decode_latents(
    queries: tuple[Tensor, Tensor],
    cache: Tensor,
    jobs: tuple[Tensor, Tensor],
    scratch: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    config: AttentionConfig,
) -> None:
    """`scratch` is for the scores of [lanes, keys], for partial states, and for counting their arrivals."""
    scores, partials, arrivals = scratch
    rows = scores, scores.shape[1]
    grid = KEY_CHUNK // _KEYS, _JOBS_AT_ONCE
    launch(_score_latents, grid, *queries, cache, *jobs, *rows, _KEYS, Constants(config), num_stages=1)
    grid = config.size // _COLUMNS.value * config.lanes // _LANES.value, _JOBS_AT_ONCE
    launch(
        _mix_latents,
        grid,
        *rows,
        cache,
        *jobs,
        partials,
        arrivals,
        out,
        Constants(config),
        num_warps=8,
        maxnreg=80,
    )
