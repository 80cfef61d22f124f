"""Matrix products of a small step, which keep the memory busy between kernels.

A program fills its buffers with weights while the kernels before it still run. Once it has asked for its
last weights, it admits the next kernel, whose requests queue up behind its own.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from samebits.kernels.cuda.hopper.epilogue import as_outputs, finish_dense, store_tile
from samebits.kernels.cuda.hopper.pipeline import (
    Shared,
    await_turn,
    barriers,
    buffers,
    slot,
    sums_layout,
)
from samebits.kernels.cuda.hopper.streaming import (
    Operand,
    ask,
    describe_input,
    fill,
    input_buffers,
    load_scales,
    pause_for,
    prefetch_scales,
    prefetch_weights,
    prepare,
    start_early,
    step_count,
    step_operands,
    thread_numbers,
    widen,
)
from samebits.kernels.cuda.launch import Constants, admit_next, ceil_div, launch, wait_for_previous
from samebits.kernels.cuda.tiles import Tile
from samebits.kernels.cuda.weights import FP8_BLOCK
from samebits.kernels.interface import Matrix


@gluon.jit
def _refill(
    inputs: Operand, weights: Operand, filled: Shared, step: gl.tensor, first_turn: gl.tensor
) -> None:
    if (step >= filled.shape[0]) & (step < step_count(weights)):
        tl.debug_barrier()  # every warp has read the buffers
        ask(weights, filled, step, first_turn + step)
        ask(inputs, filled, step, first_turn + step)
        if step == step_count(weights) - 1:
            admit_next()


@gluon.jit
def _multiply_in_groups(
    inputs: Operand,
    weights: Operand,
    filled: Shared,
    first_turn: gl.tensor,
    sums: gl.tensor,
    FORM: gl.constexpr,
) -> gl.tensor:
    """Warp groups multiply straight from shared memory, and one step is always in flight."""
    coming, steps = hopper.warpgroup_mma_init(sums), step_count(weights)
    # Without this, or the +0 below, ptxas waits for each tensor-core instruction in turn. No sum is -0.
    gl.assume(steps > 0)
    for step in range(steps):
        await_turn(filled, first_turn + step)
        left, right = step_operands(inputs, weights, first_turn + step, FORM)
        coming = hopper.warpgroup_mma(left, right, coming, is_async=True)
        coming = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [coming]))
        _refill(inputs, weights, filled, step + FORM.stages - 1, first_turn)
    return hopper.warpgroup_mma_wait(0, [coming]) + 0.0


@gluon.jit
def _step_in_warps(operands: gl.tuple, factors: gl.tuple, sums: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """Each warp takes 8 or 16 rows through its registers. That spreads a low matrix over more processors."""
    for at in gl.static_range(0, FORM.depth, FP8_BLOCK):
        left = operands[0].slice(at, FP8_BLOCK, 1).load(gl.DotOperandLayout(0, sums.type.layout, 2))
        right = operands[1].slice(at, FP8_BLOCK, 0).load(gl.DotOperandLayout(1, sums.type.layout, 2))
        if len(factors) == 0:
            sums = hopper.mma_v2(left, right, sums)
        elif FORM.swapped:
            sums = hopper.mma_v2(widen(left, factors[at // FP8_BLOCK]), right, sums)
        else:
            sums = hopper.mma_v2(left, widen(right, factors[at // FP8_BLOCK]), sums)
    return sums


@gluon.jit
def _multiply_in_warps(
    inputs: Operand,
    weights: Operand,
    scales: gl.tensor,
    filled: Shared,
    first_turn: gl.tensor,
    sums: gl.tensor,
    FORM: gl.constexpr,
) -> gl.tensor:
    factors = load_scales(scales, weights, 0, sums, 1, FORM)
    for step in range(step_count(weights)):
        next_factors = load_scales(scales, weights, step + 1, sums, 1, FORM)
        await_turn(filled, first_turn + step)
        sums = _step_in_warps(step_operands(inputs, weights, first_turn + step, FORM), factors, sums, FORM)
        _refill(inputs, weights, filled, step + FORM.stages, first_turn)
        factors = next_factors
    return sums


@gluon.jit
def _multiply(
    inputs: Operand,
    weights: Operand,
    scales: gl.tensor,
    filled: Shared,
    first_turn: gl.tensor,
    FORM: gl.constexpr,
) -> gl.tensor:
    """The fp32 [tokens, outputs]. The first weights have been asked for, and the kernel before has ended."""
    fill(inputs, filled, first_turn)
    sums = gl.zeros(FORM.shape, gl.float32, sums_layout(FORM.shape[0], FORM.shape[1], FORM.warps))
    if FORM.shape[0] < 64:
        sums = _multiply_in_warps(inputs, weights, scales, filled, first_turn, sums, FORM)
    else:
        gl.static_assert(scales is None)
        sums = _multiply_in_groups(inputs, weights, filled, first_turn, sums, FORM)
    return as_outputs(sums, FORM)


@gluon.jit(do_not_specialize=["piece", "pause", "eager"])
def _streamed(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    values: gl.tensor,
    scales: gl.tensor,
    piece: gl.tensor,
    pause: gl.tensor,
    eager: gl.tensor,
    bias: gl.tensor,
    scale: gl.tensor,
    out: gl.tensor,
    width: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    first_token, first_output = gl.program_id(0) * FORM.tokens, gl.program_id(1) * FORM.outputs
    head = gl.program_id(2)
    inputs = x, input_buffers(x, FORM), None if FORM.gathered else head, first_token
    weights = weight, buffers(weight, FORM.stages), head, first_output
    filled = barriers(FORM.stages, 2)
    hopper.fence_async_shared()
    prefetch_scales(scales, weights, FORM)
    start_early(values, weights, filled, gl.where(first_token == 0, piece, 0), pause, FORM)
    if (eager != 0) | (step_count(weights) <= FORM.stages):
        admit_next()
    wait_for_previous()
    finish_dense(
        _multiply(inputs, weights, scales, filled, 0, FORM), inputs, weights, (bias, scale, out, width), FORM
    )


@gluon.jit(do_not_specialize=["piece", "slots_per_input"])
def _streamed_by_slot(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    values: gl.tensor,
    scales: gl.tensor,
    piece: gl.tensor,
    ids: gl.tensor,
    slots_per_input: gl.tensor,
    out: gl.tensor,
    width: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    """Each slot has its own tiles. A `piece` below 0 means that its expert is not worth guessing."""
    place, first_output = gl.program_id(1), gl.program_id(0) * FORM.outputs
    if FORM.gathered:
        inputs = x, input_buffers(x, FORM), None, place
    else:
        inputs = x, input_buffers(x, FORM), place // slots_per_input, gl.to_tensor(0)
    ring, filled = buffers(weight, FORM.stages), barriers(FORM.stages, 2)
    hopper.fence_async_shared()
    # Right unless the router is still running. Then warps may read different values, and must agree on one.
    guess = gl.max(gl.load(ids + place + thread_numbers(FORM) * 0, piece >= 0, -1, volatile=True), 0)
    guessed = (guess >= 0) & (guess < weight.shape[0] // FORM.parts)
    if guessed:
        fill((weight, ring, guess, first_output), filled, 0)
        prefetch_weights(values, (weight, ring, guess, first_output), piece, FORM)
    wait_for_previous()
    expert, first_turn = gl.load(ids + place, volatile=True), 0
    if guessed & (guess != expert):
        # Let the wrong weights arrive, and take every barrier through one whole phase.
        for turn in range(FORM.stages):
            mbarrier.arrive(slot(filled, turn))
            mbarrier.arrive(slot(filled, turn), pred=turn >= step_count(inputs))
            await_turn(filled, turn)
        tl.debug_barrier()
        first_turn += FORM.stages
    if expert >= 0:
        weights = weight, ring, expert, first_output
        if ~guessed | (guess != expert):
            fill(weights, filled, first_turn)
        if step_count(weights) <= FORM.stages:
            admit_next()
        result = _multiply(inputs, weights, scales, filled, first_turn, FORM)
        store_tile(out + place * width + first_output, 0, result, 1, width - first_output, FORM)


def stream_dense(
    x: Tensor, weight: Matrix, tile: Tile, gated: bool, scale: float | None, out: Tensor
) -> None:
    heads, width = out.shape[1:-1].numel(), out.shape[-1]
    form, weights, piece = prepare(weight, tile, gated, heads, gathered=x.ndim > out.ndim)
    launch(
        _streamed,
        (ceil_div(len(x), form.tokens), ceil_div(width, form.outputs), heads),
        *(describe_input(x, form), *weights, piece, pause_for(tile, weight, heads), int(tile.eager)),
        *(weight.bias, scale, out, width, Constants(form)),
        num_warps=form.warps,
    )


def stream_by_slot(x: Tensor, weight: Matrix, tile: Tile, gated: bool, ids: Tensor, out: Tensor) -> None:
    """`x` has a row for each token or for each slot."""
    width = out.shape[-1]
    form, weights, piece = prepare(weight, tile, gated, ids.numel(), gathered=x.ndim == 3)
    launch(
        _streamed_by_slot,
        (ceil_div(width, form.outputs), ids.numel()),
        *(describe_input(x if form.gathered else x[None], form), *weights, piece if tile.prefetch else -1),
        *(ids, ids.numel() // len(x), out, width, Constants(form)),
        num_warps=form.warps,
    )
