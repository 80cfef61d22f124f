"""The experts' products in a large step. Each processor has one program, which takes tile after tile.

One warp group gathers the tokens' rows. It starts on a tile while the others still store the one before.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

from samebits.kernels.cuda.elementary import silu, to_bf16
from samebits.kernels.cuda.hopper.pipeline import (
    announce,
    await_room,
    await_turn,
    barriers,
    buffers,
    column_numbers,
    load_async,
    rows_layout,
    slot,
    sums_layout,
)
from samebits.kernels.cuda.hopper.streaming import ask, prepare
from samebits.kernels.cuda.launch import Constants, ceil_div, follow_previous, hardware, launch, power_of_two
from samebits.kernels.cuda.routing import ExpertGroups, sorted_tile
from samebits.kernels.cuda.tiles import Tile
from samebits.kernels.interface import Matrix

_GATHERING_WARPS, _GATHERING_REGISTERS = gl.constexpr(4), gl.constexpr(72)
_REGISTERS_AT_LAUNCH = 168


@gluon.jit
def _experts(COUNT: gl.constexpr) -> gl.tensor:
    """Every warp has all the numbers, so that it needs no other to find a tile."""
    return gl.arange(0, COUNT, gl.BlockedLayout([COUNT // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def _find(
    number: gl.tensor, work: gl.tuple, EXPERTS: gl.constexpr, LAYOUT: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    """A tile's expert, its first output, its slots as a column, and which of those are real."""
    groups, _, width, _ = work
    across, lanes = gl.cdiv(width, FORM.outputs), gl.arange(0, FORM.tokens, gl.SliceLayout(1, LAYOUT))
    expert, slots, taken = sorted_tile(number // across, groups, _experts(EXPERTS), lanes)
    return expert, number % across * FORM.outputs, slots[:, None], taken[:, None]


@gluon.jit
def _gather(
    x: gl.tensor,
    weight: tma.tensor_descriptor,
    rings: gl.tuple,
    work: gl.tuple,
    SLOTS_PER_INPUT: gl.constexpr,
    EXPERTS: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = rows_layout(FORM.tokens, FORM.depth, _GATHERING_WARPS)
    tokens, rows, filled, freed = rings
    turn, steps = 0, work[3]
    for number in range(gl.program_id(0), work[1], gl.num_programs(0)):
        expert, first_output, slots, taken = _find(number, work, EXPERTS, ROWS, FORM)
        starts = x + (slots // SLOTS_PER_INPUT).to(gl.int64) * (steps * FORM.depth)
        starts += column_numbers(FORM.depth, ROWS)
        for step in range(steps):
            await_room(freed, turn)
            ask((weight, rows, expert, first_output), filled, step, turn)
            load_async(slot(tokens, turn), starts + step * FORM.depth, taken)
            async_copy.mbarrier_arrive(slot(filled, turn), increment_count=False)
            turn += 1


@gluon.jit
def _sums(rings: gl.tuple, first_turn: gl.tensor, steps: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    tokens, rows, filled, freed = rings
    sums = gl.zeros(FORM.shape, gl.float32, sums_layout(FORM.tokens, FORM.rows, FORM.warps))
    coming = hopper.warpgroup_mma_init(sums)
    gl.assume(steps > 0)
    for step in range(steps):
        turn = first_turn + step
        await_turn(filled, turn)
        hopper.fence_async_shared()
        right = slot(rows, turn).reshape([FORM.rows, FORM.depth]).permute([1, 0])
        coming = hopper.warpgroup_mma(slot(tokens, turn), right, coming, is_async=True)
        coming = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [coming]))
        announce(freed, turn - 1, step > 0)
    sums = hopper.warpgroup_mma_wait(0, [coming])
    announce(freed, first_turn + steps - 1)
    return sums


@gluon.jit
def _multiply(
    rings: gl.tuple, work: gl.tuple, out: gl.tensor, EXPERTS: gl.constexpr, FORM: gl.constexpr
) -> None:
    HALF: gl.constexpr = FORM.rows // 2
    ROWS: gl.constexpr = rows_layout(FORM.tokens, HALF, FORM.warps)
    tiles, width, steps = work[1:]
    turn = 0
    for number in range(gl.program_id(0), tiles, gl.num_programs(0)):
        _, first_output, slots, taken = _find(number, work, EXPERTS, ROWS, FORM)
        sums = to_bf16(_sums(rings, turn, steps, FORM))
        turn += steps
        halves = gl.split(sums.reshape([FORM.tokens, 2, HALF]).permute([0, 2, 1]))
        if FORM.parts == 2:
            results = ((silu(halves[0]) * halves[1].to(gl.float32)).to(gl.bfloat16),)
        else:
            results = halves
        for i in gl.static_range(len(results)):
            columns = first_output + i * HALF + column_numbers(HALF, ROWS)
            places = out + slots.to(gl.int64) * width + columns
            gl.store(places, gl.convert_layout(results[i], ROWS), taken & (columns < width))


@gluon.jit(do_not_specialize=["slot_count"])
def _streamed_experts(
    x: gl.tensor,
    weight: tma.tensor_descriptor,
    members: gl.tensor,
    counts: gl.tensor,
    slot_count: gl.tensor,
    expert_count: gl.tensor,
    out: gl.tensor,
    width: gl.tensor,
    SLOTS_PER_INPUT: gl.constexpr,
    EXPERTS: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    tokens = gl.allocate_shared_memory(
        gl.bfloat16, [FORM.stages, FORM.tokens, FORM.depth], gl.NVMMASharedLayout(128, 16)
    )
    filled = barriers(FORM.stages, 1 + 32 * _GATHERING_WARPS)
    rings = tokens, buffers(weight, FORM.stages), filled, barriers(FORM.stages, 1)
    hopper.fence_async_shared()
    follow_previous()
    experts = _experts(EXPERTS)
    heights = gl.cdiv(gl.load(counts + experts, experts < expert_count, 0), FORM.tokens)
    tiles = gl.sum(heights, 0) * gl.cdiv(width, FORM.outputs)
    work = (members, counts, slot_count, expert_count), tiles, width, weight.shape[2] // FORM.depth
    gl.warp_specialize(
        [
            (_multiply, (rings, work, out, EXPERTS, FORM)),
            (_gather, (x, weight, rings, work, SLOTS_PER_INPUT, EXPERTS, FORM)),
        ],
        [_GATHERING_WARPS],
        [_GATHERING_REGISTERS],
    )


def stream_experts(
    x: Tensor, weight: Matrix, tile: Tile, gated: bool, groups: ExpertGroups, out: Tensor
) -> None:
    """The contiguous `x` has a row for each token or for each slot, of a multiple of the tile's depth."""
    slot_count, width = groups.ids.numel(), out.shape[-1]
    form, weights, _ = prepare(weight, tile, gated, groups.experts, gathered=False)
    launch(
        _streamed_experts,
        (min(groups.most_tiles(tile.tokens) * ceil_div(width, form.outputs), hardware().processors),),
        *(x, weights[0], groups.members, groups.counts, slot_count, groups.experts, out, width),
        *(slot_count // len(x), max(power_of_two(groups.experts), 32), Constants(form)),
        num_warps=tile.warps,
        maxnreg=_REGISTERS_AT_LAUNCH,
    )
