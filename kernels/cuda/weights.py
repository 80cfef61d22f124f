"""How both forms of the matrix product find a weight's rows, and read FP8 and MXFP4."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels import arithmetic
from samebits.kernels.interface import Matrix

FP8_BLOCK = tl.constexpr(arithmetic.FP8_BLOCK)
MXFP4_BLOCK = tl.constexpr(arithmetic.MXFP4_BLOCK)
_TWICE = tl.constexpr(0x10001)  # puts 16 bits in both halves of an int32
_BF16_2_TO_126 = tl.constexpr(0x7E80)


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
def _halves(pairs: tl.tensor) -> tl.tensor:
    """The two bf16 in each int32, along a new last dimension."""
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _widen_mxfp4(octets: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """Both codes of a byte go through each instruction together, since this is most of a product's work."""
    codes = (octets * 0x1001) & 0x000F000F
    # E2M1's bits, at the foot of bf16's exponent, are its value times 2^-126.
    small = (codes * 0x1040) & -0x7E3F7E40  # 0x81C081C0
    if tl.target_info.cuda_capability_geq(9, 0):
        twice: tl.constexpr = "{ .reg .b32 value; mul.rn.bf16x2 value, $1, $2; mul.rn.bf16x2 $0, value, $3; }"
        factors = [small, _TWICE * _BF16_2_TO_126, _TWICE * (exponents << 7)]
        return _halves(tl.inline_asm_elementwise(twice, "=r,r,r,r", factors, tl.int32, is_pure=True, pack=1))
    powers = (exponents << 23).to(tl.float32, bitcast=True)
    return ((_halves(small).to(tl.float32) * 2.0**126) * powers[:, :, :, None]).to(tl.bfloat16)


@triton.jit
def load_mxfp4(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, at: tl.tensor, depth: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """bf16 [rows, FORM.depth], from column `at`."""
    blocks: tl.constexpr = FORM.depth // MXFP4_BLOCK
    pairs = at // 2 + tl.arange(0, FORM.depth // 2)[None, :]
    octets = tl.load(values + rows[:, None] * (depth // 2) + pairs, pairs < depth // 2, 0)
    places = at // MXFP4_BLOCK + tl.arange(0, blocks)[None, :]
    exponents = tl.load(
        scales + rows[:, None] * (depth // MXFP4_BLOCK) + places, places < depth // MXFP4_BLOCK, 0
    )
    octets = tl.reshape(octets, (FORM.rows, blocks, MXFP4_BLOCK // 2))
    wide = _widen_mxfp4(octets.to(tl.int32), exponents.to(tl.int32)[:, :, None])
    return tl.reshape(wide, (FORM.rows, FORM.depth))


def as_loaded(weight: Matrix) -> Tensor:
    # Triton has no FP8 type before sm_89.
    return weight.values if weight.scales is None else weight.values.view(torch.uint8)
