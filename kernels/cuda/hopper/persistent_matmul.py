"""The products of a large step. Each processor has one program, which takes tile after tile.

One warp group fetches, and two multiply. Those round a tile's sums, keep them in registers, and store them
in strips during the next tile's first steps, so that the tensor core need not wait.
"""

from typing import TypeAlias

from torch import Tensor, int32
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

from samebits.kernels.cuda.bands import locate_tile
from samebits.kernels.cuda.elementary import silu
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
from samebits.kernels.cuda.hopper.streaming import ask, describe_input, prepare, step_operands
from samebits.kernels.cuda.launch import Constants, ceil_div, follow_previous, hardware, launch, power_of_two
from samebits.kernels.cuda.routing import ExpertGroups, sorted_tile
from samebits.kernels.cuda.tiles import PERSISTENT_STRIPS, Tile
from samebits.kernels.interface import Matrix

_STRIPS = gl.constexpr(PERSISTENT_STRIPS)
_FETCHING_WARPS, _FETCHING_REGISTERS = gl.constexpr(4), gl.constexpr(40)
_REGISTERS_AT_LAUNCH = 168
# The tiles that run at once then cover a square, which needs the fewest bytes from memory.
_BAND = gl.constexpr(16)

# The rows as routing.py's `sorted_tile` takes them, the number of tiles, their width, and each one's steps.
Work: TypeAlias = gl.tuple


