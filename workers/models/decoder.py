"""The forward pass of every family and layout, written once against the kernel interface."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from samebits.kernels.attention.base import DecoderAttention, HeadNorms, LatentWeights
from samebits.kernels.interface import DecoderKernels, KernelSet, Matrix, Routing
from samebits.workers.checkpoints.digest import Digest
from samebits.workers.models.reader import LoadedWeight
from samebits.workers.models.spec import ModelSpec
from samebits.workers.parallel.experts import ExpertExchange
from samebits.workers.parallel.tensor import TensorParallel


# Blocks hash by identity: under torch.compile, torch 2.11 hashes one before it has fields.
@dataclass(frozen=True, eq=False)
class HeadBlock:
    """Multi-head or grouped-query attention."""

    layer: int
    qkv: Matrix
    norms: HeadNorms | None
    output: Matrix
    tensor: TensorParallel

    def __call__(self, kernels: DecoderKernels[Any], x: Tensor, attention: DecoderAttention) -> Tensor:
        mixed = attention.attend_heads(self.layer, kernels.linear(x, self.qkv), self.norms)
        return kernels.linear(self.tensor.widen(mixed), self.output)


@dataclass(frozen=True)
class QueryUp:
    """The second step of a low-rank query projection."""

    gain: Tensor
    matrix: Matrix


@dataclass(frozen=True, eq=False)
class LatentBlock:
    """Multi-head latent attention."""

    layer: int
    down: Matrix  # gives the queries or their low-rank form, then the latent, then the key to be rotated
    query_up: QueryUp | None
    weights: LatentWeights
    output: Matrix
    tensor: TensorParallel

    def __call__(self, kernels: DecoderKernels[Any], x: Tensor, attention: DecoderAttention) -> Tensor:
        shape = attention.shape
        projected, cached = kernels.linear(x, self.down), shape.latent_size + shape.head_size
        queries, latents = projected[:, :-cached], projected[:, -cached:]
        if self.query_up:
            queries = kernels.norm(queries, self.query_up.gain, self.weights.epsilon)
            queries = kernels.linear(queries, self.query_up.matrix)
        queries = torch.unflatten(queries, 1, (shape.heads, -1))
        mixed = attention.attend_latents(self.layer, queries, latents, self.weights)
        return kernels.linear(self.tensor.widen(mixed), self.output)


@dataclass(frozen=True, eq=False)
class Mlp:
    gate_up: Matrix
    down: Matrix
    tensor: TensorParallel

    def __call__(self, kernels: DecoderKernels[Any], x: Tensor) -> Tensor:
        return kernels.linear(self.tensor.widen(kernels.gated_linear(x, self.gate_up)), self.down)


@dataclass(frozen=True, eq=False)
class Experts:
    """The routed experts that this rank holds."""

    count: int
    gate_up: Matrix  # a stack, as is `down`
    down: Matrix
    tensor: TensorParallel

    def __call__(self, kernels: DecoderKernels[Any], x: Tensor, expert_ids: Tensor) -> Tensor:
        groups = kernels.group(expert_ids, self.count)
        inner = self.tensor.widen(kernels.expert_gated_linear(x, self.gate_up, groups))
        return kernels.expert_linear(inner, self.down, groups)


@dataclass(frozen=True, eq=False)
class Mixture:
    router: Matrix
    router_bias: Tensor | None
    routing: Routing
    experts: Callable[[DecoderKernels[Any], Tensor, Tensor], Tensor]
    shared: Mlp | None

    def __call__(self, kernels: DecoderKernels[Any], x: Tensor) -> Tensor:
        logits = kernels.linear(x, self.router, torch.float32)
        expert_ids, weights = kernels.route(logits, self.routing, self.router_bias)
        # First, so that a GPU fetches their weights while the router runs.
        shared = self.shared(kernels, x) if self.shared else None
        return kernels.combine(self.experts(kernels, x, expert_ids), weights, shared)


@dataclass(frozen=True)
class SpreadExperts:
    """With EP: every expert, wherever it is."""

    here: Experts
    exchange: ExpertExchange

    def __call__(self, kernels: DecoderKernels[Any], x: Tensor, expert_ids: Tensor) -> Tensor:
        return self.exchange.dispatch(x, expert_ids, partial(self.here, kernels))


@dataclass(frozen=True)
class SpreadMixture:
    """With EP: each rank of a replica takes some of its tokens through the whole mixture."""

    mixture: Mixture
    exchange: ExpertExchange

    def __call__(self, kernels: DecoderKernels[Any], x: Tensor) -> Tensor:
        return self.exchange.all_rows(self.mixture(kernels, self.exchange.home_rows(x)), len(x))


@dataclass(frozen=True)
class Layer:
    """Each gain belongs to the norm that follows a block, which is fused with the block's residual add.

    A block gives this rank's part of its output, for `TensorParallel.join`. A SpreadMixture gives all of it.
    """

    attend: HeadBlock | LatentBlock
    mlp_gain: Tensor
    mlp: Mlp | Mixture | SpreadMixture
    next_gain: Tensor  # the next layer's first, or the final one

    def run_blocks(
        self,
        kernels: DecoderKernels[Any],
        x: Tensor,
        residual: Tensor,
        attention: DecoderAttention,
        spec: ModelSpec,
        tensor: TensorParallel,
    ) -> tuple[Tensor, Tensor]:
        """From the normed input to the MLP's output, and the residual that it has yet to be added to."""
        x = tensor.join(self.attend(kernels, x, attention))
        x, residual = kernels.add_norm(x, residual, self.mlp_gain, spec.epsilon, spec.multipliers.residual)
        x = self.mlp(kernels, x)
        return x if isinstance(self.mlp, SpreadMixture) else tensor.join(x), residual


