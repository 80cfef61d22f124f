"""Prefill attention with latents. One warp fetches, and two warp groups each add up half of the columns.

Tiles come in pairs. Each group scores one and hands the other its weights, so one group's softmax runs beside
the other's products. The weights take the place of the tile's rotated keys in shared memory. A job's sums
fill half of the registers, so its chunks are merged through the L2 cache.
"""

from typing import TypeAlias

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from samebits.kernels.arithmetic import KEY_TILE
from samebits.kernels.cuda.elementary import exp2
from samebits.kernels.cuda.hopper.jobs import (
    CHUNK_TILES,
    LANES,
    by_lane,
    job_count,
    lane_positions,
    make_ones,
    masked,
    read_job,
)
from samebits.kernels.cuda.hopper.pipeline import (
    Shared,
    announce,
    await_turn,
    barriers,
    buffers,
    column_numbers,
    describe,
    load_box,
    row_numbers,
    sums_layout,
)
from samebits.kernels.cuda.launch import Constants, follow_previous, launch
from samebits.kernels.cuda.paged_attention import TILE, AttentionConfig, cache_row
from samebits.kernels.cuda.softmax_states import LOWEST, ONES, merge_factors

# The three buffers. Each holds 64 rows in pieces: strips of the latent part, then the rotated part.
_FIRST, _SECOND, _QUERIES, _BUFFERS = map(gl.constexpr, range(4))
# All strips, all rotated parts, and the barriers that say that a piece is filled and that it is free.
Pieces: TypeAlias = gl.tuple
# For each lane: the highest score, the total weight in each of ONES columns, and some strips of sums.
State: TypeAlias = gl.tuple


