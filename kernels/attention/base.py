"""Paged causal attention: what every backend takes and gives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.kernels.arithmetic import LOG2_E
from samebits.kernels.attention.groups import ALL_KEYS, CacheGroups
from samebits.kernels.interface import KernelSet, Matrix

Ints = NDArray[np.int32]


@dataclass(frozen=True)
class AttentionShape:
    """One rank's share of some layers' attention."""

    layers: int
    heads: int
    kv_heads: int  # 1 with MLA
    head_size: int  # with MLA, the size of the rotated part alone
    scale: float  # of the scores, before the softmax
    latent_size: int = 0  # above 0 with MLA
    window: int = 0  # how many keys a query sees, its own included, or 0 for all
    sinks: bool = False
    value_norm: bool = False  # an RMSNorm of each value head, with no gain
    shares_pool: bool = False  # with other kinds of layer

    @property
    def uses_mla(self) -> bool:
        return self.latent_size > 0

    @property
    def query_scale(self) -> float:
        """What queries are multiplied by, so that scores come out as exponents of 2."""
        return self.scale * LOG2_E


@dataclass(frozen=True)
class DeltaShape:
    """One rank's share of a Gated DeltaNet layer. Consecutive value heads share a key head."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Queries, then keys, then values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def query_scale(self) -> float:
        return 1 / math.sqrt(self.key_size)


@dataclass(frozen=True)
class Capacity:
    """The largest step that a backend will be given."""

    tokens: int  # padding included
    sequences: int
    length: int
    block_size: int
    groups: CacheGroups = ALL_KEYS

    def most_blocks(self, length: int) -> int:
        return self.groups.most_blocks(length, self.tokens, self.block_size)


class StateLayout(NamedTuple):
    """Each sequence's recurrent state covers the positions before a multiple of DELTA_SPAN."""

    blocks: Ints  # [sequences, blocks of a state]
    before: Ints  # that position, as the step begins
    after: Ints  # and where the step is to leave it


