"""Prefill attention with heads. One warp fetches keys and values, and two warp groups take 64 lanes each.

The groups take turns at the tensor cores, and each works out a tile's weights while its products for the tile
before are running.
"""

from typing import TypeAlias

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
    rows_layout,
    slot,
    sums_layout,
)
from samebits.kernels.cuda.launch import Constants, follow_previous, launch
from samebits.kernels.cuda.paged_attention import TILE, AttentionConfig, cache_row
from samebits.kernels.cuda.softmax_states import LOWEST, ONES, merge_factors

_STAGES = gl.constexpr(4)

# Buffers of keys and of values, and the barriers that say when each pair is filled and when it is freed.
Ring: TypeAlias = gl.tuple
# For each lane: the highest score [lanes], the total weight [lanes, ONES] and the sums [lanes, size].
State: TypeAlias = gl.tuple


@gluon.jit
def _fetch(cache: tma.tensor_descriptor, jobs: gl.tuple, ring: Ring, CONFIG: gl.constexpr) -> None:
    keys, values, filled, freed = ring
    turn = 0
    for deal in range(job_count(jobs, CONFIG)):
        kv_head, _, _, _, table, tiles = read_job(jobs, deal, CONFIG)
        for tile in range(tiles):
            row = cache_row(table, tile * TILE, CONFIG) + kv_head * CONFIG.block_size
            await_room(freed, turn)
            arrival = slot(filled, turn)
            mbarrier.expect(arrival, 2 * cache.block_type.nbytes)
            load_box(cache, [row, 0], arrival, slot(keys, turn))
            row += CONFIG.kv_heads * CONFIG.block_size
            load_box(cache, [row, 0], arrival, slot(values, turn))
            turn += 1


@gluon.constexpr_function
def _baton(action: str, group: int) -> str:
    # Triton numbers its own barriers from 0, one for each role.
    return f"bar.{action} {14 + group}, 256; mov.b32 $0, 0;"