def scale_rows(x: Tensor, factor: float) -> Tensor:
    return x.float().mul_(factor).bfloat16()


def head_logits(kernels: DecoderKernels[Any], hidden: Tensor, head: Matrix, scale: float) -> Tensor:
    logits = kernels.linear(hidden, head, torch.float32)
    # Never a divide: by a scalar, torch divides on a CPU and multiplies by the reciprocal on a GPU.
    return logits if scale == 1 else logits.mul_(scale)


@dataclass(frozen=True)
class Decoder:
    """The forward pass, on a server's weights and kernels or on a trainer's."""

    spec: ModelSpec
    kernels: DecoderKernels[Any]
    embedding: Matrix
    first_gain: Tensor
    layers: tuple[Layer, ...]
    head: Matrix
    tensor: TensorParallel
    scale_rows: Callable[[Tensor, float], Tensor] = scale_rows  # a trainer gives its own

    def forward(self, token_ids: Tensor, attention: DecoderAttention) -> Tensor:
        """From int32 [rows] to bf16 [rows, hidden], after the final norm. Call `attention.begin` first."""
        kernels, epsilon, multipliers = self.kernels, self.spec.epsilon, self.spec.multipliers
        tensor = self.tensor
        residual = tensor.embed(kernels, self.embedding, token_ids, self.spec.vocab_size)
        if multipliers.embedding != 1:
            residual = self.scale_rows(residual, multipliers.embedding)
        x = kernels.norm(residual, self.first_gain, epsilon)
        for layer in self.layers:
            x, residual = layer.run_blocks(kernels, x, residual, attention, self.spec, tensor)
            x, residual = kernels.add_norm(x, residual, layer.next_gain, epsilon, multipliers.residual)
        if attention.faults is not None:
            tensor.join_faults_(attention.faults, len(token_ids))
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """fp32 [rows, vocabulary]."""
        logits = head_logits(self.kernels, hidden, self.head, self.spec.multipliers.logits)
        return self.tensor.join_logits(logits, self.spec.vocab_size)


@dataclass(frozen=True, kw_only=True)
class Model(Decoder):
    """A decoder as a server has loaded it."""

    kernels: KernelSet[Any]
    digest: Digest  # of this rank's weights when they were loaded
    weight_bytes: int
    held: tuple[LoadedWeight, ...]  # the same weights by name, for an update

    @property
    def weights_digest(self) -> str:
        return self.digest.hexdigest()

    @property
    def local_experts(self) -> Experts | None:
        """With EP, this rank's experts of one layer. All layers' have the same shape."""
        mixtures = (layer.mlp.mixture for layer in self.layers if isinstance(layer.mlp, SpreadMixture))
        return next((cast(SpreadExperts, mixture.experts).here for mixture in mixtures), None)
