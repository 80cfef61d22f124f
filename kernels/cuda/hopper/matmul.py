"""Matrix products of a small step, which keep the memory busy between kernels.

A program fills its buffers with weights while the kernels before it still run. Once it has asked for its
last weights, it admits the next kernel, whose requests queue up behind its own.
"""

from dataclasses import dataclass
from typing import TypeAlias

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from samebits.kernels.cuda.elementary import over_one_plus_exp
from samebits.kernels.cuda.hopper.pipeline import (
    Shared,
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
from samebits.kernels.cuda.launch import Constants, admit_next, ceil_div, launch, prefetch, wait_for_previous
from samebits.kernels.cuda.tiles import Tile
from samebits.kernels.cuda.weights import FP8_BLOCK, as_loaded, weight_rows, widen_fp8
from samebits.kernels.interface import Matrix

# A stack of matrices as TMA reads it, its ring of buffers, the matrix's number, and the tile's first row.
Operand: TypeAlias = gl.tuple


@dataclass(frozen=True)
class _Form:
    """What a product is compiled for."""

    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    swapped: bool
    parts: int  # 2 with a gate, else 1

    @property
    def outputs(self) -> int:
        return self.rows // self.parts

    @property
    def shape(self) -> tuple[int, int]:
        """Of the tensor core's result."""
        return (self.rows, self.tokens) if self.swapped else (self.tokens, self.rows)


@gluon.jit
def _ask(operand: Operand, filled: Shared, step: gl.tensor, turn: gl.tensor) -> None:
    source, ring, matrix, first_row = operand
    arrival = slot(filled, turn)
    mbarrier.expect(arrival, source.block_type.nbytes)
    corner = [matrix * source.block_shape[0], first_row, step * source.block_shape[2]]
    load_box(source, corner, arrival, slot(ring, turn))


@gluon.jit
def _steps(operand: Operand) -> gl.tensor:
    return gl.cdiv(operand[0].shape[2], operand[0].block_shape[2])


@gluon.jit
def _fill(operand: Operand, filled: Shared, first_turn: gl.tensor) -> None:
    for step in range(gl.minimum(_steps(operand), filled.shape[0])):
        _ask(operand, filled, step, first_turn + step)


@gluon.jit
def _weight_rows(weights: Operand, lanes: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    source, _, matrix, first_output = weights
    return weight_rows(lanes, matrix, first_output, source.shape[1], FORM)


@gluon.jit
def _threads(FORM: gl.constexpr) -> gl.tensor:
    return gl.arange(0, 32 * FORM.warps, gl.BlockedLayout([1], [32], [FORM.warps], [0]))


@gluon.jit
def _prefetch(values: gl.tensor, weights: Operand, piece: gl.tensor, FORM: gl.constexpr) -> None:
    """Have each thread ask the L2 cache for `piece` elements of what follows the buffers' first fill."""
    if piece > 0:
        threads = _threads(FORM)
        starts = values + _weight_rows(weights, threads % FORM.rows, FORM) * weights[0].shape[2]
        prefetch(starts + FORM.stages * FORM.depth + threads // FORM.rows * piece, piece)


@gluon.jit
def _refill(
    inputs: Operand, weights: Operand, filled: Shared, step: gl.tensor, first_turn: gl.tensor
) -> None:
    if (step >= filled.shape[0]) & (step < _steps(weights)):
        tl.debug_barrier()  # every warp has read the buffers
        _ask(weights, filled, step, first_turn + step)
        _ask(inputs, filled, step, first_turn + step)
        if step == _steps(weights) - 1:
            admit_next()


@gluon.jit
def _operands(inputs: Operand, weights: Operand, turn: gl.tensor, FORM: gl.constexpr) -> gl.tuple:
    """A turn's left operand, and its right one."""
    tokens = slot(inputs[1], turn).reshape([FORM.tokens, FORM.depth])
    rows = slot(weights[1], turn).reshape([FORM.rows, FORM.depth])
    return (rows, tokens.permute([1, 0])) if FORM.swapped else (tokens, rows.permute([1, 0]))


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
    coming, steps = hopper.warpgroup_mma_init(sums), _steps(weights)
    # Without this, or the +0 below, ptxas waits for each tensor-core instruction in turn. No sum is -0.
    gl.assume(steps > 0)
    for step in range(steps):
        await_turn(filled, first_turn + step)
        left, right = _operands(inputs, weights, first_turn + step, FORM)
        coming = hopper.warpgroup_mma(left, right, coming, is_async=True)
        coming = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [coming]))
        _refill(inputs, weights, filled, step + FORM.stages - 1, first_turn)
    return hopper.warpgroup_mma_wait(0, [coming]) + 0.0


@gluon.jit
def _prefetch_scales(scales: gl.tensor, weights: Operand, FORM: gl.constexpr) -> None:
    """A step is over sooner than memory could answer for the next one's."""
    if scales is not None:
        blocks = gl.cdiv(weights[0].shape[2], FP8_BLOCK)
        if blocks % 4 == 0:
            prefetch(scales + _weight_rows(weights, _threads(FORM) % FORM.rows, FORM) * blocks, blocks)


@gluon.jit
def _load_scales(
    scales: gl.tensor, weights: Operand, step: gl.tensor, lanes: gl.tensor, FORM: gl.constexpr
) -> gl.tuple:
    """For each FP8 block of a step, the scales of the rows `lanes`."""
    blocks = gl.cdiv(weights[0].shape[2], FP8_BLOCK)
    loaded: gl.tuple = ()
    if scales is not None:
        starts = scales + _weight_rows(weights, lanes, FORM) * blocks
        for at in gl.static_range(0, FORM.depth, FP8_BLOCK):
            loaded += (gl.load(starts + gl.minimum((step * FORM.depth + at) // FP8_BLOCK, blocks - 1)),)
    return loaded


@gluon.jit
def _widen(bits: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return (widen_fp8(bits) * factors).to(gl.bfloat16)


@gluon.jit
def _computed_here(x: gl.tensor) -> gl.tensor:
    """Keeps the compiler from putting the work off until `x` is used."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.bfloat16, is_pure=False, pack=2)


@gluon.jit
def _multiply_widening(
    inputs: Operand,
    weights: Operand,
    scales: gl.tensor,
    filled: Shared,
    first_turn: gl.tensor,
    sums: gl.tensor,
    FORM: gl.constexpr,
) -> gl.tensor:
    """Warp groups widen a step's FP8 weights in their registers while the step before is multiplied."""
    gl.static_assert(FORM.swapped and FORM.depth <= FP8_BLOCK)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 2)
    lanes, steps = row_numbers(FORM.rows, LEFT), _steps(weights)
    first_factors = _load_scales(scales, weights, 0, lanes, FORM)[0]
    factors = _load_scales(scales, weights, 1, lanes, FORM)[0]
    await_turn(filled, first_turn)
    rows = _computed_here(_widen(_operands(inputs, weights, first_turn, FORM)[0].load(LEFT), first_factors))
    gl.assume(steps > 0)
    for step in range(steps):
        turn = first_turn + step
        # ptxas guards a product's registers only if its wait is in the same pass of the loop.
        coming = hopper.warpgroup_mma(rows, _operands(inputs, weights, turn, FORM)[1], sums, is_async=True)
        next_factors = _load_scales(scales, weights, step + 2, lanes, FORM)[0]
        await_turn(filled, turn + 1, step + 1 < steps)
        rows = _computed_here(_widen(_operands(inputs, weights, turn + 1, FORM)[0].load(LEFT), factors))
        # This branch also keeps ptxas from moving the wait up, which would end the overlap.
        _refill(inputs, weights, filled, step + FORM.stages - 1, first_turn)
        sums, factors = hopper.warpgroup_mma_wait(0, [coming]), next_factors
    return sums + 0.0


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
    """Each warp takes 8 or 16 rows through its registers. That spreads a low matrix over more processors."""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, sums.type.layout, 2)
    if FORM.swapped:  # noqa: SIM108  # the two have different types
        lanes = row_numbers(FORM.rows, LEFT)
    else:
        lanes = column_numbers(FORM.rows, RIGHT)
    factors = _load_scales(scales, weights, 0, lanes, FORM)
    for step in range(_steps(weights)):
        next_factors = _load_scales(scales, weights, step + 1, lanes, FORM)
        await_turn(filled, first_turn + step)
        operands = _operands(inputs, weights, first_turn + step, FORM)
        for at in gl.static_range(0, FORM.depth, FP8_BLOCK):
            left = operands[0].slice(at, FP8_BLOCK, 1).load(LEFT)
            right = operands[1].slice(at, FP8_BLOCK, 0).load(RIGHT)
            if scales is None:
                sums = hopper.mma_v2(left, right, sums)
            elif FORM.swapped:
                sums = hopper.mma_v2(_widen(left, factors[at // FP8_BLOCK]), right, sums)
            else:
                sums = hopper.mma_v2(left, _widen(right, factors[at // FP8_BLOCK]), sums)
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
    _fill(inputs, filled, first_turn)
    sums = gl.zeros(FORM.shape, gl.float32, sums_layout(FORM.shape[0], FORM.shape[1], FORM.warps))
    if FORM.shape[0] < 64:
        sums = _multiply_in_warps(inputs, weights, scales, filled, first_turn, sums, FORM)
    elif scales is None:
        sums = _multiply_in_groups(inputs, weights, filled, first_turn, sums, FORM)
    else:
        sums = _multiply_widening(inputs, weights, scales, filled, first_turn, sums, FORM)
    if FORM.swapped:
        sums = sums.permute([1, 0])
    if FORM.parts == 2:
        halves = sums.to(gl.bfloat16).reshape([FORM.tokens, 2, FORM.outputs]).permute([0, 2, 1])
        gate, up = gl.split(gl.convert_layout(halves, rows_layout(FORM.tokens, FORM.outputs, FORM.warps, 2)))
        gate = gate.to(gl.float32)
        sums = over_one_plus_exp(gate, gate, False) * up.to(gl.float32)
    return sums


@gluon.jit
def _store(
    out: gl.tensor,
    stride: gl.tensor,
    result: gl.tensor,
    tokens: gl.tensor,
    outputs: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    """The first `tokens` by `outputs` of the result."""
    result = result.to(out.dtype.element_ty)
    if FORM.parts == 1 and FORM.tokens > 16:
        result = gl.convert_layout(result, rows_layout(FORM.tokens, FORM.outputs, FORM.warps))
    layout: gl.constexpr = result.type.layout
    rows, columns = row_numbers(FORM.tokens, layout), column_numbers(FORM.outputs, layout)
    gl.store(out + rows * stride + columns, result, (rows < tokens) & (columns < outputs))


@gluon.jit(do_not_specialize=["piece"])
def _streamed(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    values: gl.tensor,
    scales: gl.tensor,
    piece: gl.tensor,
    bias: gl.tensor,
    scale: gl.tensor,
    out: gl.tensor,
    width: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    first_token, first_output = gl.program_id(0) * FORM.tokens, gl.program_id(1) * FORM.outputs
    head, heads = gl.program_id(2), gl.num_programs(2)
    inputs = x, buffers(x, FORM.stages), head, first_token
    weights = weight, buffers(weight, FORM.stages), head, first_output
    filled = barriers(FORM.stages, 2)
    hopper.fence_async_shared()
    _fill(weights, filled, 0)
    _prefetch_scales(scales, weights, FORM)
    _prefetch(values, weights, gl.where(first_token == 0, piece, 0), FORM)
    if _steps(weights) <= FORM.stages:
        admit_next()
    wait_for_previous()
    result = _multiply(inputs, weights, scales, filled, 0, FORM)
    if bias is not None:
        outputs = first_output + column_numbers(FORM.outputs, gl.constexpr(result.type.layout))
        result += gl.load(bias + outputs, outputs < width).to(gl.float32)
    if scale is not None:
        result *= scale
    out += (first_token.to(gl.int64) * heads + head) * width + first_output
    _store(out, heads * width, result, x.shape[1] - first_token, width - first_output, FORM)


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
    inputs = x, buffers(x, FORM.stages), place // slots_per_input, gl.to_tensor(0)
    ring, filled = buffers(weight, FORM.stages), barriers(FORM.stages, 2)
    hopper.fence_async_shared()
    # Right unless the router is still running. Then warps may read different values, and must agree on one.
    guess = gl.max(gl.load(ids + place + _threads(FORM) * 0, piece >= 0, -1, volatile=True), 0)
    guessed = (guess >= 0) & (guess < weight.shape[0] // FORM.parts)
    if guessed:
        _fill((weight, ring, guess, first_output), filled, 0)
        _prefetch(values, (weight, ring, guess, first_output), piece, FORM)
    wait_for_previous()
    expert, first_turn = gl.load(ids + place, volatile=True), 0
    if guessed & (guess != expert):
        # Let the wrong weights arrive, and take every barrier through one whole phase.
        for turn in range(FORM.stages):
            mbarrier.arrive(slot(filled, turn))
            mbarrier.arrive(slot(filled, turn), pred=turn >= _steps(inputs))
            await_turn(filled, turn)
        tl.debug_barrier()
        first_turn += FORM.stages
    if expert >= 0:
        weights = weight, ring, expert, first_output
        if ~guessed | (guess != expert):
            _fill(weights, filled, first_turn)
        if _steps(weights) <= FORM.stages:
            admit_next()
        result = _multiply(inputs, weights, scales, filled, first_turn, FORM)
        _store(out + place * width + first_output, 0, result, 1, width - first_output, FORM)


def _prepare(weight: Matrix, tile: Tile, gated: bool, matrices: int) -> tuple[_Form, tuple[object, ...], int]:
    """The form to compile, the weight as the kernels take it, and what each thread prefetches."""
    form = _Form(tile.tokens, tile.rows, tile.depth, tile.warps, tile.stages, tile.swapped, 2 if gated else 1)
    values = as_loaded(weight)
    stack = describe(
        values.view(-1, weight.rows // form.parts, weight.columns), [form.parts, form.outputs, form.depth]
    )
    share = (tile.prefetch << 20) // (matrices * weight.rows * values.itemsize)
    columns = max(min(share, weight.columns - form.stages * form.depth), 0)
    return form, (stack, values, weight.scales), columns // ceil_div(32 * form.warps, form.rows) // 16 * 16


def stream_dense(
    x: Tensor, weight: Matrix, tile: Tile, gated: bool, scale: float | None, out: Tensor
) -> None:
    by_head, width = x.transpose(0, 1) if x.ndim == 3 else x[None], out.shape[-1]
    form, weights, piece = _prepare(weight, tile, gated, len(by_head))
    launch(
        _streamed,
        (ceil_div(len(x), form.tokens), ceil_div(width, form.outputs), len(by_head)),
        *(describe(by_head, [1, form.tokens, form.depth]), *weights, piece),
        *(weight.bias, scale, out, width, Constants(form)),
        num_warps=form.warps,
    )


def stream_by_slot(x: Tensor, weight: Matrix, tile: Tile, gated: bool, ids: Tensor, out: Tensor) -> None:
    inputs, width = x.flatten(0, -2), out.shape[-1]
    form, weights, piece = _prepare(weight, tile, gated, ids.numel())
    launch(
        _streamed_by_slot,
        (ceil_div(width, form.outputs), ids.numel()),
        *(describe(inputs[:, None], [1, form.tokens, form.depth]), *weights, piece if tile.prefetch else -1),
        *(ids, ids.numel() // len(inputs), out, width, Constants(form)),
        num_warps=form.warps,
    )
