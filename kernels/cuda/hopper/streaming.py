"""What the streamed products share: asking for their operands, and widening FP8."""

from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import globaltimer

from samebits.kernels.cuda.hopper.pipeline import (
    Shared,
    column_numbers,
    describe,
    load_box,
    row_numbers,
    slot,
)
from samebits.kernels.cuda.launch import ceil_div, prefetch
from samebits.kernels.cuda.tiles import GATHERED_BOX, Tile
from samebits.kernels.cuda.weights import FP8_BLOCK, as_loaded, weight_rows, widen_fp8
from samebits.kernels.interface import Matrix

# A stack of matrices as TMA reads it, its ring of buffers, the matrix's number, and the tile's first row.
# With no number, the stack is a gathered input, whose matrices lie side by side.
Operand: TypeAlias = gl.tuple
FETCHER_REGISTERS = gl.constexpr(24)  # of a warp that only fetches


@dataclass(frozen=True)
class Form:
    """What a product is compiled for. Where a tile has several groups of warps, this is of each."""

    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    swapped: bool
    parts: int  # 2 with a gate, else 1
    gathered: bool  # the input is

    @property
    def outputs(self) -> int:
        return self.rows // self.parts

    @property
    def shape(self) -> tuple[int, int]:
        """Of the tensor core's result."""
        return (self.rows, self.tokens) if self.swapped else (self.tokens, self.rows)


