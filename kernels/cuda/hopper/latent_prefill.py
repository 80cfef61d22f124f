"""Prefill attention with latents. One warp fetches, one warp group scores, and two add up the values.

A job's 64 lanes of sums fill half of the registers, so its chunks are merged through the L2 cache. The tile's
weights take the place of its rotated keys in shared memory.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from samebits.kernels.arithmetic import KEY_TILE
from samebits.kernels.cuda.hopper.jobs import (
    CHUNK_TILES,
    LANES,
    by_lane,
    job_count,
    lane_positions,
    make_ones,
    read_job,
    weigh,
)
from samebits.kernels.cuda.hopper.pipeline import (
    Shared,
    announce,
    await_room,
    await_turn,
    barriers,
    buffers,
    column_numbers,
    describe,
    load_box,
    row_numbers,
    slot,
    sums_layout,
)
from samebits.kernels.cuda.launch import Constants, follow_previous, launch
from samebits.kernels.cuda.paged_attention import (
    LOWEST,
    ONES,
    TILE,
    AttentionConfig,
    cache_row,
    merge_factors,
)

_STAGES = gl.constexpr(2)
# What the scorer hands over for each lane with a tile. The last three are set where a chunk or a job ends.
_FADE, _STATE_FACTOR, _CHUNK_FACTOR, _SCALE, _FACTORS = map(gl.constexpr, range(5))


@gluon.constexpr_function
def _strip_width(size: int) -> int:
    """The sums are held in strips of columns, which are merged one after another."""
    return min(size, 128)


@gluon.constexpr_function
def _strip_count(size: int) -> int:
    return int(size // _strip_width(size))


@gluon.jit
def _ask(sources: gl.tuple, row: gl.tensor, COLUMN: gl.constexpr, ring: gl.tuple, turn: gl.tensor) -> None:
    """For 64 rows of a wide part, in strips. The last brings the rotated part, which starts at COLUMN."""
    wide, rotated, filled, freed = ring
    STRIPS: gl.constexpr = wide.shape[0] // rotated.shape[0]
    for strip in gl.static_range(STRIPS):
        piece = turn * STRIPS + strip
        await_room(freed, piece)
        arrival = slot(filled, piece)
        mbarrier.expect(
            arrival, sources[0].block_type.nbytes + (strip == STRIPS - 1) * sources[1].block_type.nbytes
        )
        load_box(sources[0], [row, strip * wide.shape[2]], arrival, slot(wide, piece))
    load_box(sources[1], [row, COLUMN], arrival, slot(rotated, turn))


@gluon.jit
def _fetch(
    queries: gl.tuple,
    cache: gl.tuple,
    jobs: gl.tuple,
    query_ring: gl.tuple,
    key_ring: gl.tuple,
    CONFIG: gl.constexpr,
) -> None:
    turn = 0
    for deal in range(job_count(jobs, CONFIG)):
        _, first_lane, _, _, table, tiles = read_job(jobs, deal, CONFIG)
        _ask(queries, first_lane, 0, query_ring, deal)
        for tile in range(tiles):
            _ask(cache, cache_row(table, tile * TILE, CONFIG), CONFIG.size, key_ring, turn)
            turn += 1


@gluon.jit
def _factor(factors: Shared, turn: gl.tensor, WHICH: gl.constexpr) -> Shared:
    return slot(factors, turn * _FACTORS + WHICH)


@gluon.jit
def _scores(query_ring: gl.tuple, key_ring: gl.tuple, turn: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    STRIPS: gl.constexpr = _strip_count(CONFIG.size)
    WIDTH: gl.constexpr = _strip_width(CONFIG.size)
    coming = gl.zeros([LANES, TILE], gl.float32, sums_layout(LANES, TILE, 4))
    for strip in gl.static_range(STRIPS):
        piece = turn * STRIPS + strip
        await_turn(key_ring[2], piece)
        query, keys = query_ring[0].index(0).slice(strip * WIDTH, WIDTH, 1), slot(key_ring[0], piece)
        coming = hopper.warpgroup_mma(query, keys.permute([1, 0]), coming, use_acc=strip > 0, is_async=True)
    query, keys = query_ring[1].index(0), slot(key_ring[1], turn)
    coming = hopper.warpgroup_mma(query, keys.permute([1, 0]), coming, is_async=True)
    return hopper.warpgroup_mma_wait(0, [coming])


@gluon.jit
def _score(
    jobs: gl.tuple,
    query_ring: gl.tuple,
    key_ring: gl.tuple,
    handover: gl.tuple,
    ones: Shared,
    CONFIG: gl.constexpr,
) -> None:
    factors, weighed = handover
    scored: gl.constexpr = sums_layout(LANES, TILE, 4)
    counted: gl.constexpr = sums_layout(LANES, ONES, 4)
    lowest = gl.full([LANES], LOWEST, gl.float32, gl.SliceLayout(1, scored))
    no_totals = gl.zeros([LANES, ONES], gl.float32, counted)
    turn = 0
    for deal in range(job_count(jobs, CONFIG)):
        _, first_lane, _, shift, _, tiles = read_job(jobs, deal, CONFIG)
        positions = lane_positions(first_lane, shift, CONFIG)
        state_top, state_totals, top, totals = lowest, no_totals, lowest, no_totals
        await_turn(query_ring[2], deal)
        for tile in range(tiles):
            scores = _scores(query_ring, key_ring, turn, CONFIG)
            last = tile == tiles - 1
            if last:
                announce(query_ring[3], deal)
            top, fade, exact = weigh(scores, top, tile, positions)
            weights = exact.to(gl.bfloat16)
            tl.debug_barrier()  # every warp has read the rotated keys
            slot(key_ring[1], turn).store(weights)
            _factor(factors, turn, _FADE).store(fade)
            weights = gl.convert_layout(weights, gl.DotOperandLayout(0, counted, 2))
            ends_chunk = last | ((tile + 1) % CHUNK_TILES == 0)
            hopper.fence_async_shared()
            announce(weighed, turn, ~ends_chunk)
            totals = hopper.warpgroup_mma(weights, ones.permute([1, 0]), totals * by_lane(fade, totals))
            if ends_chunk:
                state_top, a, b = merge_factors(state_top, top)
                state_totals = state_totals * by_lane(a, totals) + totals * by_lane(b, totals)
                _factor(factors, turn, _STATE_FACTOR).store(a)
                _factor(factors, turn, _CHUNK_FACTOR).store(b)
                if last:
                    _factor(factors, turn, _SCALE).store(gl.div_rn(1.0, gl.max(state_totals, 1)))
                announce(weighed, turn)
                top, totals = lowest, no_totals
            turn += 1


@gluon.jit
def _lane_factors(factors: Shared, turn: gl.tensor, WHICH: gl.constexpr, like: gl.tensor) -> gl.tensor:
    return _factor(factors, turn, WHICH).load(gl.SliceLayout(1, like.type.layout))[:, None]


@gluon.jit
def _add_values(sums: gl.tuple, key_ring: gl.tuple, factors: Shared, turn: gl.tensor) -> gl.tuple:
    """Frees each strip but the last as soon as it has been read."""
    fade = _lane_factors(factors, turn, _FADE, sums[0])
    weights = slot(key_ring[1], turn).load(gl.DotOperandLayout(0, sums[0].type.layout, 2))
    faded = [strip * fade for strip in sums]
    coming: gl.tuple = (weights,)
    for strip in gl.static_range(len(sums)):
        values = slot(key_ring[0], turn * len(sums) + strip)
        coming += (hopper.warpgroup_mma(weights, values, faded[strip], is_async=True),)
        if strip > 0:
            hopper.warpgroup_mma_wait(1, [weights])
            announce(key_ring[3], turn * len(sums) + strip - 1)
    return hopper.warpgroup_mma_wait(0, coming)[1:]


@gluon.jit
def _strip_places(WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Where a strip of the state lies. In this order a warp's accesses to its sums are contiguous."""
    columns = column_numbers(WIDTH, LAYOUT)
    return (columns // 8 * LANES + row_numbers(LANES, LAYOUT)) * 8 + columns % 8


@gluon.jit
def _merge(sums: gl.tuple, state: gl.tensor, begun: gl.tensor, factors: gl.tuple, ends: gl.tuple) -> None:
    """With a job's last chunk, the result goes to the output in place of the state."""
    WIDTH: gl.constexpr = sums[0].shape[1]
    LAYOUT: gl.constexpr = sums[0].type.layout
    last, out, lane_count = ends
    state += _strip_places(WIDTH, LAYOUT)
    lanes = row_numbers(LANES, LAYOUT)
    out += lanes * (len(sums) * WIDTH) + column_numbers(WIDTH, LAYOUT)
    earlier: gl.tuple = (gl.load(state, begun, 0.0, cache_modifier=".cg"),)
    for strip in gl.static_range(len(sums)):
        merged = earlier[strip] * factors[0] + sums[strip] * factors[1]
        if last:
            gl.store(out + strip * WIDTH, (merged * factors[2]).to(gl.bfloat16), lanes < lane_count)
        else:
            gl.store(state + strip * LANES * WIDTH, merged, cache_modifier=".cg")
        # Each strip that is done leaves registers for loading two more.
        for ahead in gl.static_range(2 * strip + 1, min(2 * strip + 3, len(sums))):
            earlier += (gl.load(state + ahead * LANES * WIDTH, begun, 0.0, cache_modifier=".cg"),)


@gluon.jit
def _mix(
    jobs: gl.tuple,
    key_ring: gl.tuple,
    handover: gl.tuple,
    states: gl.tensor,
    out: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    factors, weighed = handover
    width: gl.constexpr = _strip_width(CONFIG.size)
    no_sums = gl.zeros([LANES, width], gl.float32, sums_layout(LANES, width, 8))
    state = states + gl.program_id(0) * (LANES * CONFIG.size)
    turn = 0
    for deal in range(job_count(jobs, CONFIG)):
        _, first_lane, lane_count, _, _, tiles = read_job(jobs, deal, CONFIG)
        for start in range(0, tiles, CHUNK_TILES):
            sums = (no_sums,) * (CONFIG.size // width)
            count = gl.minimum(tiles - start, CHUNK_TILES)
            for tile in range(count):
                await_turn(weighed, turn + tile)
                sums = _add_values(sums, key_ring, factors, turn + tile)
                announce(key_ring[3], (turn + tile + 1) * len(sums) - 1, tile < count - 1)
            turn += count
            a = _lane_factors(factors, turn - 1, _STATE_FACTOR, no_sums)
            b = _lane_factors(factors, turn - 1, _CHUNK_FACTOR, no_sums)
            scale = _lane_factors(factors, turn - 1, _SCALE, no_sums)
            announce(key_ring[3], turn * len(sums) - 1)
            ends = start + count == tiles, out + first_lane.to(gl.int64) * CONFIG.size, lane_count
            _merge(sums, state, start > 0, (a, b, scale), ends)


@gluon.jit
def _ring(sources: gl.tuple, STAGES: gl.constexpr, STRIPS: gl.constexpr) -> gl.tuple:
    PIECES: gl.constexpr = STAGES * STRIPS
    return buffers(sources[0], PIECES), buffers(sources[1], STAGES), barriers(PIECES, 1), barriers(PIECES, 1)


@gluon.jit
def _prefill_latents(
    queries: tma.tensor_descriptor,
    rotated_queries: tma.tensor_descriptor,
    latents: tma.tensor_descriptor,
    rotated_keys: tma.tensor_descriptor,
    step: gl.tensor,
    job_span: gl.tensor,
    states: gl.tensor,
    out: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    asked, cache, jobs = (queries, rotated_queries), (latents, rotated_keys), (step, job_span)
    query_ring, key_ring, ones = (
        _ring(asked, 1, 1),
        _ring(cache, _STAGES, _strip_count(CONFIG.size)),
        make_ones(),
    )
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    handover = (
        gl.allocate_shared_memory(gl.float32, [_STAGES * _FACTORS, LANES], plain),
        barriers(_STAGES, 1),
    )
    hopper.fence_async_shared()
    follow_previous()
    gl.warp_specialize(
        [
            # The first needs no registers for its arguments, and this one has the fewest to spare.
            (_mix, (jobs, key_ring, handover, states, out, CONFIG)),
            (_score, (jobs, query_ring, key_ring, handover, ones, CONFIG)),
            (_fetch, (asked, cache, jobs, query_ring, key_ring, CONFIG)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[104, 24],
    )


def prefill_latents(
    programs: int,
    queries: tuple[Tensor, Tensor],
    cache: Tensor,
    jobs: tuple[Tensor, Tensor],
    states: Tensor,
    out: Tensor,
    config: AttentionConfig,
) -> None:
    """Run whole jobs of 64 lanes. `states` has room for the fp32 sums of each program."""
    assert states.numel() >= programs * config.lanes * config.size
    asked = [describe(part.flatten(0, 1), [config.lanes, part.shape[-1]]) for part in queries]
    tiles = [describe(cache, [KEY_TILE, width]) for width in (_strip_width(config.size), config.extra)]
    launch(
        _prefill_latents,
        (programs,),
        *asked,
        *tiles,
        *jobs,
        states,
        out,
        Constants(config),
        num_warps=8,
        maxnreg=128,
    )
