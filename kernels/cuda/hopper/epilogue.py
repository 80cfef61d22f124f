"""From a streamed product's sums to its stored tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from samebits.kernels.cuda.elementary import silu, to_bf16
from samebits.kernels.cuda.hopper.pipeline import column_numbers, row_numbers, rows_layout
from samebits.kernels.cuda.hopper.streaming import Operand


@gluon.jit
def as_outputs(sums: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """From the tensor core's result to fp32 [tokens, outputs]."""
    if FORM.swapped:
        sums = sums.permute([1, 0])
    if FORM.parts == 2:
        HEIGHT: gl.constexpr = sums.shape[0]
        halves = to_bf16(sums).reshape([HEIGHT, 2, FORM.outputs]).permute([0, 2, 1])
        gate, up = gl.split(gl.convert_layout(halves, rows_layout(HEIGHT, FORM.outputs, FORM.warps, 2)))
        sums = silu(gate) * up.to(gl.float32)
    return sums


@gluon.jit
def store_tile(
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
    rows, columns = row_numbers(result.shape[0], layout), column_numbers(FORM.outputs, layout)
    if result.shape[0] > FORM.tokens:  # the rest are copies
        tokens = gl.minimum(tokens, FORM.tokens)
    gl.store(out + rows * stride + columns, result, (rows < tokens) & (columns < outputs))


@gluon.jit
def finish_dense(
    result: gl.tensor, inputs: Operand, weights: Operand, ends: gl.tuple, FORM: gl.constexpr
) -> None:
    bias, scale, out, width = ends
    x, first_token = inputs[0], inputs[3]
    head, first_output, heads = weights[2], weights[3], gl.num_programs(2)
    if bias is not None:
        outputs = first_output + column_numbers(FORM.outputs, gl.constexpr(result.type.layout))
        result += gl.load(bias + outputs, outputs < width).to(gl.float32)
    if scale is not None:
        result *= scale
    out += (first_token.to(gl.int64) * heads + head) * width + first_output
    store_tile(out, heads * width, result, x.shape[1] - first_token, width - first_output, FORM)
