"""RMSNorm, with the residual add before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.cuda.elementary import inverse_rms
from samebits.kernels.cuda.launch import launch, pass_through, power_of_two


@triton.jit
def _norm(
    x: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    normed: tl.tensor,
    summed: tl.tensor,
    x_stride: tl.tensor,
    part_stride: tl.tensor,
    residual_stride: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    PART: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)[None, :]
    inside = columns < WIDTH
    gains = tl.load(gain + columns, inside)
    pass_through()
    places = columns if PART == WIDTH else columns // PART * part_stride + columns % PART
    values = tl.load(x + row * x_stride + places, inside, 0.0).to(tl.float32)
    if residual is not None:
        stream = tl.load(residual + row * residual_stride + columns, inside, 0.0).to(tl.float32)
        stream = (stream + values * scale).to(tl.bfloat16)
        tl.store(summed + row * WIDTH + columns, stream, inside)
        values = stream.to(tl.float32)
    result = values * inverse_rms(values, epsilon, WIDTH) * gains.to(tl.float32)
    tl.store(normed + row * WIDTH + columns, result, inside)


def norm(
    x: Tensor, residual: Tensor | None, gain: Tensor, epsilon: float, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The normed rows, and their sum with `residual`. `x` may be gathered."""
    rows, width = len(x), len(gain)
    normed = torch.empty((rows, width), dtype=x.dtype, device=x.device)
    summed = x if residual is None else torch.empty_like(normed)
    padded = power_of_two(width)
    strides = x.stride(0), x.stride(1) if x.ndim == 3 else 0, 0 if residual is None else residual.stride(0)
    launch(
        _norm,
        (rows,),
        *(x, residual, gain, normed, summed, *strides, float(epsilon), float(scale)),
        *(width, x.shape[-1], padded),
        num_warps=min(max(padded // 512, 1), 8),
    )
    return normed, summed