@dataclass(frozen=True)
class StepLayout:
    """Where a step's tokens sit. Each sequence's tokens are consecutive rows, in the order given here."""

    starts: Ints  # the position of each sequence's first token in this step
    counts: Ints  # how many tokens it has in this step, at least 1
    prompt_lengths: Ints
    block_offsets: Ints  # sequence i owns blocks[block_offsets[i] : block_offsets[i + 1]]
    blocks: Ints  # for each sequence, just the blocks that hold positions 0 to start + count - 1
    # For a model with several kinds of layer. A made-up step may leave these out, and then computes nonsense.
    more_blocks: tuple[Ints, ...] = ()  # like `blocks`, for each group after the first
    states: StateLayout | None = None
    # Of the last layer's output, only each sequence's last row is read. The others may be left undefined.
    last_rows_only: bool = False

    @property
    def first_rows(self) -> Ints:
        return np.cumsum(self.counts, dtype=np.int32) - self.counts

    def locate_tokens(self, block_size: int) -> tuple[Ints, Ints]:
        """Each token's position, and its slot in the cache: block * block_size + offset."""
        rows = np.arange(self.counts.sum(), dtype=np.int32)
        positions = rows + np.repeat(self.starts - self.first_rows, self.counts)
        blocks = self.blocks[np.repeat(self.block_offsets[:-1], self.counts) + positions // block_size]
        return positions, (blocks * block_size + positions % block_size).astype(np.int32)


class HeadNorms(NamedTuple):
    """RMSNorm of each query and key head, before the rotation."""

    query_gain: Tensor
    key_gain: Tensor
    epsilon: float


class LatentWeights(NamedTuple):
    """What MLA keeps between its projections and its cache."""

    gain: Tensor  # of the latent's RMSNorm
    epsilon: float
    key_up: Matrix  # [heads, latent size, a query's unrotated size]
    value_up: Matrix  # [heads, a value's size, latent size]


class DeltaWeights(NamedTuple):
    """What Gated DeltaNet has between its projections."""

    taps: Tensor  # [channels * taps], each channel's oldest first
    log_rates: Tensor  # [value heads], as is the next
    step_biases: Tensor


class DecoderAttention(Protocol):
    """Attention as the decoder uses it, with a method for each kind of layer. A trainer has its own."""

    @property
    def shape(self) -> AttentionShape: ...

    @property
    def faults(self) -> Tensor | None:
        """As in PagedAttention, or None if a fault shows as NaN in the output."""

    def attend_heads(self, layer: int, qkv: Tensor, norms: HeadNorms | None, sinks: Tensor | None) -> Tensor:
        """See `HeadAttention.attend`."""

    def attend_latents(self, layer: int, queries: Tensor, latents: Tensor, weights: LatentWeights) -> Tensor:
        """See `LatentAttention.attend`."""

    def apply_delta_rule(self, layer: int, qkv: Tensor, gates: Tensor, weights: DeltaWeights) -> Tensor:
        """See `DeltaRule.apply`."""


class PagedAttention(ABC):
    """Owns the cache of every layer. A step is one `begin`, then one `attend` for each layer.

    `rotary` is fp32 [positions, 2, pairs]: cosines, then sines. Element i of a head turns with element
    i + pairs, and those after the pairs stay. A table of [positions, 4, pairs] has the queries' own last.
    """

    cache: Tensor
    # int32 [capacity.tokens], zeroed by `begin`. A row is set when its key or value was not finite in some
    # layer. Such elements are stored as 0, so that the cache never holds what could harm a later reader.
    faults: Tensor
    # While set, all steps that only decode so many rows have one graph, whatever their sequences share.
    general = False

    def __init__(
        self, kernels: KernelSet[Any], shape: AttentionShape, capacity: Capacity, rotary: Tensor
    ) -> None:
        self.kernels = kernels
        self.device = kernels.device
        self.shape = shape
        self.capacity = capacity
        self.rotary = rotary.to(self.device)
        self.faults = torch.zeros(capacity.tokens, dtype=torch.int32, device=self.device)

    @abstractmethod
    def cache_shape(self, blocks: int) -> tuple[int, ...]:
        """The shape of one layer's bf16 cache, with the blocks first."""

    @property
    def block_bytes(self) -> int:
        """The memory that one block takes over all layers."""
        return self.shape.layers * math.prod(self.cache_shape(1)) * torch.bfloat16.itemsize

    def allocate(self, blocks: int) -> None:
        """Replace the cache by an empty one. Graphs that were captured before are void."""
        self.cache = torch.empty(0)
        shape = (self.shape.layers, *self.cache_shape(blocks))
        self.cache = torch.zeros(shape, dtype=torch.bfloat16, device=self.device)

    def copy_block(self, source: int, target: int) -> None:
        self.cache[:, target].copy_(self.cache[:, source])

    @abstractmethod
    def begin(self, layout: StepLayout, rows: int) -> Hashable | None:
        """Get ready for a step of `rows` rows. Those past the layout's are padding: they store nothing, and
        their output is undefined. The layout may be empty.

        A CUDA graph of `attend` calls can be replayed after any `begin` with equal `rows` and an equal
        result. None means that this step cannot run in a graph. The graph of a mixed step also serves a step
        that only decodes, or is empty.
        """

    # A backend is built for a model's shape, so it is asked only for the kind that it overrides.
    def attend_heads(self, layer: int, qkv: Tensor, norms: HeadNorms | None, sinks: Tensor | None) -> Tensor:
        raise NotImplementedError

    def attend_latents(self, layer: int, queries: Tensor, latents: Tensor, weights: LatentWeights) -> Tensor:
        raise NotImplementedError

    def apply_delta_rule(self, layer: int, qkv: Tensor, gates: Tensor, weights: DeltaWeights) -> Tensor:
        raise NotImplementedError


class HeadAttention(PagedAttention):
    """Multi-head and grouped-query attention."""

    def attend_heads(self, layer: int, qkv: Tensor, norms: HeadNorms | None, sinks: Tensor | None) -> Tensor:
        return self.attend(layer, qkv, norms, sinks)

    @abstractmethod
    def attend(
        self, layer: int, qkv: Tensor, norms: HeadNorms | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """From [rows, (heads + 2 * kv_heads) * head_size], not yet rotated, to [rows, heads * head_size].

        Given queries alone, it attends over what this step has stored in `layer`. `sinks` is [heads].
        """

    def has_keys(self, qkv: Tensor) -> bool:
        return qkv.shape[1] > self.shape.heads * self.shape.head_size


class LatentAttention(PagedAttention):
    """Multi-head latent attention, in its absorbed form. A slot holds the latent, then the turned key."""

    def cache_shape(self, blocks: int) -> tuple[int, ...]:
        return (blocks, self.capacity.block_size, self.shape.latent_size + self.shape.head_size)

    def attend_latents(self, layer: int, queries: Tensor, latents: Tensor, weights: LatentWeights) -> Tensor:
        return self.attend(layer, queries, latents, weights)

    def attend(self, layer: int, queries: Tensor, latents: Tensor, weights: LatentWeights) -> Tensor:
        """From queries [rows, heads, unrotated size + head_size] and latents [rows, latent_size + head_size]
        to [rows, heads * value size]."""
        plain, turning = queries.split_with_sizes([weights.key_up.columns, self.shape.head_size], dim=-1)
        turned = self.store(layer, turning, latents, weights.gain, weights.epsilon)
        absorbed = self.kernels.head_linear(plain, weights.key_up, self.shape.query_scale)
        return self.kernels.head_linear(self.mix(layer, absorbed, turned), weights.value_up).flatten(1)

    @abstractmethod
    def store(self, layer: int, turning: Tensor, latents: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        """Cache the normed latents and rotated keys. Returns `turning`, rotated, times the query scale."""

    @abstractmethod
    def mix(self, layer: int, absorbed: Tensor, turned: Tensor) -> Tensor:
        """Attend over the cached latents with queries that are already scaled: [rows, heads, latent_size]."""
