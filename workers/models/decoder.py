"""The forward pass of every family and layout, written once against the kernel interface."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from samebits.kernels.attention.base import DecoderAttention
from samebits.kernels.interface import (
    IDENTITY,
    Activation,
    DecoderKernels,
    KernelSet,
    Matrix,
)
from samebits.workers.checkpoints.digest import Digest
from samebits.workers.models.attention_blocks import DeltaBlock, HeadBlock, LatentBlock
from samebits.workers.models.mlp_blocks import Experts, Mixture, Mlp, SpreadExperts, SpreadMixture
from samebits.workers.models.reader import LoadedWeight
from samebits.workers.models.spec import ModelSpec
from samebits.workers.parallel.logits import Logits
from samebits.workers.parallel.overlap import splits
from samebits.workers.parallel.tensor import TensorParallel

_GELU = Activation("gelu")


@dataclass(frozen=True, eq=False)
class Beside:
    """An MLP beside a layer's experts, and the norms of the two outputs."""

    mlp: Mlp
    mlp_gain: Tensor
    experts_gain: Tensor


@dataclass(frozen=True, eq=False)
class PerLayerBlock:
    """Brings in a layer's own embedding of the token. Every rank computes all of it."""

    gate: Matrix
    output: Matrix
    gain: Tensor

    def __call__(self, kernels: DecoderKernels[Any], x: Tensor, embedded: Tensor, epsilon: float) -> Tensor:
        gated = kernels.activate(kernels.linear(x, self.gate), embedded, _GELU)
        return kernels.norm(kernels.linear(gated, self.output), self.gain, epsilon)


def per_layer_inputs(
    kernels: DecoderKernels[Any],
    spec: ModelSpec,
    embedded: Tensor,
    own: Tensor,
    projection: Matrix,
    gain: Tensor,
) -> Tensor:
    """[rows, layers, size], from the two scaled embeddings of each token."""
    projected = kernels.scale(kernels.linear(embedded, projection), 1 / math.sqrt(spec.hidden_size))
    total = kernels.add(kernels.norm_heads(projected, gain, spec.epsilon), own)
    return torch.unflatten(kernels.scale(total, math.sqrt(0.5)), 1, (spec.layers, spec.per_layer_size))


