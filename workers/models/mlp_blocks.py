"""MLPs and mixtures of experts. Each gives this rank's part of its output, but a SpreadMixture all of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.interface import SILU, Activation, DecoderKernels, Matrix, Routing
from samebits.workers.parallel.experts import ExpertExchange
from samebits.workers.parallel.tensor import TensorParallel


@dataclass(frozen=True, eq=False)
class Mlp:
    gate_up: Matrix
    down: Matrix
    tensor: TensorParallel
    activation: Activation = SILU

    def __call__(self, kernels: DecoderKernels[Any], x: Tensor) -> Tensor:
        if self.activation.kind == "silu":
            inner = kernels.gated_linear(x, self.gate_up)
        else:
            inner = kernels.gate_halves(kernels.linear(x, self.gate_up), self.activation)
        return kernels.linear(self.tensor.widen(inner), self.down)


@dataclass(frozen=True, eq=False)
class Experts:
    """The routed experts that this rank holds."""

    count: int
    gate_up: Matrix  # a stack, as is `down`
    down: Matrix
    tensor: TensorParallel
    activation: Activation = SILU

    def __call__(self, kernels: DecoderKernels[Any], x: Tensor, expert_ids: Tensor) -> Tensor:
        return self.begin(kernels, x, expert_ids)()

    def begin(self, kernels: DecoderKernels[Any], x: Tensor, expert_ids: Tensor) -> Callable[[], Tensor]:
        """Does what needs no other rank, and returns what does the rest."""
        groups = kernels.group(expert_ids, self.count)
        if self.activation.kind == "silu":
            inner = kernels.expert_gated_linear(x, self.gate_up, groups)
        else:
            inner = kernels.expert_activated_linear(x, self.gate_up, groups, self.activation)
        return lambda: kernels.expert_linear(self.tensor.widen(inner), self.down, groups)


@dataclass(frozen=True, eq=False)
class MixtureNorms:
    """For a mixture that takes the residual itself, and scales each expert."""

    router_gain: Tensor
    router_scale: float
    gain: Tensor
    epsilon: float
    expert_scales: Tensor


@dataclass(frozen=True, eq=False)
class Mixture:
    router: Matrix
    router_bias: Tensor | None
    routing: Routing
    experts: "Experts | SpreadExperts"
    shared: Mlp | None
    shared_gate: Matrix | None = None
    norms: MixtureNorms | None = None

    def __call__(self, kernels: DecoderKernels[Any], x: Tensor) -> Tensor:
        if self.shared is None:
            weights, finish = self._begin(kernels, x)
            return kernels.combine(finish(), weights, None)
        (weights, finish), shared = kernels.together(
            partial(self._begin, kernels, x), partial(self.shared, kernels, x)
        )
        if self.shared_gate:
            gate = kernels.linear(x, self.shared_gate)
            return kernels.gated_combine(finish(), weights, shared, gate)
        return kernels.combine(finish(), weights, shared)

    def _begin(self, kernels: DecoderKernels[Any], x: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
        """The weights of the routed experts' outputs, and what gives those."""
        if (norms := self.norms) is None:
            logits = kernels.linear(x, self.router, torch.float32)
            expert_ids, weights = kernels.route(logits, self.routing, self.router_bias)
        else:
            logits = kernels.linear(
                kernels.norm(x, norms.router_gain, norms.epsilon), self.router, torch.float32
            )
            expert_ids, weights = kernels.route(logits * norms.router_scale, self.routing, self.router_bias)
            x, weights = kernels.norm(x, norms.gain, norms.epsilon), weights * norms.expert_scales[expert_ids]
        return weights, self.experts.begin(kernels, x, expert_ids)


@dataclass(frozen=True)
class SpreadExperts:
    """With EP: every expert, wherever it is."""

    here: Experts
    exchange: ExpertExchange

    def begin(self, kernels: DecoderKernels[Any], x: Tensor, expert_ids: Tensor) -> Callable[[], Tensor]:
        return self.exchange.prepare(x, expert_ids, partial(self.here, kernels))


@dataclass(frozen=True)
class SpreadMixture:
    """With EP: each rank of a replica takes some of its tokens through the whole mixture."""

    mixture: Mixture
    exchange: ExpertExchange

    def __call__(self, kernels: DecoderKernels[Any], x: Tensor) -> Tensor:
        return self.exchange.all_rows(self.mixture(kernels, self.exchange.home_rows(x)), len(x))
