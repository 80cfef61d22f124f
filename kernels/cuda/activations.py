"""Gated activations, and the cap on logits."""

import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels import arithmetic
from samebits.kernels.cuda.elementary import over_one_plus_exp
from samebits.kernels.cuda.launch import ceil_div, launch, pass_through
from samebits.kernels.interface import Activation

_COLUMNS = tl.constexpr(1024)
_GELU_LINEAR, _GELU_CUBIC = tl.constexpr(arithmetic.GELU_LINEAR), tl.constexpr(arithmetic.GELU_CUBIC)


@triton.jit
def activated(
    gate: tl.tensor, x: tl.tensor, slope: tl.tensor, limit: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    if KIND == "silu":
        gate = over_one_plus_exp(gate, gate, False)
    elif KIND == "gelu":
        gate = over_one_plus_exp(gate, gate * ((gate * gate) * _GELU_CUBIC + _GELU_LINEAR), False)
    elif KIND == "clamped":  # by comparisons, which let a NaN through
        gate = tl.where(gate > limit, limit, gate)
        gate = over_one_plus_exp(gate, gate * slope, False)
        x = tl.where(x > limit, limit, tl.where(x < -limit, -limit, x)) + 1.0
    elif KIND == "sigmoid":
        gate = over_one_plus_exp(1.0, gate, False)
    return gate * x


@triton.jit(do_not_specialize=["gate_stride"])
def _activate(
    gates: tl.tensor,
    gate_stride: tl.tensor,
    source: tl.tensor,
    source_stride: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    slope: tl.tensor,
    limit: tl.tensor,
    GATE_STEP: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    inside = columns < width
    pass_through()
    gate = tl.load(gates + row * gate_stride + columns * GATE_STEP, inside).to(tl.float32)
    x = tl.load(source + row * source_stride + columns, inside).to(tl.float32)
    tl.store(out + row * width + columns, activated(gate, x, slope, limit, KIND), inside)


def activate(gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
    rows, width = x.shape
    out = x.new_empty((rows, width))
    launch(
        _activate,
        (rows, ceil_div(width, _COLUMNS.value)),
        *(gate, gate.stride(0) if len(gate) > 1 else 0, x, x.stride(0), out, width),
        *(float(activation.slope), float(activation.limit), int(gate.shape[1] > 1), activation.kind),
    )
    return out


@triton.jit
def _softcap(logits: tl.tensor, out: tl.tensor, width: tl.tensor, cap: tl.tensor, slope: tl.tensor) -> None:
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    places = tl.program_id(0).to(tl.int64) * width + columns
    pass_through()
    x = tl.load(logits + places, columns < width)
    capped = over_one_plus_exp(cap * 2.0, x * slope, True) - cap
    tl.store(out + places, tl.where(x == x, capped, x), columns < width)


def softcap(logits: Tensor, cap: float) -> Tensor:
    rows, width = logits.shape
    out = logits.new_empty((rows, width))
    launch(
        _softcap,
        (rows, ceil_div(width, _COLUMNS.value)),
        logits.contiguous(),
        out,
        width,
        float(cap),
        2 / cap,
    )
    return out