@gluon.jit
def ask(operand: Operand, filled: Shared, step: gl.tensor, turn: gl.tensor) -> None:
    """A buffer of a gathered input may take several boxes, from more than one rank's part."""
    source, ring, matrix, first_row = operand
    DEPTH: gl.constexpr = ring.shape[3]
    WIDTH: gl.constexpr = source.block_shape[2]
    arrival = slot(filled, turn)
    mbarrier.expect(arrival, source.block_type.nbytes * (DEPTH // WIDTH))
    for start in gl.static_range(0, DEPTH, WIDTH):
        at = step * DEPTH + start
        if matrix is None:
            corner = [at // source.shape[2], first_row, at % source.shape[2]]
        else:
            corner = [matrix * source.block_shape[0], first_row, at]
        load_box(source, corner, arrival, slot(ring, turn).slice(start, WIDTH, 2))


@gluon.jit
def input_buffers(x: tma.tensor_descriptor, FORM: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(x.dtype, [FORM.stages, 1, FORM.tokens, FORM.depth], x.layout)


@gluon.jit
def step_count(operand: Operand) -> gl.tensor:
    source = operand[0]
    return gl.cdiv(source.shape[2] * (source.shape[0] if operand[2] is None else 1), operand[1].shape[3])


@gluon.jit
def fill(operand: Operand, filled: Shared, first_turn: gl.tensor) -> None:
    for step in range(gl.minimum(step_count(operand), filled.shape[0])):
        ask(operand, filled, step, first_turn + step)


@gluon.jit
def _weight_rows(weights: Operand, lanes: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    source, _, matrix, first_output = weights
    return weight_rows(lanes, matrix, first_output, source.shape[1], FORM)


@gluon.jit
def thread_numbers(FORM: gl.constexpr) -> gl.tensor:
    return gl.arange(0, 32 * FORM.warps, gl.BlockedLayout([1], [32], [FORM.warps], [0]))


@gluon.jit
def prefetch_weights(values: gl.tensor, weights: Operand, piece: gl.tensor, FORM: gl.constexpr) -> None:
    """Have each thread ask the L2 cache for `piece` elements of what follows the buffers' first fill."""
    if piece > 0:
        threads = thread_numbers(FORM)
        starts = values + _weight_rows(weights, threads % FORM.rows, FORM) * weights[0].shape[2]
        prefetch(starts + FORM.stages * FORM.depth + threads // FORM.rows * piece, piece)


@gluon.jit
def _hold(nanoseconds: gl.tensor) -> None:
    end = globaltimer() + nanoseconds
    while globaltimer() < end:
        pass


@gluon.jit
def _prefetch_paced(
    values: gl.tensor, weights: Operand, piece: gl.tensor, pause: gl.tensor, FORM: gl.constexpr
) -> None:
    """`prefetch_weights`. With a `pause`, it asks for one step's worth after each."""
    if pause == 0:
        prefetch_weights(values, weights, piece, FORM)
    else:
        SHARE: gl.constexpr = FORM.depth // max(32 * FORM.warps // FORM.rows, 1)
        for at in range(0, piece - SHARE + 1, SHARE):
            prefetch_weights(values + at * (FORM.depth // SHARE), weights, gl.to_tensor(SHARE), FORM)
            _hold(pause)


@gluon.jit
def start_early(
    values: gl.tensor,
    weights: Operand,
    filled: Shared,
    piece: gl.tensor,
    pause: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    """Fill the buffers with weights, and prefetch more. All at once, they would stall earlier kernels."""
    for step in range(gl.minimum(step_count(weights), filled.shape[0])):
        ask(weights, filled, step, step)
        if pause > 0:
            _hold(pause)
    _prefetch_paced(values, weights, piece, pause, FORM)


@gluon.jit
def step_operands(inputs: Operand, weights: Operand, turn: gl.tensor, FORM: gl.constexpr) -> gl.tuple:
    """A turn's left operand, and its right one."""
    tokens = slot(inputs[1], turn).reshape([FORM.tokens, FORM.depth])
    rows = slot(weights[1], turn).reshape([FORM.rows, FORM.depth])
    return (rows, tokens.permute([1, 0])) if FORM.swapped else (tokens, rows.permute([1, 0]))


@gluon.jit
def prefetch_scales(scales: gl.tensor, weights: Operand, FORM: gl.constexpr) -> None:
    """A step is over sooner than memory could answer for the next one's."""
    if scales is not None:
        blocks = gl.cdiv(weights[0].shape[2], FP8_BLOCK)
        if blocks % 4 == 0:
            prefetch(scales + _weight_rows(weights, thread_numbers(FORM) % FORM.rows, FORM) * blocks, blocks)


@gluon.jit
def load_scales(
    scales: gl.tensor,
    weights: Operand,
    step: gl.tensor,
    sums: gl.tensor,
    STEPS: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tuple:
    """For each FP8 block of STEPS steps, each row's scale, laid out for a product that adds to `sums`."""
    blocks = gl.cdiv(weights[0].shape[2], FP8_BLOCK)
    loaded: gl.tuple = ()
    if scales is not None:
        layout: gl.constexpr = gl.DotOperandLayout(0 if FORM.swapped else 1, sums.type.layout, 2)
        lanes = row_numbers(FORM.rows, layout) if FORM.swapped else column_numbers(FORM.rows, layout)
        starts = scales + _weight_rows(weights, lanes, FORM) * blocks
        for at in gl.static_range(0, STEPS * FORM.depth, FP8_BLOCK):
            loaded += (gl.load(starts + gl.minimum((step * FORM.depth + at) // FP8_BLOCK, blocks - 1)),)
    return loaded


@gluon.jit
def widen(bits: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return (widen_fp8(bits) * factors).to(gl.bfloat16)


@gluon.jit
def computed_now(wide: gl.tensor) -> gl.tensor:
    """A copy of bf16, which keeps the compiler from putting its computation off until it is used."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [wide], gl.bfloat16, is_pure=False, pack=2)


def describe_input(x: Tensor, form: Form) -> object:
    """[tokens, columns], or [tokens, heads or ranks, columns], as a stack."""
    width = min(form.depth, GATHERED_BOX) if form.gathered else form.depth
    return describe(x.transpose(0, 1) if x.ndim == 3 else x[None], [1, form.tokens, width])


def prepare(
    weight: Matrix, tile: Tile, gated: bool, matrices: int, gathered: bool
) -> tuple[Form, tuple[object, ...], int]:
    """The form to compile, the weight as the kernels take it, and what each thread prefetches."""
    groups = max(tile.groups, 1)
    form = Form(
        tile.tokens,
        tile.rows // groups,
        tile.depth,
        tile.warps // groups,
        tile.stages,
        tile.swapped,
        2 if gated else 1,
        gathered,
    )
    values = as_loaded(weight)
    stack = describe(
        values.view(-1, weight.rows // form.parts, weight.columns), [form.parts, form.outputs, form.depth]
    )
    share = (tile.prefetch << 20) // (matrices * weight.rows * values.itemsize)
    columns = max(min(share, weight.columns - form.stages * form.depth), 0)
    return form, (stack, values, weight.scales), columns // ceil_div(32 * form.warps, form.rows) // 16 * 16


def pause_for(tile: Tile, weight: Matrix, matrices: int) -> int:
    """The nanoseconds in which all programs together get a step's weights, at the tile's pace."""
    return tile.pace and matrices * weight.rows * tile.depth * weight.values.itemsize // tile.pace
