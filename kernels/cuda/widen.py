"""FP8 weights as bf16, for a step so large that its products would widen each weight many times."""

import torch
import triton
import triton.language as tl

from samebits.kernels.cuda.launch import ceil_div, launch, wait_for_previous
from samebits.kernels.cuda.weights import FP8_BLOCK, as_loaded, widen_fp8
from samebits.kernels.interface import Matrix

_ROWS, _BLOCKS = tl.constexpr(8), tl.constexpr(8)


@triton.jit
def _widen(values: tl.tensor, scales: tl.tensor, out: tl.tensor, height: tl.tensor, depth: tl.tensor) -> None:
    rows = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)[:, None, None]
    blocks = (tl.program_id(1) * _BLOCKS + tl.arange(0, _BLOCKS))[None, :, None]
    columns = blocks * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[None, None, :]
    inside, row_blocks = (rows < height) & (columns < depth), tl.cdiv(depth, FP8_BLOCK)
    factors = tl.load(scales + rows * row_blocks + blocks, (rows < height) & (blocks < row_blocks))
    wide = widen_fp8(tl.load(values + rows * depth + columns, inside)) * factors
    wait_for_previous()
    tl.store(out + rows * depth + columns, wide, inside)


def widened(weight: Matrix) -> Matrix:
    """The product that follows must wait for this kernel before it reads any weights."""
    out = torch.empty_like(weight.values, dtype=torch.bfloat16)
    grid = ceil_div(weight.rows, _ROWS.value), ceil_div(weight.columns, _BLOCKS.value * FP8_BLOCK.value)
    launch(_widen, grid, as_loaded(weight), weight.scales, out, weight.rows, weight.columns, num_warps=8)
    return Matrix(weight.rows, weight.columns, out, None, weight.bias)
