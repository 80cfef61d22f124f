"""The kernels as operators, and the kernel set that hands them to a model."""

from typing import Any

import torch
from torch import Tensor

from samebits.kernels.interface import Activation, DecoderKernels, Matrix, Routing
from samebits.workers.training import gradients
from samebits.workers.training.registration import Gradients, kernels_for, operator


def _like_first(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@operator(lambda table, ids: table.new_empty(ids.shape[0], table.shape[1]), gradients.take_rows)
def take_rows(table: Tensor, ids: Tensor) -> Tensor:
    return table.index_select(0, ids)


@operator(_like_first, gradients.scale_rows)
def scale_rows(x: Tensor, factor: float) -> Tensor:
    return kernels_for(x).scale(x, factor)


@operator(lambda x, weight, _, dtype: x.new_empty(x.shape[0], weight.shape[0], dtype=dtype), gradients.linear)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    kernels = kernels_for(x)
    return kernels.linear(x, kernels.pack(weight, bias=bias), dtype)


@operator(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0] // 2), gradients.gated_linear)
def gated_linear(x: Tensor, weight: Tensor) -> Tensor:
    kernels = kernels_for(x)
    return kernels.gated_linear(x, kernels.pack(weight))


@operator(lambda gate, x, *_: _like_first(x), gradients.activate)
def activate(gate: Tensor, x: Tensor, kind: str, slope: float, limit: float) -> Tensor:
    fields: tuple[Any, ...] = kind, slope, limit
    return kernels_for(x).activate(gate, x, Activation(*fields))


@operator(lambda both, *_: both.new_empty(*both.shape[:-1], both.shape[-1] // 2), gradients.gate_halves)
def gate_halves(both: Tensor, kind: str, slope: float, limit: float) -> Tensor:
    fields: tuple[Any, ...] = kind, slope, limit
    return kernels_for(both).gate_halves(both, Activation(*fields))


@operator(_like_first, gradients.norm_heads)
def norm_heads(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return kernels_for(x).norm_heads(x, gain, epsilon)


@operator(_like_first, gradients.softcap)
def softcap(logits: Tensor, cap: float) -> Tensor:
    return kernels_for(logits).softcap(logits.flatten(0, -2), cap).view(logits.shape)


@operator(_like_first, gradients.norm)
def norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return kernels_for(x).norm(x, gain, epsilon)


@operator(lambda x, *_: (_like_first(x), _like_first(x)), gradients.add_norm)
def add_norm(
    x: Tensor, residual: Tensor, gain: Tensor, epsilon: float, scale: float
) -> tuple[Tensor, Tensor]:
    return kernels_for(x).add_norm(x, residual, gain, epsilon, scale)


@operator(_like_first, gradients.add_residual)
def add_residual(x: Tensor, residual: Tensor, scale: float) -> Tensor:
    return kernels_for(x).add(x, residual, scale)


def _like_routes(logits: Tensor, bias: Tensor | None, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape)


def _route_gradients(_: Tensor, grad: Tensor, logits: Tensor, bias: Tensor | None, *fields: Any) -> Gradients:
    return gradients.route(grad, logits, route(logits, bias, *fields)[0], Routing(*fields))


@operator(_like_routes, _route_gradients)
def route(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    scoring: str,
    normalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
    group_leaders: int,
) -> tuple[Tensor, Tensor]:
    fields: tuple[Any, ...] = top_k, scoring, normalize, scale, groups, top_groups, group_leaders
    return kernels_for(logits).route(logits, Routing(*fields), bias)


def _like_expert_outputs(x: Tensor, weight: Tensor, _: object, expert_ids: Tensor, gated: bool) -> Tensor:
    return x.new_empty(*expert_ids.shape, weight.shape[1] // (2 if gated else 1))


@operator(_like_expert_outputs, gradients.expert_linear)
def expert_linear(x: Tensor, weight: Tensor, bias: Tensor | None, expert_ids: Tensor, gated: bool) -> Tensor:
    kernels = kernels_for(x)
    multiply = kernels.expert_gated_linear if gated else kernels.expert_linear
    return multiply(x, kernels.pack(weight, bias=bias), kernels.group(expert_ids, len(weight)))


@operator(lambda outputs, *_: outputs.new_empty(outputs.shape[0], outputs.shape[2]), gradients.combine)
def combine(outputs: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor:
    return kernels_for(outputs).combine(outputs, weights, shared)


class TrainableKernels(DecoderKernels[Tensor]):
    """DecoderKernels with gradients. A Matrix holds its values unpacked."""

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return take_rows(table.values, ids)

    def linear(self, x: Tensor, weight: Matrix, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return linear(x, weight.values, weight.bias, dtype)

    def gated_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return gated_linear(x, weight.values)

    def activate(self, gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
        return activate(gate, x, activation.kind, activation.slope, activation.limit)

    def gate_halves(self, both: Tensor, activation: Activation) -> Tensor:
        return gate_halves(both, activation.kind, activation.slope, activation.limit)

    def norm_heads(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        return norm_heads(x, gain, epsilon)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return scale_rows(x, factor)

    def add(self, x: Tensor, residual: Tensor, scale: float = 1.0) -> Tensor:
        return add_residual(x, residual, scale)

    def softcap(self, logits: Tensor, cap: float) -> Tensor:
        return softcap(logits, cap)

    def norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        return norm(x, gain, epsilon)

    def add_norm(
        self, x: Tensor, residual: Tensor, gain: Tensor, epsilon: float, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        return add_norm(x, residual, gain, epsilon, scale)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        groups = routing.groups, routing.top_groups, routing.group_leaders
        return route(logits, bias, routing.top_k, routing.scoring, routing.normalize, routing.scale, *groups)

    def group(self, expert_ids: Tensor, experts: int) -> Tensor:
        return expert_ids  # an operator takes only tensors, so each sorts for itself

    def expert_gated_linear(self, x: Tensor, weight: Matrix, groups: Tensor) -> Tensor:
        return expert_linear(x, weight.values, None, groups, True)

    def expert_linear(self, x: Tensor, weight: Matrix, groups: Tensor) -> Tensor:
        return expert_linear(x, weight.values, weight.bias, groups, False)

    def combine(self, outputs: Tensor, weights: Tensor, shared: Tensor | None = None) -> Tensor:
        return combine(outputs, weights, shared)
