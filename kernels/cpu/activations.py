"""The gated activations, and the cap on logits."""

from numpy import float32

from samebits.kernels.arithmetic import GELU_CUBIC, GELU_LINEAR
from samebits.kernels.cpu.jit import helper, kernel
from samebits.kernels.cpu.memory import at, bf16s, floats
from samebits.kernels.cpu.scalars import COARSE, FINE, ONE, from_bf16, sigmoid_denominator, to_bf16

KINDS = ("silu", "gelu", "clamped", "sigmoid", "identity")
_SILU, _GELU, _CLAMPED, _SIGMOID, _ = range(len(KINDS))


@helper
def _gated(gate: float32, x: float32, kind: int, slope: float32, limit: float32) -> float32:
    if kind == _GELU:
        inner = gate * ((gate * gate) * float32(GELU_CUBIC) + float32(GELU_LINEAR))
        return (gate / sigmoid_denominator(inner, COARSE)) * x
    if kind == _CLAMPED:  # by comparisons, which let a NaN through
        gate, x = (limit if gate > limit else gate), (limit if x > limit else -limit if x < -limit else x)
        return (gate / sigmoid_denominator(gate * slope, COARSE)) * (x + ONE)
    if kind == _SIGMOID:
        return (ONE / sigmoid_denominator(gate, COARSE)) * x
    return gate * x


@kernel
def activate(
    gates: int,
    gate_stride: int,
    x: int,
    x_stride: int,
    rows: int,
    width: int,
    kind: int,
    slope: float,
    limit: float,
    out: int,
) -> None:
    for row in range(rows):
        gate, source = at(bf16s(gates), row * gate_stride), at(bf16s(x), row * x_stride)
        target = at(bf16s(out), row * width)
        if kind == _SILU:  # the common one has a loop of its own, to be sure that it is vectorised
            for i in range(width):
                value = from_bf16(gate[i])
                target[i] = to_bf16((value / sigmoid_denominator(value, COARSE)) * from_bf16(source[i]))
        else:
            for i in range(width):
                pair = from_bf16(gate[i]), from_bf16(source[i])
                target[i] = to_bf16(_gated(pair[0], pair[1], kind, float32(slope), float32(limit)))


@kernel
def softcap(logits: int, count: int, cap: float, out: int) -> None:
    for i in range(count):
        x = floats(logits)[i]
        capped = float32(2 * cap) / sigmoid_denominator(x * float32(2 / cap), FINE) - float32(cap)
        floats(out)[i] = capped if x == x else x
