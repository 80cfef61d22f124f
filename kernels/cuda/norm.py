"""RMSNorm, with the residual add before it or a gate after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.cuda.elementary import inverse_rms, over_one_plus_exp, to_bf16
from samebits.kernels.cuda.launch import ceil_div, launch, pass_through, power_of_two

_GATED_COLUMNS = 1024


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
        stream = to_bf16(stream + values * scale)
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


@triton.jit
def _gated_norm(
    gates: tl.tensor,
    gate_stride: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    firsts = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None] * SIZE
    columns, inside = firsts + within, (firsts < width) & (within < SIZE)
    gains = tl.load(gain + within, within < SIZE).to(tl.float32)
    pass_through()
    values = tl.load(x + row * width + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + row * gate_stride + columns, inside).to(tl.float32)
    normed = (values * inverse_rms(values, epsilon, SIZE) * gains).to(tl.bfloat16).to(tl.float32)
    tl.store(out + row * width + columns, over_one_plus_exp(gate, gate, False) * normed, inside)


def gated_norm(gate: Tensor, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    (rows, width), size, out = x.shape, len(gain), torch.empty_like(x)
    heads = max(_GATED_COLUMNS // power_of_two(size), 1)
    arguments = gate, gate.stride(0), x, gain, out, width, float(epsilon), heads, size, power_of_two(size)
    launch(_gated_norm, (rows, ceil_div(width, heads * size)), *arguments)
    return out
