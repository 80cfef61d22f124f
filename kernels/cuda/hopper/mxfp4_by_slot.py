"""The experts' products with MXFP4 weights, in a step of few slots. Each slot has its own tiles.

A processor then has only a few programs, so the time is that of one program's chain of instructions. To keep
it short, one warp only fetches, and the others multiply by `mma`, which interleaves with the widening.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from samebits.kernels.cuda.hopper.mxfp4_streaming import (
    Form,
    ask_strip,
    finish,
    load_bias,
    operands,
    read_strip,
    widen_strip,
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
    row_numbers,
    slot,
)
from samebits.kernels.cuda.hopper.streaming import FETCHER_REGISTERS, Operand, ask, step_count
from samebits.kernels.cuda.launch import Constants, admit_next, ceil_div, launch, wait_for_previous
from samebits.kernels.cuda.mxfp4 import STRIP
from samebits.kernels.interface import Activation, Matrix

# A tensor core takes at least 8 tokens, of which only the first is the slot's.
_TOKENS, _ROWS, _WARPS, _STAGES = 8, 64, 4, 4
# Four programs fit on a processor, and those that multiply gain what the fetcher gives up.
_REGISTERS_AT_LAUNCH = 64


@gluon.jit
def _fetch(inputs: Operand, weights: gl.tuple, filled: Shared, freed: Shared) -> None:
    for step in range(step_count(inputs)):
        await_room(freed, step)
        ask_strip(weights, filled, step)
        ask(inputs, filled, step, step)
    admit_next()


@gluon.jit
def _multiply(
    inputs: Operand,
    weights: gl.tuple,
    ring: gl.tuple,
    ends: gl.tuple,
    expert: gl.tensor,
    out: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [FORM.warps, 1], [16, 8])
    filled, freed = ring
    rings, first_output, steps = weights[1], weights[3], step_count(inputs)
    bias = load_bias(ends[0], expert, first_output, ends[2], SUMS, FORM)
    sums = gl.zeros((FORM.rows, FORM.tokens), gl.float32, SUMS)
    gl.assume(steps > 0)
    for step in range(steps):
        await_turn(filled, step)
        strip = read_strip(rings, step, SUMS, FORM)
        shared = slot(inputs[1], step).reshape([FORM.tokens, STRIP]).permute([1, 0])
        tokens = shared.load(gl.DotOperandLayout(1, SUMS, 2))
        sums = hopper.mma_v2(widen_strip(strip, SUMS), tokens, sums)
        announce(freed, step)
    result = finish(sums, bias, ends[1], FORM)
    layout: gl.constexpr = result.type.layout
    lanes, columns = row_numbers(FORM.tokens, layout), first_output + column_numbers(FORM.outputs, layout)
    gl.store(out + 0 * lanes + columns, result, (lanes == 0) & (columns < ends[2]))


@gluon.jit
def _mxfp4_by_slot(
    x: tma.tensor_descriptor,
    codes: tma.tensor_descriptor,
    powers: tma.tensor_descriptor,
    bias: gl.tensor,
    slope_and_limit: gl.tuple,
    ids: gl.tensor,
    out: gl.tensor,
    width: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    place, first_output = gl.program_id(1), gl.program_id(0) * FORM.outputs
    inputs = x, buffers(x, FORM.stages), gl.to_tensor(0), place // FORM.slots_per_input
    rings = buffers(codes, FORM.stages), buffers(powers, FORM.stages)
    filled, freed = barriers(FORM.stages, 2), barriers(FORM.stages, 1)
    hopper.fence_async_shared()
    wait_for_previous()
    expert = gl.load(ids + place)
    if expert >= 0:
        weights = (codes, powers), rings, expert * step_count(inputs), first_output
        gl.warp_specialize(
            [
                (
                    _multiply,
                    (
                        inputs,
                        weights,
                        (filled, freed),
                        (bias, slope_and_limit, width),
                        expert,
                        out + place * width,
                        FORM,
                    ),
                ),
                (_fetch, (inputs, weights, filled, freed)),
            ],
            [1],
            [FETCHER_REGISTERS],
        )


def stream_mxfp4_by_slot(
    x: Tensor, weight: Matrix, ids: Tensor, activation: Activation | None, out: Tensor
) -> None:
    """`x` has a row for each token or for each slot."""
    width = out.shape[-1]
    form = Form(_TOKENS, _ROWS, _WARPS, _STAGES, ids.numel() // len(x), activation.kind if activation else "")
    launch(
        _mxfp4_by_slot,
        (ceil_div(width, form.outputs), ids.numel()),
        describe(x[None], [1, _TOKENS, STRIP.value]),
        *(*operands(weight, form, activation), ids, out, width, Constants(form)),
        num_warps=_WARPS,
        maxnreg=_REGISTERS_AT_LAUNCH,
    )