def add_norm(
    kernels: DecoderKernels[Any], spec: ModelSpec, x: Tensor | None, residual: Tensor, gain: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A block's input, and the residual. The add and the norm are fused where there are both."""
    if x is not None and gain is not None:
        return kernels.add_norm(x, residual, gain, spec.epsilon, spec.multipliers.residual)
    if x is not None:
        residual = kernels.add(x, residual, spec.multipliers.residual)
    return _norm(kernels, spec, residual, gain), residual


def _norm(kernels: DecoderKernels[Any], spec: ModelSpec, x: Tensor, gain: Tensor | None) -> Tensor:
    return x if gain is None else kernels.norm(x, gain, spec.epsilon)


def _join_sum(
    kernels: DecoderKernels[Any], spec: ModelSpec, tensor: TensorParallel, own: Tensor, residual: Tensor
) -> Tensor:
    """The new residual, as a gather leaves it."""
    return tensor.join(kernels.add(own, tensor.own_columns(residual), spec.multipliers.residual))


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """A gain is None where the family has no such norm."""

    attention_gain: Tensor | None
    attend: HeadBlock | LatentBlock | DeltaBlock
    attention_output_gain: Tensor | None
    mlp_gain: Tensor | None
    mlp: Mlp | Mixture | SpreadMixture
    beside: Beside | None
    mlp_output_gain: Tensor | None
    per_layer: PerLayerBlock | None
    scale: Tensor | None

    @property
    def _is_plain(self) -> bool:
        """Whether each block's input is normed, and its output goes straight to the residual."""
        extras = self.attention_output_gain, self.beside, self.mlp_output_gain, self.per_layer, self.scale
        return self.attention_gain is not None and all(extra is None for extra in extras)

    def run(
        self,
        kernels: DecoderKernels[Any],
        inputs: tuple[Tensor | None, Tensor, Tensor | None],
        attention: DecoderAttention,
        spec: ModelSpec,
        tensor: TensorParallel,
        rows: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor]:
        """It takes and gives what has yet to be added to the residual, and the residual.

        The third input is the layer's own embedding. With `rows`, only those go on after attention.
        """
        pending, residual, embedded = inputs
        x, residual = add_norm(kernels, spec, pending, residual, self.attention_gain)
        if tensor.in_halves and self._is_plain:
            # Each rank adds its own columns before the gather, so that a norm moves half as many bytes.
            residual = _join_sum(kernels, spec, tensor, self.attend(kernels, x, attention), residual)
            x = _norm(kernels, spec, residual, self.mlp_gain)
            return None, _join_sum(kernels, spec, tensor, self.mlp(kernels, x), residual)
        x = _norm(kernels, spec, tensor.join(self.attend(kernels, x, attention)), self.attention_output_gain)
        x, residual = add_norm(kernels, spec, x, residual, self.mlp_gain)
        if rows is not None:
            x, residual, embedded = x[rows], residual[rows], None if embedded is None else embedded[rows]
        y = self.mlp(kernels, residual if self.beside else x)
        y = y if isinstance(self.mlp, SpreadMixture) else tensor.join(y)
        if self.beside:
            y = _norm(kernels, spec, y, self.beside.experts_gain)  # before the next gather overwrites it
            dense = _norm(kernels, spec, tensor.join(self.beside.mlp(kernels, x)), self.beside.mlp_gain)
            y = kernels.add(y, dense)
        y = _norm(kernels, spec, y, self.mlp_output_gain)
        if self.per_layer and embedded is not None:
            residual = kernels.add(y, residual)
            y = self.per_layer(kernels, residual, embedded, spec.epsilon)
        if self.scale is None:
            return y, residual
        return None, kernels.activate(self.scale[None], kernels.add(y, residual), IDENTITY)


def head_logits(
    kernels: DecoderKernels[Any], hidden: Tensor, head: Matrix, scale: float, cap: float
) -> Tensor:
    logits = kernels.linear(hidden, head, torch.float32)
    # Never a divide: by a scalar, torch divides on a CPU and multiplies by the reciprocal on a GPU.
    logits = logits if scale == 1 else logits.mul_(scale)
    return kernels.softcap(logits, cap) if cap else logits


@dataclass(frozen=True)
class Decoder:
    """The forward pass, on a server's weights and kernels or on a trainer's."""

    spec: ModelSpec
    kernels: DecoderKernels[Any]
    embedding: Matrix
    per_layer: tuple[Matrix, Matrix, Tensor] | None  # the layers' own embeddings, a projection and its gain
    layers: tuple[Layer, ...]
    final_gain: Tensor
    head: Matrix
    tensor: TensorParallel

    def forward(self, token_ids: Tensor, attention: DecoderAttention, rows: Tensor | None = None) -> Tensor:
        """From int32 [rows] to bf16 [rows, hidden], after the final norm. Call `attention.begin` first.

        With `rows`, it gives only those, and spares the others the last layer's MLP where it can.
        """
        kernels, spec, tensor = self.kernels, self.spec, self.tensor
        residual, own = self._embed(self.embedding, token_ids, spec.multipliers.embedding), None
        if self.per_layer:
            own = self._embed(self.per_layer[0], token_ids, math.sqrt(spec.per_layer_size))
            own = per_layer_inputs(kernels, spec, residual, own, *self.per_layer[1:])
        # With EP, the exchange is sized for the whole step.
        kept = None if isinstance(self.layers[-1].mlp, SpreadMixture) else rows
        numbers = range(len(self.layers))
        if tensor.overlap and splits(*residual.shape):
            halved = len(numbers) - (kept is not None)  # the kept rows may lie in either half
            run_half = partial(self._run_half, numbers[:halved])
            residual = tensor.overlap.run(run_half, attention, residual, own).flatten(1)
            numbers = numbers[halved:]
        pending, residual = self._run_layers(numbers, attention, residual, own, kept)
        hidden = add_norm(kernels, spec, pending, residual, self.final_gain)[0]
        if attention.faults is not None:
            tensor.join_faults_(attention.faults, len(token_ids))
        return hidden if rows is kept else hidden[rows]

    def _run_half(
        self, numbers: range, attention: DecoderAttention, residual: Tensor, own: Tensor | None
    ) -> Tensor:
        pending, residual = self._run_layers(numbers, attention, residual, own, None)
        return add_norm(self.kernels, self.spec, pending, residual, None)[1]

    def _run_layers(
        self,
        numbers: range,
        attention: DecoderAttention,
        residual: Tensor,
        own: Tensor | None,
        rows: Tensor | None,
    ) -> tuple[Tensor | None, Tensor]:
        pending = None
        for number in numbers:
            layer, inputs = self.layers[number], (pending, residual, None if own is None else own[:, number])
            kept = rows if layer is self.layers[-1] else None
            pending, residual = layer.run(self.kernels, inputs, attention, self.spec, self.tensor, kept)
        return pending, residual

    def _embed(self, table: Matrix, token_ids: Tensor, factor: float) -> Tensor:
        rows = self.tensor.embed(self.kernels, table, token_ids, self.spec.vocab_size)
        return rows if factor == 1 else self.kernels.scale(rows, factor)

    def logits(self, hidden: Tensor) -> Tensor:
        """fp32 [rows, vocabulary]."""
        return self.tensor.join_logits(self._head(hidden), self.spec.vocab_size)

    def divided_logits(self, hidden: Tensor) -> Logits:
        """Those of the rows that this rank is to sample."""
        return self.tensor.divide_logits(self._head(hidden), self.spec.vocab_size)

    def _head(self, hidden: Tensor) -> Tensor:
        return head_logits(self.kernels, hidden, self.head, self.spec.multipliers.logits, self.spec.logit_cap)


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