@gluon.jit
def _take_baton(GROUP: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_baton("sync", GROUP), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _pass_baton(GROUP: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_baton("arrive", 1 - GROUP), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _start_scores(query: gl.tensor, keys: Shared) -> gl.tensor:
    unset = gl.zeros([LANES, TILE], gl.float32, sums_layout(LANES, TILE, 4))
    return hopper.warpgroup_mma(query, keys.permute([1, 0]), unset, use_acc=False, is_async=True)


@gluon.jit
def _as_operand(weights: gl.tensor, result: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = gl.DotOperandLayout(0, result.type.layout, 2)
    return gl.convert_layout(weights.to(gl.bfloat16), layout, assert_trivial=True)


@gluon.jit
def _start_sums(
    weights: gl.tensor, ones: Shared, values: Shared, totals: gl.tensor, sums: gl.tensor
) -> gl.tuple:
    totals = hopper.warpgroup_mma(_as_operand(weights, totals), ones.permute([1, 0]), totals, is_async=True)
    return totals, hopper.warpgroup_mma(weights, values, sums, is_async=True)


@gluon.jit
def _merge(top: gl.tensor, totals: gl.tensor, held: Shared, begun: gl.tensor, chunk: State) -> State:
    """The sums so far are `held` in shared memory: in registers they would leave the exponential no room."""
    top, a, b = merge_factors(top, chunk[0])
    sums = chunk[2]
    if begun:
        sums = held.load(sums.type.layout) * by_lane(a, sums) + sums * by_lane(b, sums)
    return top, totals * by_lane(a, totals) + chunk[1] * by_lane(b, totals), sums


@gluon.jit
def _attend_tiles(
    query: gl.tensor,
    positions: gl.tuple,
    tiles: gl.tensor,
    ring: Ring,
    turn: gl.tensor,
    ones: Shared,
    held: Shared,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """The fp32 output, for the `tiles` of the ring from `turn` on."""
    keys, values, filled, freed = ring
    lowest = gl.full([LANES], LOWEST, gl.float32, positions[0].type.layout)
    no_totals = gl.zeros([LANES, ONES], gl.float32, sums_layout(LANES, ONES, 4))
    size: gl.constexpr = held.shape[1]
    no_sums = gl.zeros([LANES, size], gl.float32, sums_layout(LANES, size, 4))
    merged_top, merged_totals, totals, sums = lowest, no_totals, no_totals, no_sums

    await_turn(filled, turn)
    scores = hopper.warpgroup_mma_wait(0, [_start_scores(query, slot(keys, turn))])
    top, fade, exact = weigh(scores, lowest, gl.to_tensor(0), positions)
    weights = _as_operand(exact, sums)
    await_turn(filled, turn + 1, tiles > 1)
    for tile in range(1, tiles):
        _take_baton(GROUP)
        coming_scores = _start_scores(query, slot(keys, turn + 1))
        coming = _start_sums(weights, ones, slot(values, turn), totals, sums)
        _pass_baton(GROUP)
        new_chunk = tile % CHUNK_TILES == 0
        scores = hopper.warpgroup_mma_wait(2, [coming_scores])
        new_top, fade, exact = weigh(scores, gl.where(new_chunk, lowest, top), tile, positions)
        # This wait also keeps ptxas from moving the next one up, which would end the overlap.
        await_turn(filled, turn + 2, tile + 1 < tiles)
        totals, sums, weights, exact = hopper.warpgroup_mma_wait(0, [coming[0], coming[1], weights, exact])
        announce(freed, turn)
        if new_chunk:
            merged_top, merged_totals, sums = _merge(
                merged_top, merged_totals, held, tile > CHUNK_TILES, (top, totals, sums)
            )
            held.store(sums)
            totals, sums = no_totals, no_sums
        else:
            totals, sums = totals * by_lane(fade, totals), sums * by_lane(fade, sums)
        top, weights, turn = new_top, _as_operand(exact, sums), turn + 1
    coming = _start_sums(weights, ones, slot(values, turn), totals, sums)
    totals, sums, weights = hopper.warpgroup_mma_wait(0, [coming[0], coming[1], weights])
    announce(freed, turn)
    top, totals, sums = _merge(merged_top, merged_totals, held, tiles > CHUNK_TILES, (top, totals, sums))
    return sums * by_lane(gl.div_rn(1.0, gl.max(totals, 1)), sums)


@gluon.jit
def _places(kv_head: gl.tensor, first_lane: gl.tensor, end_lane: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    """Where the lanes' queries and outputs lie, and which lanes are real."""
    layout: gl.constexpr = rows_layout(LANES, CONFIG.size, 4)
    lanes = first_lane + row_numbers(LANES, layout)
    heads = (lanes // CONFIG.group * CONFIG.kv_heads + kv_head) * CONFIG.group + lanes % CONFIG.group
    return heads.to(gl.int64) * CONFIG.size + column_numbers(CONFIG.size, layout), lanes < end_lane


@gluon.jit
def _attend(
    tensors: gl.tuple,
    jobs: gl.tuple,
    ring: Ring,
    scratch: gl.tuple,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    queries, out = tensors
    ones, staging, held = scratch[0], scratch[1].index(GROUP), scratch[2].index(GROUP)
    scored: gl.constexpr = sums_layout(LANES, TILE, 4)
    if GROUP == 1:
        _pass_baton(GROUP)
    turn = 0
    for deal in range(job_count(jobs, CONFIG)):
        kv_head, first_lane, lane_count, shift, _, tiles = read_job(jobs, deal, CONFIG)
        first_lane, end_lane = first_lane + GROUP * LANES, first_lane + lane_count
        places, active = _places(kv_head, first_lane, end_lane, CONFIG)
        staging.store(gl.load(queries + places, active, 0.0))
        query = staging.load(gl.DotOperandLayout(0, scored, 2))
        positions = lane_positions(first_lane, shift, CONFIG)
        staging.store(_attend_tiles(query, positions, tiles, ring, turn, ones, held, GROUP).to(gl.bfloat16))
        gl.store(out + places, staging.load(places.type.layout), active)
        turn += tiles
    if GROUP == 0:
        _take_baton(GROUP)


@gluon.jit
def _prefill_heads(
    queries: gl.tensor,
    cache: tma.tensor_descriptor,
    step: gl.tensor,
    job_span: gl.tensor,
    out: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    ring = buffers(cache, _STAGES), buffers(cache, _STAGES), barriers(_STAGES, 1), barriers(_STAGES, 2)
    held = gl.allocate_shared_memory(
        gl.float32, [2, LANES, CONFIG.size], gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    )
    # Queries and outputs pass through here, between the layouts of memory and of the tensor core.
    staging = gl.allocate_shared_memory(gl.bfloat16, [2, LANES, CONFIG.size], cache.layout)
    jobs, scratch = (step, job_span), (make_ones(), staging, held)
    hopper.fence_async_shared()
    follow_previous()
    gl.warp_specialize(
        [
            (_attend, ((queries, out), jobs, ring, scratch, 0, CONFIG)),
            (_attend, ((queries, out), jobs, ring, scratch, 1, CONFIG)),
            (_fetch, (cache, jobs, ring, CONFIG)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def prefill_heads(
    programs: int,
    queries: Tensor,
    cache: Tensor,
    jobs: tuple[Tensor, Tensor],
    out: Tensor,
    config: AttentionConfig,
) -> None:
    """Run whole jobs of 128 lanes."""
    tiles = describe(cache, [KEY_TILE, config.size])
    launch(_prefill_heads, (programs,), queries, tiles, *jobs, out, Constants(config), maxnreg=168)
