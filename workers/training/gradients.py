"""The backward pass of the layers, in stock torch. It takes each rounding for the identity.

Most gradients come from autograd, through a smooth form of the kernel, in fp32 on a CPU and in bf16 on a GPU.
Autograd rounds them to the type of their argument.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from samebits.kernels.arithmetic import ROUTER_EPSILON
from samebits.kernels.interface import Activation, Routing
from samebits.kernels.stock.kernels import activated
from samebits.workers.training.registration import Gradients, operator


def linearize(
    smooth: Callable[..., Sequence[Tensor]], *arguments: Tensor | None
) -> tuple[list[Tensor], Callable[..., Gradients]]:
    """The outputs of `smooth`, and a function from their gradients to those of the arguments."""

    def as_leaf(x: Tensor) -> Tensor:
        return (x if x.dtype == torch.float32 else operand(x)).detach().requires_grad_()

    leaves = [None if x is None else as_leaf(x) for x in arguments]
    with torch.enable_grad():
        outputs = smooth(*leaves)

    def pull_back(*grads: Tensor) -> Gradients:
        present = [leaf for leaf in leaves if leaf is not None]
        typed = [grad.to(output.dtype) for grad, output in zip(grads, outputs, strict=True)]
        found = iter(torch.autograd.grad(outputs, present, typed))
        return [None if leaf is None else next(found) for leaf in leaves]

    return [output.detach() for output in outputs], pull_back


def operand(x: Tensor) -> Tensor:
    """In the type that its device multiplies fastest."""
    return x.bfloat16() if x.is_cuda else x.float()


def rms(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain.to(x.dtype), epsilon)


def take_rows(grad: Tensor, table: Tensor, ids: Tensor) -> Gradients:
    return [table.new_zeros(table.shape, dtype=torch.float32).index_add_(0, ids, grad.float())]


def scale_rows(grad: Tensor, x: Tensor, factor: float) -> Gradients:
    return [grad * factor]


def linear(grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Gradients:
    return [*_product(grad, x, weight, gated=False), None if bias is None else grad.float().sum(0)]


def gated_linear(grad: Tensor, x: Tensor, weight: Tensor) -> Gradients:
    return _product(grad, x, weight, gated=True)


def _product(grad: Tensor, x: Tensor, weight: Tensor, *, gated: bool) -> tuple[Tensor, Tensor]:
    x, weight = operand(x), operand(weight)
    if gated:
        gate, up = (x @ weight.T).chunk(2, dim=-1)
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
        grad = torch.cat([grad_gate, grad * functional.silu(gate)], dim=-1)
    grad = operand(grad)
    return grad @ weight, grad.T @ x


def activate(grad: Tensor, gate: Tensor, x: Tensor, *fields: Any) -> Gradients:
    return linearize(lambda gate, x: [activated(gate, x, Activation(*fields))], gate, x)[1](grad)


def gate_halves(grad: Tensor, both: Tensor, *fields: Any) -> Gradients:
    gate, up = both.chunk(2, dim=-1)
    return [torch.cat(cast(list[Tensor], activate(grad, gate, up, *fields)), dim=-1)]


def softcap(grad: Tensor, logits: Tensor, cap: float) -> Gradients:
    return [grad * (1 - (logits / cap).tanh().square())]


def norm(grad: Tensor, x: Tensor, gain: Tensor, epsilon: float) -> Gradients:
    return linearize(lambda x, gain: [rms(x, gain, epsilon)], x, gain)[1](grad)


def norm_heads(grad: Tensor, x: Tensor, gain: Tensor, epsilon: float) -> Gradients:
    def smooth(x: Tensor, gain: Tensor) -> list[Tensor]:
        return [rms(torch.unflatten(x, 1, (-1, len(gain))), gain, epsilon).flatten(1)]

    return linearize(smooth, x, gain)[1](grad)


def add_norm(
    grad: Tensor, grad_total: Tensor, x: Tensor, residual: Tensor, gain: Tensor, epsilon: float, scale: float
) -> Gradients:
    def smooth(x: Tensor, residual: Tensor, gain: Tensor) -> list[Tensor]:
        total = torch.add(residual, x, alpha=scale)
        return [rms(total, gain, epsilon), total]

    return linearize(smooth, x, residual, gain)[1](grad, grad_total)


def add_residual(grad: Tensor, x: Tensor, residual: Tensor, scale: float) -> Gradients:
    return [grad if scale == 1 else grad * scale, grad]


def merged(grad: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float) -> Gradients:
    wide = operand(grad)
    return [grad, (operand(lora_b).mT @ wide).float() * scale, (wide @ operand(lora_a).mT).float() * scale]


def route(grad: Tensor, logits: Tensor, ids: Tensor, routing: Routing) -> Gradients:
    """Only the weights have a gradient. The choice of experts is held fixed."""

    def smooth(logits: Tensor) -> list[Tensor]:
        scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
        weights = scores.gather(-1, ids.long())
        if routing.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + ROUTER_EPSILON)
        return [weights * routing.scale]

    return linearize(smooth, logits)[1](grad)


# An operator, because its loop depends on the routing.
@operator(lambda grad, x, weight, *_: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
def expert_linear_backward(
    grad: Tensor, x: Tensor, weight: Tensor, expert_ids: Tensor, gated: bool
) -> tuple[Tensor, Tensor]:
    inputs, grad = x.flatten(0, -2), grad.flatten(0, 1)
    slots_per_input = expert_ids.numel() // len(inputs)
    grad_inputs = inputs.new_zeros(inputs.shape, dtype=torch.float32)
    grad_weight = weight.new_zeros(weight.shape)
    ids = expert_ids.flatten()
    for expert, slots in enumerate(torch.split(ids.argsort(stable=True), ids.bincount().tolist())):
        if len(slots):
            rows = slots // slots_per_input
            grad_rows, grad_weight[expert] = _product(grad[slots], inputs[rows], weight[expert], gated=gated)
            grad_inputs.index_add_(0, rows, grad_rows.float())
    return grad_inputs.view(x.shape).to(x.dtype), grad_weight


def expert_linear(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, expert_ids: Tensor, gated: bool
) -> Gradients:
    if bias is not None:
        sums = grad.new_zeros(weight.shape[:2], dtype=torch.float32)
        bias = sums.index_put((expert_ids,), grad.float(), accumulate=True).flatten()
    return [*expert_linear_backward(grad, x, weight, expert_ids, gated), bias]


def combine(grad: Tensor, outputs: Tensor, weights: Tensor, shared: Tensor | None) -> Gradients:
    spread = grad.float()[:, None]
    return [spread * weights[..., None], (spread * outputs).sum(-1), None if shared is None else grad]
