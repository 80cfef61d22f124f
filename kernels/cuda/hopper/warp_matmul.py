"""Products of a few tokens, in which some warps do nothing but multiply.

No sum may be split, so a narrow matrix takes at least as long as one chain of tensor-core instructions over
its depth. To come near that, two other warps fetch, and four more widen FP8 into shared memory.
"""

from dataclasses import replace

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from samebits.kernels.cuda.hopper.chains import Guards, sum_by_warps, sum_in_group
from samebits.kernels.cuda.hopper.epilogue import as_outputs, finish_dense, store_tile
from samebits.kernels.cuda.hopper.pipeline import (
    Shared,
    announce,
    await_room,
    await_turn,
    barriers,
    buffers,
    column_numbers,
    describe,
    load_async,
    load_box,
    reinterpret,
    retire,
    row_numbers,
    slot,
)
from samebits.kernels.cuda.hopper.streaming import (
    FETCHER_REGISTERS,
    Operand,
    ask,
    describe_input,
    input_buffers,
    pause_for,
    prefetch_scales,
    prepare,
    start_early,
    step_count,
    thread_numbers,
    widen,
)
from samebits.kernels.cuda.launch import Constants, admit_next, ceil_div, launch, wait_for_previous
from samebits.kernels.cuda.tiles import Tile
from samebits.kernels.cuda.weights import FP8_BLOCK, weight_rows
from samebits.kernels.interface import Matrix

_WIDENING_WARPS = 4  # a program starts with these, also where it has nothing to widen
_WIDENING_REGISTERS = 72
_MULTIPLYING_REGISTERS = {8: 88, 16: 104, 32: 168}  # by the tile's tokens
_GROUP_REGISTERS = 128
_SCALE_STAGES = gl.constexpr(4)  # a step is over sooner than the L2 cache answers
_SWIZZLED = 64  # a buffer holds so many columns of all its rows, and then the next


@gluon.jit
def _fetch_input(inputs: Operand, ready: Guards, steps: gl.tensor, FOLDED: gl.constexpr) -> None:
    """FOLDED, the source is [blocks of columns, tokens, columns], so that one request fills a buffer."""
    source, ring, _, first_token = inputs
    wait_for_previous()
    for step in range(steps):
        await_room(ready[1], step)
        if FOLDED:
            arrival = slot(ready[0], step)
            mbarrier.expect(arrival, source.block_type.nbytes)
            buffer = reinterpret(slot(ring, step), source.dtype, source.block_shape, source.layout)
            load_box(source, [step * source.block_shape[0], first_token, 0], arrival, buffer)
        else:
            ask(inputs, ready[0], step, step)


@gluon.jit
def _fetch_weights(weights: Operand, stored: Guards) -> None:
    """The first have been asked for."""
    for step in range(stored[0].shape[0], step_count(weights)):
        await_room(stored[1], step)
        ask(weights, stored[0], step, step)
    admit_next()


