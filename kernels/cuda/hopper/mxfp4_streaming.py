"""What the MXFP4 products share. Each thread widens just what the tensor core takes from it."""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from samebits.kernels.cuda.activations import activated
from samebits.kernels.cuda.hopper.pipeline import (
    Shared,
    column_numbers,
    describe,
    load_box,
    rows_layout,
    slot,
)
from samebits.kernels.cuda.mxfp4 import WORDS, widen_mxfp4
from samebits.kernels.cuda.weights import as_loaded
from samebits.kernels.interface import Activation, Matrix

_UNSWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=2)


@dataclass(frozen=True)
class Form:
    tokens: int
    rows: int
    warps: int
    stages: int
    slots_per_input: int
    activation: str  # if there is one, half of a tile's rows are of the gate

    @property
    def parts(self) -> int:
        return 2 if self.activation else 1

    @property
    def outputs(self) -> int:
        return self.rows // self.parts

    @property
    def ahead(self) -> bool:
        """Whether a thread has the registers to widen the next strip while the last one's product runs."""
        return self.rows == 16 * self.warps


@gluon.jit
def ask_strip(weights: gl.tuple, filled: Shared, step: gl.tensor, wanted: gl.tensor = True) -> None:
    """Its codes and its exponents, which make one arrival."""
    sources, rings, first_strip, first_output = weights
    arrival, strip = slot(filled, step), (first_strip + step) * sources[0].block_shape[0]
    mbarrier.expect(arrival, sources[0].block_type.nbytes + sources[1].block_type.nbytes, wanted)
    load_box(sources[0], [strip, first_output, 0], arrival, slot(rings[0], step), wanted)
    load_box(sources[1], [strip, first_output], arrival, slot(rings[1], step), wanted)


@gluon.jit
def read_strip(rings: gl.tuple, step: gl.tensor, SUMS: gl.constexpr, FORM: gl.constexpr) -> gl.tuple:
    layout: gl.constexpr = gl.DotOperandLayout(0, SUMS, 1)
    words = slot(rings[0], step).reshape([FORM.rows, WORDS]).load(layout)
    return words, slot(rings[1], step).reshape([FORM.rows]).load(gl.SliceLayout(1, layout))


@gluon.jit
def widen_strip(strip: gl.tuple, SUMS: gl.constexpr) -> gl.tensor:
    words, powers = strip
    wide = widen_mxfp4(words, powers[:, None], column_numbers(WORDS, gl.constexpr(words.type.layout)))
    return gl.convert_layout(wide, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)


@gluon.jit
def load_bias(
    bias: gl.tensor,
    expert: gl.tensor,
    first: gl.tensor,
    width: gl.tensor,
    SUMS: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tuple:
    """Of the tile whose outputs start at `first`. Empty if there is none."""
    loaded: gl.tuple = ()
    if bias is not None:
        rows = gl.arange(0, FORM.rows, gl.SliceLayout(1, SUMS))
        outputs, matrices = first + rows % FORM.outputs, expert * FORM.parts + rows // FORM.outputs
        loaded += (gl.load(bias + matrices * width + outputs, outputs < width),)
    return loaded


@gluon.jit
def finish(sums: gl.tensor, bias: gl.tuple, slope_and_limit: gl.tuple, FORM: gl.constexpr) -> gl.tensor:
    """From the fp32 [rows, tokens] to [tokens, outputs]."""
    if len(bias) > 0:
        sums += bias[0].to(gl.float32)[:, None]
    result = sums.to(gl.bfloat16).permute([1, 0])
    if FORM.parts == 2:
        PAIRS: gl.constexpr = rows_layout(FORM.tokens, FORM.outputs, FORM.warps, 2)
        halves = result.reshape([FORM.tokens, 2, FORM.outputs]).permute([0, 2, 1])
        gate, up = gl.split(gl.convert_layout(halves, PAIRS).to(gl.float32))
        result = activated(gate, up, slope_and_limit[0], slope_and_limit[1], FORM.activation)
    return result


def operands(weight: Matrix, form: Form, activation: Activation | None) -> tuple[object, ...]:
    """The codes, the exponents, the bias and the activation's numbers, as the kernels take them."""
    assert weight.scales is not None
    width, box = weight.rows // form.parts, [form.parts, form.outputs]
    return (
        describe(as_loaded(weight).view(-1, width, WORDS.value), [*box, WORDS.value]),
        TensorDescriptor.from_tensor(weight.scales.view(-1, width), box, _UNSWIZZLED),
        weight.bias,
        (float(activation.slope), float(activation.limit)) if activation else None,
    )
