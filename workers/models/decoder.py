"""The forward pass of every family, written once against the kernel interface."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from samebits.kernels.attention.base import (
    HeadAttention,
    HeadNorms,
    LatentAttention,
    LatentWeights,
    PagedAttention,
)
from samebits.kernels.interface import KernelSet, Matrix, Routing
from samebits.workers.models.spec import ModelSpec


@dataclass(frozen=True)
class HeadBlock:
    """Multi-head or grouped-query attention."""

    layer: int
    qkv: Matrix
    norms: HeadNorms | None
    output: Matrix

    def __call__(self, kernels: KernelSet[Any], x: Tensor, attention: PagedAttention) -> Tensor:
        mixed = cast(HeadAttention, attention).attend(self.layer, kernels.linear(x, self.qkv), self.norms)
        return kernels.linear(mixed, self.output)


@dataclass(frozen=True)
class QueryUp:
    """The second step of a low-rank query projection."""

    gain: Tensor
    matrix: Matrix


@dataclass(frozen=True)
class LatentBlock:
    """Multi-head latent attention."""

    layer: int
    down: Matrix  # gives the queries or their low-rank form, then the latent, then the key to be rotated
    query_up: QueryUp | None
    weights: LatentWeights
    output: Matrix

    def __call__(self, kernels: KernelSet[Any], x: Tensor, attention: PagedAttention) -> Tensor:
        shape = attention.shape
        projected, cached = kernels.linear(x, self.down), shape.latent_size + shape.head_size
        queries, latents = projected[:, :-cached], projected[:, -cached:]
        if self.query_up:
            queries = kernels.norm(queries, self.query_up.gain, self.weights.epsilon)
            queries = kernels.linear(queries, self.query_up.matrix)
        queries = torch.unflatten(queries, 1, (shape.heads, -1))
        mixed = cast(LatentAttention, attention).attend(self.layer, queries, latents, self.weights)
        return kernels.linear(mixed, self.output)


@dataclass(frozen=True)
class Mlp:
    gate_up: Matrix
    down: Matrix

    def __call__(self, kernels: KernelSet[Any], x: Tensor) -> Tensor:
        return kernels.linear(kernels.gated_linear(x, self.gate_up), self.down)


@dataclass(frozen=True)
class Mixture:
    router: Matrix
    router_bias: Tensor | None
    routing: Routing
    gate_up: Matrix  # a stack, as is `down`
    down: Matrix
    shared: Mlp | None

    def __call__(self, kernels: KernelSet[Any], x: Tensor) -> Tensor:
        logits = kernels.linear(x, self.router, torch.float32)
        experts, weights = kernels.route(logits, self.routing, self.router_bias)
        groups = kernels.group(experts, self.router.rows)
        outputs = kernels.expert_linear(
            kernels.expert_gated_linear(x, self.gate_up, groups), self.down, groups
        )
        return kernels.combine(outputs, weights, self.shared(kernels, x) if self.shared else None)


@dataclass(frozen=True)
class Layer:
    """Each gain belongs to the norm that follows a block, which is fused with the block's residual add."""

    attend: HeadBlock | LatentBlock
    mlp_gain: Tensor
    mlp: Mlp | Mixture
    next_gain: Tensor  # the next layer's first, or the final one


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    kernels: KernelSet[Any]
    embedding: Matrix
    first_gain: Tensor
    layers: tuple[Layer, ...]
    head: Matrix
    weights_digest: str
    weight_bytes: int

    def forward(self, token_ids: Tensor, attention: PagedAttention) -> Tensor:
        """From int32 [rows] to bf16 [rows, hidden], after the final norm. Call `attention.begin` first."""
        kernels, epsilon, multipliers = self.kernels, self.spec.epsilon, self.spec.multipliers
        residual = kernels.embed(self.embedding, token_ids)
        if multipliers.embedding != 1:
            residual = residual.float().mul_(multipliers.embedding).bfloat16()
        x = kernels.norm(residual, self.first_gain, epsilon)
        for layer in self.layers:
            x = layer.attend(kernels, x, attention)
            x, residual = kernels.add_norm(x, residual, layer.mlp_gain, epsilon, multipliers.residual)
            x = layer.mlp(kernels, x)
            x, residual = kernels.add_norm(x, residual, layer.next_gain, epsilon, multipliers.residual)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """fp32 [rows, vocabulary]."""
        logits = self.kernels.linear(hidden, self.head, torch.float32)
        # Never a divide: by a scalar, torch divides on a CPU and multiplies by the reciprocal on a GPU.
        scale = self.spec.multipliers.logits
        return logits if scale == 1 else logits.mul_(scale)