@gluon.constexpr_function
def _strip_width(size: int) -> int:
    return min(size // 2, 128)


@gluon.constexpr_function
def _strip_count(size: int) -> int:
    return int(size // _strip_width(size))


@gluon.jit
def _piece(pieces: Pieces, buffer: gl.tensor, NUMBER: gl.constexpr) -> gl.tuple:
    """Its memory and its two barriers."""
    strips, rotated, filled, freed = pieces
    STRIPS: gl.constexpr = strips.shape[0] // _BUFFERS
    memory = rotated.index(buffer) if NUMBER == STRIPS else strips.index(buffer * STRIPS + NUMBER)
    return memory, filled.index(buffer * (STRIPS + 1) + NUMBER), freed.index(buffer * (STRIPS + 1) + NUMBER)


@gluon.jit
def _free(pieces: Pieces, BUFFER: gl.constexpr, NUMBERS: gl.constexpr) -> None:
    tl.debug_barrier()
    for at in gl.static_range(len(NUMBERS)):
        mbarrier.arrive(_piece(pieces, BUFFER, NUMBERS[at])[2])


@gluon.jit
def _ask(sources: gl.tuple, row: gl.tensor, pieces: Pieces, BUFFER: gl.constexpr, turn: gl.tensor) -> None:
    STRIPS: gl.constexpr = pieces[0].shape[0] // _BUFFERS
    for number in gl.static_range(STRIPS + 1):
        memory, filled, freed = _piece(pieces, BUFFER, number)
        if BUFFER != _QUERIES:
            mbarrier.wait(freed, ~turn & 1)
        source = sources[number // STRIPS]
        column = 0 if BUFFER == _QUERIES and number == STRIPS else number * pieces[0].shape[2]
        mbarrier.expect(filled, source.block_type.nbytes)
        load_box(source, [row, column], filled, memory)


@gluon.jit
def _fetch(
    queries: gl.tuple, cache: gl.tuple, jobs: gl.tuple, pieces: Pieces, scored: Shared, CONFIG: gl.constexpr
) -> None:
    """A pair that lacks its second tile gets the first again, which is then masked."""
    turn = 0
    for deal in range(job_count(jobs, CONFIG)):
        _, first_lane, _, _, table, tiles = read_job(jobs, deal, CONFIG)
        await_turn(scored, deal + 1)
        _ask(queries, first_lane, pieces, _QUERIES, deal)
        for tile in range(0, tiles, 2):
            first = cache_row(table, tile * TILE, CONFIG)
            second = cache_row(table, gl.minimum(tile + 1, tiles - 1) * TILE, CONFIG)
            _ask(cache, first, pieces, _FIRST, turn)
            _ask(cache, second, pieces, _SECOND, turn)
            turn += 1


@gluon.jit
def _scores(pieces: Pieces, BUFFER: gl.constexpr, turn: gl.tensor) -> gl.tensor:
    coming = gl.zeros([LANES, TILE], gl.float32, sums_layout(LANES, TILE, 4))
    zero = turn >> 31  # or the compiler would keep the 72 operands' addresses in registers
    for number in gl.static_range(pieces[0].shape[0] // _BUFFERS + 1):
        keys, filled, _ = _piece(pieces, BUFFER + zero, number)
        mbarrier.wait(filled, turn & 1)
        query = _piece(pieces, _QUERIES + zero, number)[0]
        coming = hopper.warpgroup_mma(query, keys.permute([1, 0]), coming, use_acc=number > 0, is_async=True)
    return hopper.warpgroup_mma_wait(0, [coming])


@gluon.jit
def _hand_over(
    scores: gl.tensor, top: gl.tensor, pieces: Pieces, handover: gl.tuple, BUFFER: gl.constexpr
) -> gl.tuple:
    """The new top and the tile's weights, which it also leaves for the other group."""
    top = gl.maximum(top, gl.max(scores, 1))
    weights = exp2(scores - top[:, None], False).to(gl.bfloat16)
    tl.debug_barrier()  # every warp has read the rotated keys
    pieces[1].index(BUFFER).store(weights)
    handover[0].index(BUFFER).store(top)
    hopper.fence_async_shared()
    announce(handover[1], BUFFER)
    return top, gl.convert_layout(weights, gl.DotOperandLayout(0, scores.type.layout, 2))


@gluon.jit
def _take_over(pieces: Pieces, handover: gl.tuple, BUFFER: gl.constexpr, turn: gl.tensor) -> gl.tuple:
    LAYOUT: gl.constexpr = sums_layout(LANES, TILE, 4)
    mbarrier.wait(handover[1].index(BUFFER), turn & 1)
    top = handover[0].index(BUFFER).load(gl.SliceLayout(1, LAYOUT))
    return top, pieces[1].index(BUFFER).load(gl.DotOperandLayout(0, LAYOUT, 2))


@gluon.jit
def _start_adding(
    chunk: State, weighed: gl.tuple, pieces: Pieces, ones: Shared, BUFFER: gl.constexpr, HALF: gl.constexpr
) -> gl.tuple:
    """The new top, and the products under way. The weights come last, so that their registers are kept."""
    top, weights = weighed
    STRIPS: gl.constexpr = len(chunk) - 2
    fade = exp2(chunk[0] - top, False)
    faded = [part * by_lane(fade, part) for part in chunk[1:]]
    lefts = [gl.convert_layout(weights, gl.DotOperandLayout(0, part.type.layout, 2)) for part in faded]
    coming: gl.tuple = (hopper.warpgroup_mma(lefts[0], ones.permute([1, 0]), faded[0], is_async=True),)
    for strip in gl.static_range(STRIPS):
        values = _piece(pieces, BUFFER, HALF * STRIPS + strip)[0]
        coming += (hopper.warpgroup_mma(lefts[strip + 1], values, faded[strip + 1], is_async=True),)
    coming += (weights,)
    return top, coming


@gluon.constexpr_function
def _last_read(strips: int, buffer: int, half: int) -> list[int]:
    """The pieces that a group frees: its own strips, and the weights that it took over."""
    return [*range(half * strips, (half + 1) * strips), *[2 * strips] * (buffer != half)]


@gluon.jit
def _end_adding(adding: gl.tuple, pieces: Pieces, BUFFER: gl.constexpr, HALF: gl.constexpr) -> State:
    chunk = adding[:1] + hopper.warpgroup_mma_wait(0, adding[1])[:-1]
    _free(pieces, BUFFER, _last_read(len(chunk) - 2, BUFFER, HALF))
    return chunk


@gluon.jit
def _empty(CONFIG: gl.constexpr) -> State:
    WIDTH: gl.constexpr = _strip_width(CONFIG.size)
    top = gl.full([LANES], LOWEST, gl.float32, gl.SliceLayout(1, sums_layout(LANES, TILE, 4)))
    totals = gl.zeros([LANES, ONES], gl.float32, sums_layout(LANES, ONES, 4))
    sums = gl.zeros([LANES, WIDTH], gl.float32, sums_layout(LANES, WIDTH, 4))
    return (top, totals) + (sums,) * (_strip_count(CONFIG.size) // 2)


@gluon.jit
def _by_thread(strip: gl.tensor) -> gl.tensor:
    """Flat, in an order in which each thread's sums come four at a time, and a warp's are contiguous."""
    by_owner = strip.reshape([4, 2, 8, strip.shape[1] // 8, 4, 2])
    return by_owner.permute([3, 0, 2, 4, 1, 5]).reshape([strip.numel])


@gluon.constexpr_function
def _rows_in_quads(width: int) -> gl.DistributedLinearLayout:
    """As near to the sums' layout as gives each thread 16 bytes of a row."""
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], *([0, column] for column in (32, 64) if column < width)]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def _store_strip(
    out: gl.tensor, flat: gl.tensor, scale: gl.tensor, lane_count: gl.tensor, SIZE: gl.constexpr
) -> None:
    WIDTH: gl.constexpr = flat.numel // LANES
    ROWS: gl.constexpr = _rows_in_quads(WIDTH)
    sums = flat.reshape([WIDTH // 8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape([LANES, WIDTH])
    sums = gl.convert_layout(sums, scale.type.layout, assert_trivial=True)
    result, lanes = gl.convert_layout((sums * scale).to(gl.bfloat16), ROWS), row_numbers(LANES, ROWS)
    gl.store(out + lanes * SIZE + column_numbers(WIDTH, ROWS), result, lanes < lane_count)


@gluon.jit
def _merge(
    state: gl.tuple, chunk: State, memory: gl.tensor, begun: gl.tensor, out: gl.tensor, lane_count: gl.tensor
) -> gl.tuple:
    """The `state` is a top and totals, and has its sums in `memory`. With an `out`, they go there instead."""
    top, a, b = merge_factors(state[0], chunk[0])
    totals = state[1] * by_lane(a, state[1]) + chunk[1] * by_lane(b, state[1])
    if out is not None:
        scale = by_lane(gl.div_rn(1.0, gl.max(totals, 1)), chunk[2])
    STRIPS: gl.constexpr = len(chunk) - 2
    WIDTH: gl.constexpr = chunk[2].shape[1]
    kept = _by_thread(gl.broadcast(by_lane(a, chunk[2]), chunk[2])[0])
    memory += gl.arange(0, LANES * WIDTH, kept.type.layout)
    for strip in gl.static_range(STRIPS):
        earlier = gl.load(memory + strip * LANES * WIDTH, begun, 0.0, cache_modifier=".cg")
        merged = earlier * kept + _by_thread(chunk[2 + strip] * by_lane(b, chunk[2]))
        if out is None:
            gl.store(memory + strip * LANES * WIDTH, merged, cache_modifier=".cg")
        else:
            _store_strip(out + strip * WIDTH, merged, scale, lane_count, 2 * STRIPS * WIDTH)
    return top, totals


@gluon.jit
def _attend(
    jobs: gl.tuple,
    pieces: Pieces,
    handover: gl.tuple,
    scored: Shared,
    ones: Shared,
    states: gl.tensor,
    out: gl.tensor,
    HALF: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Where a chunk ends, each group merges while the other scores. Both at once were slower."""
    memory = states + (2 * gl.program_id(0) + HALF) * (LANES * CONFIG.size // 2)
    turn = 0
    for deal in range(job_count(jobs, CONFIG)):
        _, first_lane, lane_count, shift, _, tiles = read_job(jobs, deal, CONFIG)
        positions, chunk = lane_positions(first_lane, shift, CONFIG), _empty(CONFIG)
        state = chunk[:2]
        for number in gl.static_range(_strip_count(CONFIG.size) + 1):
            mbarrier.wait(_piece(pieces, _QUERIES, number)[1], deal & 1)
        for tile in range(0, tiles, 2):
            after_chunk = (tile > 0) & (tile % CHUNK_TILES == 0)
            if HALF == _SECOND and after_chunk:
                state = _merge(state, chunk, memory, tile > CHUNK_TILES, None, None)
                chunk = _empty(CONFIG)
            scores = masked(_scores(pieces, HALF, turn), tile + HALF, positions)
            if tile + 2 >= tiles:
                announce(scored, deal)
            if HALF == _FIRST:
                first = _hand_over(scores, gl.where(after_chunk, LOWEST, chunk[0]), pieces, handover, _FIRST)
                if after_chunk:
                    state = _merge(state, chunk, memory, tile > CHUNK_TILES, None, None)
                    chunk = _empty(CONFIG)
                adding = _start_adding(chunk, first, pieces, ones, _FIRST, HALF)
                chunk = _end_adding(adding, pieces, _FIRST, HALF)
                second = _take_over(pieces, handover, _SECOND, turn)
            else:
                first = _take_over(pieces, handover, _FIRST, turn)
                adding = _start_adding(chunk, first, pieces, ones, _FIRST, HALF)
                second = _hand_over(scores, first[0], pieces, handover, _SECOND)
                chunk = _end_adding(adding, pieces, _FIRST, HALF)
            adding = _start_adding(chunk, second, pieces, ones, _SECOND, HALF)
            chunk = _end_adding(adding, pieces, _SECOND, HALF)
            turn += 1
        target = out + first_lane.to(gl.int64) * CONFIG.size + HALF * CONFIG.size // 2
        _merge(state, chunk, memory, tiles > CHUNK_TILES, target, lane_count)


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
    STRIPS: gl.constexpr = _strip_count(CONFIG.size)
    filled, freed = barriers(_BUFFERS * (STRIPS + 1), 1), barriers(_BUFFERS * (STRIPS + 1), 1)
    pieces = buffers(latents, _BUFFERS * STRIPS), buffers(rotated_keys, _BUFFERS), filled, freed
    tops = gl.allocate_shared_memory(gl.float32, [2, LANES], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    jobs, handover, scored, ones = (step, job_span), (tops, barriers(2, 1)), barriers(1, 2), make_ones()
    hopper.fence_async_shared()
    follow_previous()
    gl.warp_specialize(
        [
            (_fetch, ((queries, rotated_queries), (latents, rotated_keys), jobs, pieces, scored, CONFIG)),
            (_attend, (jobs, pieces, handover, scored, ones, states, out, _FIRST, CONFIG)),
            (_attend, (jobs, pieces, handover, scored, ones, states, out, _SECOND, CONFIG)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[240, 240],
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
    boxes = [KEY_TILE, _strip_width(config.size)], [KEY_TILE, config.extra]
    asked = [describe(part.flatten(0, 1), box) for part, box in zip(queries, boxes, strict=True)]
    tiles = [describe(cache, box) for box in boxes]
    arguments = *asked, *tiles, *jobs, states, out, Constants(config)
    launch(_prefill_latents, (programs,), *arguments, num_warps=4, maxnreg=168)