@gluon.jit
def _experts(COUNT: gl.constexpr) -> gl.tensor:
    """Every warp has all the numbers, so that it needs no other to find a tile."""
    return gl.arange(0, COUNT, gl.BlockedLayout([COUNT // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def _find(
    number: gl.tensor, work: Work, EXPERTS: gl.constexpr, LAYOUT: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    """A tile's expert or else its first token, its first output, and a column of its rows or of -1."""
    groups, _, width, _ = work
    across, lanes = gl.cdiv(width, FORM.outputs), gl.arange(0, FORM.tokens, gl.SliceLayout(1, LAYOUT))
    if EXPERTS:
        place, rows, taken = sorted_tile(number // across, groups, _experts(EXPERTS), lanes)
        first_output = number % across * FORM.outputs
    else:
        place, first_output = locate_tile(number, groups[2], width, _BAND, FORM)
        rows = place + lanes
        taken = rows < groups[2]
    return place, first_output, gl.where(taken, rows, -1)[:, None]


@gluon.jit
def _fetch(
    x: gl.tensor,
    weight: tma.tensor_descriptor,
    rings: gl.tuple,
    work: Work,
    SLOTS_PER_INPUT: gl.constexpr,
    EXPERTS: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = rows_layout(FORM.tokens, FORM.depth, _FETCHING_WARPS)
    tokens, rows, filled, freed = rings
    turn, steps = 0, work[3]
    for number in range(gl.program_id(0), work[1], gl.num_programs(0)):
        place, first_output, slots = _find(number, work, EXPERTS, ROWS, FORM)
        starts = (slots // SLOTS_PER_INPUT).to(gl.int64) * (steps * FORM.depth)
        for step in range(steps):
            await_room(freed, turn)
            ask((weight, rows, place if EXPERTS else 0, first_output), filled, step, turn)
            if EXPERTS:  # TMA cannot gather rows
                sources = x + starts + column_numbers(FORM.depth, ROWS) + step * FORM.depth
                load_async(slot(tokens, turn).reshape([FORM.tokens, FORM.depth]), sources, slots >= 0)
                async_copy.mbarrier_arrive(slot(filled, turn), increment_count=False)
            else:
                ask((x, tokens, None if FORM.gathered else 0, place), filled, step, turn)
            turn += 1


@gluon.jit
def _step(
    rings: gl.tuple,
    turn: gl.tensor,
    sums: gl.tensor,
    FIRST: gl.constexpr,
    EXPERTS: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tensor:
    """Starts a turn's product. Unless it is a tile's first, it then frees the buffers of the turn before."""
    tokens, rows, filled, freed = rings
    await_turn(filled, turn)
    if EXPERTS:
        hopper.fence_async_shared()
    left, right = step_operands((None, tokens), (None, rows), turn, FORM)
    sums = hopper.warpgroup_mma(left, right, sums, is_async=True)
    if not FIRST:
        sums = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [sums]))
        announce(freed, turn - 1)
    return sums


@gluon.jit
def _halves(x: gl.tensor) -> gl.tuple:
    return gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute([0, 2, 1]))


@gluon.jit
def _pack(sums: gl.tensor, FORM: gl.constexpr) -> gl.tuple:
    """Four strips of int32, which each hold two bf16: neighbours, or a gate and what it multiplies.

    Carried round a loop as bf16, each would take a whole register.
    """
    pair = _halves(sums) if FORM.parts == 2 else gl.split(sums.reshape([FORM.tokens, FORM.rows // 2, 2]))
    both = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", pair, gl.int32, False, 1)
    left, right = _halves(both)
    return _halves(left) + _halves(right)


@gluon.constexpr_function
def _strip_layout(form: Constants) -> gl.BlockedLayout:
    """Each thread stores 16 bytes of a row, and each warp the 16 rows that the tensor core gave it."""
    run = 4 * form.parts.value
    across = form.rows.value // (2 * PERSISTENT_STRIPS * run)
    return gl.BlockedLayout([across // 2, run], [32 // across, across], [form.warps.value, 1], [1, 0])


@gluon.jit
def _store(
    target: gl.tuple,
    rows: gl.tensor,
    first_output: gl.tensor,
    strips: gl.tuple,
    NUMBER: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    out, width = target
    strip = strips[NUMBER]
    if FORM.parts == 2:
        gate, up = (strip << 16).to(gl.float32, bitcast=True), (strip & -65536).to(gl.float32, bitcast=True)
        strip = (silu(gate) * up).to(gl.bfloat16)
    else:
        first_output //= 2
    WIDTH: gl.constexpr = strip.shape[1]
    LAYOUT: gl.constexpr = _strip_layout(FORM)
    columns = gl.multiple_of(first_output, WIDTH) + NUMBER * WIDTH + column_numbers(WIDTH, LAYOUT)
    places = out + rows.to(gl.int64) * width + columns
    gl.store(places, gl.convert_layout(strip, LAYOUT), (rows >= 0) & (columns < width))


@gluon.jit
def _multiply(
    rings: gl.tuple, work: Work, target: gl.tuple, EXPERTS: gl.constexpr, FORM: gl.constexpr
) -> None:
    tiles, steps = work[1], work[3]
    zeros = gl.zeros(FORM.shape, gl.float32, sums_layout(FORM.tokens, FORM.rows, FORM.warps))
    turn, first_output, rows = 0, 0, gl.full([FORM.tokens, 1], -1, gl.int32, _strip_layout(FORM))
    strips = _pack(zeros, FORM)
    gl.assume(steps > _STRIPS)
    for number in range(gl.program_id(0), tiles, gl.num_programs(0)):
        sums = hopper.warpgroup_mma_init(zeros)
        for strip in gl.static_range(_STRIPS):
            sums = _step(rings, turn + strip, sums, strip == 0, EXPERTS, FORM)
            _store(target, rows, first_output, strips, strip, FORM)
        _, first_output, rows = _find(number, work, EXPERTS, _strip_layout(FORM), FORM)
        for step in range(_STRIPS, steps):
            sums = _step(rings, turn + step, sums, False, EXPERTS, FORM)
        done = hopper.warpgroup_mma_wait(0, [sums])
        turn += steps
        announce(rings[3], turn - 1)
        strips = _pack(done, FORM)
    for strip in gl.static_range(_STRIPS):
        _store(target, rows, first_output, strips, strip, FORM)


@gluon.jit(do_not_specialize=["row_count"])
def _persistent(
    x: gl.tensor,
    weight: tma.tensor_descriptor,
    members: gl.tensor,
    counts: gl.tensor,
    expert_count: gl.tensor,
    row_count: gl.tensor,
    width: gl.tensor,
    out: gl.tensor,
    out_width: gl.tensor,
    SLOTS_PER_INPUT: gl.constexpr,
    EXPERTS: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    """A dense product has 0 EXPERTS, and its `x` comes by TMA. Without a gate, `out` is seen as int32."""
    SHAPE: gl.constexpr = FORM.stages, 1, FORM.tokens, FORM.depth
    tokens = gl.allocate_shared_memory(gl.bfloat16, SHAPE, gl.NVMMASharedLayout(128, 16, 3))
    filled = barriers(FORM.stages, 1 + 32 * _FETCHING_WARPS if EXPERTS else 2)
    rings = tokens, buffers(weight, FORM.stages), filled, barriers(FORM.stages, 1)
    hopper.fence_async_shared()
    follow_previous()
    if EXPERTS:
        experts = _experts(EXPERTS)
        height = gl.sum(gl.cdiv(gl.load(counts + experts, experts < expert_count, 0), FORM.tokens), 0)
    else:
        height = gl.cdiv(row_count, FORM.tokens)
    groups = members, counts, row_count, expert_count
    work = groups, height * gl.cdiv(width, FORM.outputs), width, weight.shape[2] // FORM.depth
    gl.warp_specialize(
        [
            (_multiply, (rings, work, (out, out_width), EXPERTS, FORM)),
            (_fetch, (x, weight, rings, work, SLOTS_PER_INPUT, EXPERTS, FORM)),
        ],
        [_FETCHING_WARPS],
        [_FETCHING_REGISTERS],
    )


def multiply_persistently(
    x: Tensor, weight: Matrix, tile: Tile, gated: bool, out: Tensor, groups: ExpertGroups | None = None
) -> None:
    """With `groups`, the contiguous `x` has a row for each token or for each slot."""
    rows, width = out.shape[:-1].numel(), out.shape[-1]
    form, weights, _ = prepare(weight, tile, gated, 1, gathered=x.ndim == 3)
    height = groups.most_tiles(tile.tokens) if groups else ceil_div(rows, tile.tokens)
    target = out if gated else out.view(int32)
    launch(
        _persistent,
        (min(height * ceil_div(width, form.outputs), hardware().processors),),
        *(x if groups else describe_input(x, form), weights[0]),
        *((groups.members, groups.counts, groups.experts) if groups else (0, 0, 0)),
        *(rows, width, target, target.shape[-1], rows // len(x)),
        *(max(power_of_two(groups.experts), 32) if groups else 0, Constants(form)),
        num_warps=tile.warps,
        maxnreg=_REGISTERS_AT_LAUNCH,
    )