@gluon.jit
def _ask_scales(
    starts: gl.tensor,
    columns: gl.tensor,
    blocks: gl.tensor,
    ring: Shared,
    step: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    load_async(slot(ring, step), starts + gl.minimum((step * FORM.depth + columns) // FP8_BLOCK, blocks - 1))
    async_copy.commit_group()


@gluon.jit
def _widen(
    weights: Operand, scales: gl.tensor, wide: Shared, ready: Guards, stored: Guards, FORM: gl.constexpr
) -> None:
    """Each thread takes one run of a row, so it needs one scale."""
    RUN: gl.constexpr = FORM.rows * FORM.depth // (32 * gl.num_warps())
    RUNS: gl.constexpr = gl.BlockedLayout([1, 1, RUN], [FORM.rows, 32 // FORM.rows, 1], [1, 4, 1], [0, 1, 2])
    ROWS: gl.constexpr = gl.BlockedLayout([1, RUN], [FORM.rows, 32 // FORM.rows], [1, 4], [0, 1])
    SCALES: gl.constexpr = gl.BlockedLayout([1, 1], [FORM.rows, 32 // FORM.rows], [1, 4], [0, 1])
    source, raw, matrix, first_output = weights
    blocks, lanes = gl.cdiv(source.shape[2], FP8_BLOCK), row_numbers(FORM.rows, SCALES)
    scales += weight_rows(lanes, matrix, first_output, source.shape[1], FORM) * blocks
    columns = column_numbers(FORM.depth // RUN, SCALES) * RUN
    ring = gl.allocate_shared_memory(
        gl.float32,
        [_SCALE_STAGES, FORM.rows, FORM.depth // RUN],
        gl.SwizzledSharedLayout(1, 1, 1, [0, 1]),
    )
    for step in range(_SCALE_STAGES):
        _ask_scales(scales, columns, blocks, ring, step, FORM)
    for step in range(step_count(weights)):
        async_copy.wait_group(_SCALE_STAGES - 1)
        await_turn(stored[0], step)
        factors = slot(ring, step).load(gl.SliceLayout(2, RUNS))
        bits = slot(raw, step).reshape([FORM.rows, FORM.depth]).load(ROWS)
        runs = gl.convert_layout(bits.reshape([FORM.rows, FORM.depth // RUN, RUN]), RUNS, assert_trivial=True)
        await_room(ready[1], step)
        slot(wide, step).store(widen(runs, factors[:, :, None]).reshape([FORM.rows, FORM.depth]))
        if not FORM.swapped:
            hopper.fence_async_shared()
        announce(ready[0], step)
        mbarrier.arrive(slot(stored[1], step))
        _ask_scales(scales, columns, blocks, ring, step + _SCALE_STAGES, FORM)
    async_copy.wait_group(0)


@gluon.jit
def _multiply(
    inputs: Operand,
    weights: Operand,
    wide: Shared,
    ready: Guards,
    ends: gl.tuple,
    BY_SLOT: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    await_turn(ready[0], 0)
    if FORM.swapped:
        sums = sum_by_warps(inputs[1], wide, ready, step_count(weights), FORM)
    else:
        sums = sum_in_group(inputs[1], wide, ready, step_count(weights), FORM)
    result = as_outputs(sums, FORM)
    if BY_SLOT:
        out, width = ends[2:]
        store_tile(out + gl.program_id(0) * width + weights[3], 0, result, 1, width - weights[3], FORM)
    else:
        finish_dense(result, inputs, weights, ends, FORM)


@gluon.jit
def _chosen(expert: gl.tensor) -> gl.tensor:
    wait_for_previous()
    return gl.load(expert, volatile=True)


@gluon.jit
def _widen_and_check(
    weights: Operand, scales: gl.tensor, wide: Shared, guards: gl.tuple, expert: gl.tensor, FORM: gl.constexpr
) -> gl.tuple:
    """Returns the matrix that is wanted. A gated product's is no guess."""
    if scales is not None:
        _widen(weights, scales, wide, guards[0], guards[1], FORM)
    return (weights[2] if expert is None or FORM.parts == 2 else _chosen(expert),)


@gluon.jit
def _run(
    inputs: Operand,
    stack: gl.tuple,
    matrix: gl.tensor,
    expert: gl.tensor,
    starts: gl.tuple,
    ends: gl.tuple,
    STAGES: gl.constexpr,
    FOLDED: gl.constexpr,
    REGISTERS: gl.constexpr,
    START: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tensor:
    """The whole product with one `matrix`. Returns the one that is wanted, which `expert` may point to."""
    weight, values, scales = stack
    piece, pause, eager = starts
    weights = weight, buffers(weight, STAGES), matrix, gl.program_id(1) * FORM.outputs
    ready = barriers(FORM.stages, 2), barriers(FORM.stages, 1)
    if scales is None:
        wide, stored = weights[1], ready
    else:
        wide = gl.allocate_shared_memory(
            gl.bfloat16, [FORM.stages, FORM.rows, FORM.depth], gl.NVMMASharedLayout(128, 16)
        )
        stored = barriers(STAGES, 1), barriers(STAGES, 1)
    hopper.fence_async_shared()
    prefetch_scales(scales, weights, START)
    start_early(values, weights, stored[0], piece, pause, START)
    if (eager != 0) | (step_count(weights) <= STAGES):
        admit_next()
    wanted = gl.warp_specialize(
        [
            (_widen_and_check, (weights, scales, wide, (ready, stored), expert, FORM)),
            (_multiply, (inputs, weights, wide, ready, ends, expert is not None, FORM)),
            (_fetch_input, (inputs, ready, step_count(weights), FOLDED)),
            (_fetch_weights, (weights, stored)),
        ],
        [FORM.warps, 1, 1],
        [REGISTERS, FETCHER_REGISTERS, FETCHER_REGISTERS],
    )[0]
    if expert is not None and wanted != matrix:
        for ring in gl.static_range(2):
            retire(ready[ring])
            if scales is not None:
                retire(stored[ring])
    return wanted


@gluon.jit(do_not_specialize=["piece", "pause", "eager", "slots_per_input"])
def _by_warps(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    values: gl.tensor,
    scales: gl.tensor,
    piece: gl.tensor,
    pause: gl.tensor,
    eager: gl.tensor,
    ids: gl.tensor,
    slots_per_input: gl.tensor,
    bias: gl.tensor,
    scale: gl.tensor,
    out: gl.tensor,
    width: gl.tensor,
    STAGES: gl.constexpr,
    FOLDED: gl.constexpr,
    REGISTERS: gl.constexpr,
    START: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    """With `ids`, each slot has its own programs, and only the first of their tokens is the slot's.

    START is the form as the first warps see it. STAGES counts the buffers of the weights as they are stored.
    """
    place, head = gl.program_id(0), gl.program_id(2)
    first_token = place * FORM.tokens if ids is None else place // slots_per_input
    inputs = x, input_buffers(x, FORM), None if FORM.gathered else head, first_token
    stack, ends = (weight, values, scales), (bias, scale, out, width)
    starts = gl.where((place == 0) | (ids is not None), piece, 0), pause, eager
    if ids is None:
        _run(inputs, stack, head, None, starts, ends, STAGES, FOLDED, REGISTERS, START, FORM)
    else:
        # Right unless the router is still running, as it is before a gated product.
        if FORM.parts == 2:
            wait_for_previous()
        expert = gl.max(gl.load(ids + place + thread_numbers(START) * 0, volatile=True), 0)
        done = False
        while not done:
            if (expert >= 0) & (expert < weight.shape[0] // FORM.parts):
                chosen = _run(
                    inputs, stack, expert, ids + place, starts, ends, STAGES, FOLDED, REGISTERS, START, FORM
                )
            else:
                chosen = _chosen(ids + place)
            done, expert = chosen == expert, chosen


def multiply_by_warps(
    x: Tensor,
    weight: Matrix,
    tile: Tile,
    gated: bool,
    out: Tensor,
    *,
    scale: float | None = None,
    ids: Tensor | None = None,
) -> None:
    """With `ids`, `x` has a row for each token or for each slot."""
    by_head = ids is None and out.ndim == 3
    heads, width, gathered = out.shape[1] if by_head else 1, out.shape[-1], x.ndim == 3 and not by_head
    places, matrices = (ceil_div(len(x), tile.tokens), heads) if ids is None else (ids.numel(),) * 2
    start, weights, piece = prepare(weight, replace(tile, warps=_WIDENING_WARPS), gated, matrices, gathered)
    # Only the weights as they are stored must wait for memory, so the widened ones need few buffers.
    stages = tile.stages if weight.scales is None else min(tile.stages, 3 if tile.depth < 512 else 2)
    form = replace(start, warps=tile.warps, stages=stages)
    folded = x.ndim == 2 and x.shape[1] % _SWIZZLED == 0
    if folded:
        box = [tile.depth // _SWIZZLED, tile.tokens, _SWIZZLED]
        source = describe(x.view(len(x), -1, _SWIZZLED).transpose(0, 1), box)
    else:
        source = describe_input(x, form)
    registers = _MULTIPLYING_REGISTERS[tile.tokens] if tile.swapped else _GROUP_REGISTERS
    groups = [FETCHER_REGISTERS.value if weight.scales is None else _WIDENING_REGISTERS, registers]
    groups += [] if tile.swapped else [FETCHER_REGISTERS.value]  # or they share a group with the multipliers
    launch(
        _by_warps,
        (places, ceil_div(width, form.outputs), heads),
        *(source, *weights, piece, pause_for(tile, weight, matrices), int(tile.eager)),
        *(ids, 0 if ids is None else ids.numel() // len(x), weight.bias, scale, out, width),
        *(tile.stages, folded, registers, Constants(start), Constants(form)),
        num_warps=_WIDENING_WARPS,
        maxnreg=ceil_div(sum(groups), 8 * len(groups)) * 8,
    )
