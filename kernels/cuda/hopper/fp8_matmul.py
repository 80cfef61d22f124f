"""Streamed products with FP8 weights. One warp fetches, and groups of warps each take some of the rows.

Widening keeps a warp busy, so it should not also have to fetch. And the groups do not wait for each other,
so one widens while another's product runs.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from samebits.kernels.cuda.hopper.pipeline import (
    Shared,
    announce,
    await_room,
    await_turn,
    barriers,
    buffers,
    describe,
    sums_layout,
)
from samebits.kernels.cuda.hopper.streaming import (
    Operand,
    as_outputs,
    ask,
    fill,
    finish_dense,
    load_scales,
    prefetch_scales,
    prefetch_weights,
    prepare,
    step_count,
    step_in_warps,
    step_operands,
    widen,
)
from samebits.kernels.cuda.launch import Constants, admit_next, ceil_div, launch, wait_for_previous
from samebits.kernels.cuda.tiles import Tile
from samebits.kernels.cuda.weights import FP8_BLOCK
from samebits.kernels.interface import Matrix

_FETCHER_REGISTERS = gl.constexpr(24)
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
def _multiply(
    inputs: Operand, weights: Operand, scales: gl.tensor, ring: gl.tuple, ends: gl.tuple, FORM: gl.constexpr
) -> None:
    filled, freed = ring
    sums = gl.zeros(FORM.shape, gl.float32, sums_layout(FORM.shape[0], FORM.shape[1], FORM.warps))
    factors, steps = load_scales(scales, weights, 0, sums, FORM), step_count(weights)
    gl.assume(steps > 0)
    for step in range(steps):
        next_factors = load_scales(scales, weights, step + 1, sums, FORM)
        await_turn(filled, step)
        operands = step_operands(inputs, weights, step, FORM)
        if FORM.shape[0] < 64:
            sums = step_in_warps(operands, factors, sums, FORM)
        else:
            gl.static_assert(FORM.swapped and FORM.depth <= FP8_BLOCK)
            rows = widen(operands[0].load(gl.DotOperandLayout(0, sums.type.layout, 2)), factors[0])
            sums = hopper.warpgroup_mma(rows, operands[1], sums)
        announce(freed, step)
        factors = next_factors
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
    inputs = x, buffers(x, FORM.stages), zero, first_token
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
    ring = filled, freed
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (_multiply, (inputs, weights[0], scales, ring, (bias, None, out, width), FORM)),
                (_fetch, (inputs, weights, filled, freed)),
            ],
            [1],
            [_FETCHER_REGISTERS],
        )
    elif GROUPS == 2:
        gl.warp_specialize(
            [
                (_multiply, (inputs, weights[0], scales, ring, (bias, None, out, width), FORM)),
                (_multiply, (inputs, weights[1], scales, ring, (bias, None, out, width), FORM)),
                (_fetch, (inputs, weights, filled, freed)),
            ],
            [FORM.warps, 1],
            [REGISTERS, _FETCHER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (inputs, weights[0], scales, ring, (bias, None, out, width), FORM)),
                (_multiply, (inputs, weights[1], scales, ring, (bias, None, out, width), FORM)),
                (_multiply, (inputs, weights[2], scales, ring, (bias, None, out, width), FORM)),
                (_fetch, (inputs, weights, filled, freed)),
            ],
            [FORM.warps, FORM.warps, 1],
            [REGISTERS, REGISTERS, _FETCHER_REGISTERS],
        )


def stream_fp8(x: Tensor, weight: Matrix, tile: Tile, gated: bool, out: Tensor) -> None:
    form, weights, piece = prepare(weight, tile, gated, 1)
    width, warp_groups = out.shape[-1], tile.warps // 4
    wanted = tile.tokens * tile.rows // (32 * tile.warps) + 72  # the sums, and room to widen
    at_launch = min(wanted, _REGISTERS // (warp_groups + 1)) // 8 * 8
    registers = at_launch + (at_launch - _FETCHER_REGISTERS.value) // warp_groups // 8 * 8
    launch(
        _streamed_fp8,
        (ceil_div(len(x), form.tokens), ceil_div(width, form.outputs * tile.groups)),
        *(describe(x[None], [1, form.tokens, form.depth]), *weights, piece),
        *(weight.bias, out, width, tile.groups, registers, Constants(form)),
        num_warps=form.warps,
        maxnreg=at_launch,
    )
