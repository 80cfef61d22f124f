"""Streamed products with FP8 weights. One warp fetches, and groups of warps each take some of the rows.

Widening keeps a warp busy, so it should not also have to fetch. And the groups do not wait for each other,
so one widens while another's product runs.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from samebits.kernels.cuda.hopper.epilogue import as_outputs, finish_dense
from samebits.kernels.cuda.hopper.pipeline import (
    Shared,
    announce,
    await_room,
    await_turn,
    barriers,
    buffers,
    slot,
    sums_layout,
)
from samebits.kernels.cuda.hopper.streaming import (
    FETCHER_REGISTERS,
    Operand,
    ask,
    computed_now,
    describe_input,
    fill,
    input_buffers,
    load_scales,
    prefetch_scales,
    prefetch_weights,
    prepare,
    step_count,
    step_operands,
    widen,
)
from samebits.kernels.cuda.launch import Constants, admit_next, ceil_div, launch, wait_for_previous
from samebits.kernels.cuda.tiles import Tile
from samebits.kernels.cuda.weights import FP8_BLOCK
from samebits.kernels.interface import Matrix

_REGISTERS = 512  # that one thread of each warp group have between them


@gluon.jit
def _fetch(inputs: Operand, weights: gl.tuple, filled: Shared, freed: Shared) -> None:
    fill(inputs, filled, 0)
    for step in range(filled.shape[0], step_count(inputs)):
        await_room(freed, step)
        for group in gl.static_range(len(weights)):
            ask(weights[group], filled, step, step)
        ask(inputs, filled, step, step)
    admit_next()


@gluon.jit
def _widened(weights: Operand, step: gl.tensor, factors: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    gl.static_assert(FORM.swapped and FORM.depth <= FP8_BLOCK)
    bits = slot(weights[1], step).reshape([FORM.rows, FORM.depth]).load(gl.constexpr(factors.type.layout))
    return computed_now(widen(bits, factors))


@gluon.jit
def _multiply(
    operands: gl.tuple,
    scales: gl.tensor,
    ring: gl.tuple,
    ends: gl.tuple,
    GROUPS: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    """A group that is alone widens the next step while its own product runs."""
    inputs, weights = operands
    filled, freed = ring
    # Three groups' sums of 256 tokens leave registers for one narrow instruction's operand, and little else.
    CROWDED: gl.constexpr = GROUPS * FORM.tokens > 512
    # Scales are loaded for so many steps at once, since one step is over before the L2 cache answers.
    STEPS: gl.constexpr = (FP8_BLOCK if CROWDED else 512) // FORM.depth
    SUMS: gl.constexpr = sums_layout(FORM.rows, 128 if CROWDED else FORM.tokens, FORM.warps)
    sums = gl.zeros(FORM.shape, gl.float32, SUMS)
    factors, steps = load_scales(scales, weights, 0, sums, STEPS, FORM), step_count(weights)
    if GROUPS == 1:
        await_turn(filled, 0)
        rows = _widened(weights, 0, factors[0], FORM)
    for first in range(0, steps, STEPS):
        known = factors + load_scales(scales, weights, first + STEPS, sums, STEPS, FORM)
        for i in gl.static_range(STEPS):
            if first + i < steps:
                step = first + i
                both = step_operands(inputs, weights, step, FORM)
                if GROUPS == 1:
                    # ptxas guards a product's registers only if no loop goes round before its wait.
                    coming = hopper.warpgroup_mma(rows, both[1], sums, is_async=True)
                    await_turn(filled, step + 1, step + 1 < steps)
                    rows = _widened(weights, step + 1, known[(i + 1) * FORM.depth // FP8_BLOCK], FORM)
                    # This returns at once, and keeps ptxas from moving the next wait up.
                    await_turn(filled, step)
                    sums = hopper.warpgroup_mma_wait(0, [coming])
                elif CROWDED:
                    await_turn(filled, step)
                    factor = known[i * FORM.depth // FP8_BLOCK]
                    for at in gl.static_range(0, FORM.depth, 16):
                        bits = both[0].slice(at, 16, 1).load(gl.constexpr(factor.type.layout))
                        sums = hopper.warpgroup_mma(widen(bits, factor), both[1].slice(at, 16, 0), sums)
                else:
                    await_turn(filled, step)
                    own = _widened(weights, step, known[i * FORM.depth // FP8_BLOCK], FORM)
                    sums = hopper.warpgroup_mma(own, both[1], sums)
                announce(freed, step)
        factors = known[len(factors) :]
    finish_dense(as_outputs(sums, FORM), inputs, weights, ends, FORM)


@gluon.jit(do_not_specialize=["piece"])
def _streamed_fp8(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    values: gl.tensor,
    scales: gl.tensor,
    piece: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    width: gl.tensor,
    GROUPS: gl.constexpr,
    REGISTERS: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    first_token, zero = gl.program_id(0) * FORM.tokens, gl.program_id(2)
    inputs = x, input_buffers(x, FORM), None if FORM.gathered else zero, first_token
    filled, freed = barriers(FORM.stages, 1 + GROUPS), barriers(FORM.stages, GROUPS)
    hopper.fence_async_shared()
    weights: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        first_output = (gl.program_id(1) * GROUPS + group) * FORM.outputs
        weights += ((weight, buffers(weight, FORM.stages), zero, first_output),)
        fill(weights[group], filled, 0)
        prefetch_scales(scales, weights[group], FORM)
        prefetch_weights(values, weights[group], gl.where(first_token == 0, piece, 0), FORM)
    if step_count(inputs) <= FORM.stages:
        admit_next()
    wait_for_previous()
    ring, ends = (filled, freed), (bias, None, out, width)
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (_multiply, ((inputs, weights[0]), scales, ring, ends, GROUPS, FORM)),
                (_fetch, (inputs, weights, filled, freed)),
            ],
            [1],
            [FETCHER_REGISTERS],
        )
    elif GROUPS == 2:
        gl.warp_specialize(
            [
                (_multiply, ((inputs, weights[0]), scales, ring, ends, GROUPS, FORM)),
                (_multiply, ((inputs, weights[1]), scales, ring, ends, GROUPS, FORM)),
                (_fetch, (inputs, weights, filled, freed)),
            ],
            [FORM.warps, 1],
            [REGISTERS, FETCHER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, ((inputs, weights[0]), scales, ring, ends, GROUPS, FORM)),
                (_multiply, ((inputs, weights[1]), scales, ring, ends, GROUPS, FORM)),
                (_multiply, ((inputs, weights[2]), scales, ring, ends, GROUPS, FORM)),
                (_fetch, (inputs, weights, filled, freed)),
            ],
            [FORM.warps, FORM.warps, 1],
            [REGISTERS, REGISTERS, FETCHER_REGISTERS],
        )


def stream_fp8(x: Tensor, weight: Matrix, tile: Tile, gated: bool, out: Tensor) -> None:
    form, weights, piece = prepare(weight, tile, gated, 1, gathered=x.ndim == 3)
    width = out.shape[-1]
    sums = tile.tokens * tile.rows // (32 * tile.warps)
    wanted = sums + (104 if tile.tokens > 32 else 80)
    at_launch = min(wanted, _REGISTERS // (tile.groups + 1)) // 8 * 8
    registers = at_launch + (at_launch - FETCHER_REGISTERS.value) // tile.groups // 8 * 8
    launch(
        _streamed_fp8,
        (ceil_div(len(x), form.tokens), ceil_div(width, form.outputs * tile.groups)),
        *(describe_input(x, form), *weights, piece),
        *(weight.bias, out, width, tile.groups, registers, Constants(form)),
        num_warps=form.warps,
        maxnreg=at_launch,
    )
