"""How both forms of the matrix product find a weight's rows, and read FP8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels import arithmetic
from samebits.kernels.interface import Matrix

FP8_BLOCK = tl.constexpr(arithmetic.FP8_BLOCK)


@triton.jit
def weight_rows(
    lanes: tl.tensor, matrix: tl.tensor, first_output: tl.tensor, width: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    outputs = tl.minimum(first_output + lanes % FORM.outputs, width - 1)
    return (matrix * FORM.parts + lanes // FORM.outputs).to(tl.int64) * width + outputs


@triton.jit
def widen_fp8(bits: tl.tensor) -> tl.tensor:
    if tl.target_info.cuda_capability_geq(8, 9):
        return bits.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    wide = bits.to(tl.uint16)
    half = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.float16, bitcast=True)
    return tl.where((wide & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)


def as_loaded(weight: Matrix) -> Tensor:
    if weight.is_mxfp4:
        return weight.values.view(torch.int32)
    # Triton has no FP8 type before sm_89.
    return weight.values if weight.scales is None else weight.values.view(torch.uint8)
