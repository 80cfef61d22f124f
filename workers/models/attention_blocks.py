"""Each kind of attention, between its projections. A block gives this rank's part of its output."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.attention.base import DecoderAttention, DeltaWeights, HeadNorms, LatentWeights
from samebits.kernels.interface import SIGMOID, DecoderKernels, Matrix
from samebits.workers.parallel.tensor import TensorParallel


# Blocks hash by identity: under torch.compile, torch 2.11 hashes one before it has fields.
@dataclass(frozen=True, eq=False)
class HeadBlock:
    """Multi-head or grouped-query attention."""

    layer: int
    qkv: Matrix  # gives queries, keys and values, and then the output's gates
    output: Matrix
    tensor: TensorParallel
    query_width: int  # on this rank
    norms: HeadNorms | None
    wide_norms: bool  # they span all heads
    gated: bool
    sinks: Tensor | None

    def __call__(self, kernels: DecoderKernels[Any], x: Tensor, attention: DecoderAttention) -> Tensor:
        qkv = projected = kernels.linear(x, self.qkv)
        norms, width = self.norms, self.query_width
        if self.gated:
            qkv = projected[:, :-width]
        if norms is not None and self.wide_norms:
            keys, values = qkv[:, width:].chunk(2, dim=1)
            queries = self._norm_all_heads(kernels, qkv[:, :width], norms.query_gain, norms.epsilon)
            keys = self._norm_all_heads(kernels, keys, norms.key_gain, norms.epsilon)
            qkv, norms = torch.cat([queries, keys, values], dim=1), None
        mixed = attention.attend_heads(self.layer, qkv, norms, self.sinks)
        if self.gated:
            mixed = kernels.activate(projected[:, -width:], mixed, SIGMOID)
        return kernels.linear(self.tensor.widen(mixed), self.output)

    def _norm_all_heads(
        self, kernels: DecoderKernels[Any], own: Tensor, gain: Tensor, epsilon: float
    ) -> Tensor:
        group, width = self.tensor.group, own.shape[1]
        if width == len(gain):
            return kernels.norm(own, gain, epsilon)
        copies = group.size * width // len(gain)  # neighbours may hold the same key head
        whole = group.gather(own)[::copies].movedim(0, 1).flatten(1)
        return kernels.norm(whole, gain, epsilon).narrow(1, group.index // copies * width, width)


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
class DeltaBlock:
    """Gated DeltaNet."""

    layer: int
    inputs: Matrix  # gives queries, keys and values, and then the output's gates
    gates: Matrix
    weights: DeltaWeights
    gain: Tensor
    epsilon: float
    output: Matrix
    tensor: TensorParallel

    def __call__(self, kernels: DecoderKernels[Any], x: Tensor, attention: DecoderAttention) -> Tensor:
        width = len(self.weights.log_rates) * len(self.gain)
        # The small product first, so that a GPU fetches the large one's weights meanwhile.
        gates, projected = kernels.linear(x, self.gates), kernels.linear(x, self.inputs)
        mixed = attention.apply_delta_rule(self.layer, projected[:, :-width], gates, self.weights)
        gated = kernels.gated_norm(projected[:, -width:], mixed, self.gain, self.epsilon)
        return kernels.linear(self.tensor.widen(gated), self.output)
