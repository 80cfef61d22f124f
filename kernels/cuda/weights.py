"""How both forms of the matrix product find a weight's rows, and read FP8 and MXFP4."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels import arithmetic
from samebits.kernels.interface import Matrix

FP8_BLOCK = tl.constexpr(arithmetic.FP8_BLOCK)
MXFP4_BLOCK = tl.constexpr(arithmetic.MXFP4_BLOCK)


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


@triton.jit
def load_mxfp4(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, at: tl.tensor, depth: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """bf16 [rows, FORM.depth], from column `at`."""
    blocks: tl.constexpr = FORM.depth // MXFP4_BLOCK
    pairs = at // 2 + tl.arange(0, FORM.depth // 2)[None, :]
    octets = tl.load(values + rows[:, None] * (depth // 2) + pairs, pairs < depth // 2, 0).to(tl.uint16)
    places = at // MXFP4_BLOCK + tl.arange(0, blocks)[None, :]
    exponents = tl.load(
        scales + rows[:, None] * (depth // MXFP4_BLOCK) + places, places < depth // MXFP4_BLOCK, 0
    )
    codes = tl.reshape(tl.join(octets, octets >> 4), (FORM.rows, blocks, MXFP4_BLOCK))
    # E2M1's bits, at the foot of fp16's exponent, are its value times 2^-14.
    small = (((codes & 7) << 9) | ((codes & 8) << 12)).to(tl.float16, bitcast=True).to(tl.float32)
    powers = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return tl.reshape(((small * 16384.0) * powers[:, :, None]).to(tl.bfloat16), (FORM.rows, FORM.depth))


def as_loaded(weight: Matrix) -> Tensor:
    # Triton has no FP8 type before sm_89.
    return weight.values if weight.scales is None else weight.values.view(torch.uint8)
