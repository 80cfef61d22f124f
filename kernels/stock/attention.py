"""Paged attention from stock torch, for a CPU without invariance."""

from abc import abstractmethod
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from samebits.kernels.arithmetic import LN_2
from samebits.kernels.attention.base import (
    HeadAttention,
    HeadNorms,
    Ints,
    LatentAttention,
    PagedAttention,
    StepLayout,
)
from samebits.kernels.attention.looped import Context, Decode

# Bounds the memory of one padded batch of decodes.
_PADDED_KEYS = 1 << 16


class _Span(NamedTuple):
    rows: slice
    slots: Tensor  # of the sequence's keys, up to its last row's


def _slots(blocks: Ints, length: int, block_size: int) -> Tensor:
    return (torch.tensor(blocks)[:, None] * block_size + torch.arange(block_size)).flatten()[:length]


def _causal(
    queries: Tensor, keys: Tensor, values: Tensor, window: int = 0, sinks: Tensor | None = None
) -> Tensor:
    """Attention over [positions, heads, size], for scaled queries that sit at the last positions."""
    first = len(keys) - len(queries)
    visible = torch.ones(len(queries), len(keys), dtype=torch.bool).tril(first)
    if window:
        # What lies before the window is anything, since its blocks have been freed.
        skipped = max(first - window + 1, 0)
        visible, keys, values = (
            visible.triu(first - window + 1)[:, skipped:],
            keys[skipped:],
            values[skipped:],
        )
    if sinks is not None:  # a key of zeros, whose score comes from the mask
        keys, values = (functional.pad(part, (0, 0, 0, 0, 0, 1)) for part in (keys, values))
        masks = torch.where(visible, 0.0, -torch.inf).expand(len(sinks), -1, -1)
        visible = torch.cat([masks, sinks.float()[:, None, None].expand(-1, len(queries), 1)], dim=-1)
    queries, keys, values = (part.float().transpose(0, 1)[None] for part in (queries, keys, values))
    mixed = functional.scaled_dot_product_attention(
        queries, keys, values, visible, scale=LN_2, enable_gqa=True
    )
    return mixed[0].transpose(0, 1)


def turned(x: Tensor, angles: Tensor) -> Tensor:
    """[rows, heads, size] by [rows, 2, pairs]."""
    (cos, sin), pairs = angles.chunk(2, dim=1), angles.shape[-1]
    low, high, rest = x.split_with_sizes([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def _rms(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(x.float(), gain.shape, gain.float(), epsilon)


class _Storing(PagedAttention):
    """Turns and stores a step's rows, on either device. `begin` says where they go."""

    positions: Tensor
    slots: Tensor  # int64; rows past its end are not stored

    def turn(self, x: Tensor, *, queries: bool = False) -> Tensor:
        """Rotate [rows, heads, head_size], into fp32."""
        angles = self.rotary.index_select(0, self.positions)
        return turned(x, angles[:, -2:] if queries else angles[:, :2])

    def write(self, layer: int, entries: Tensor) -> None:
        entries = entries[: len(self.slots)].bfloat16()
        self.faults[: len(entries)] |= ~entries.isfinite().flatten(1).all(1)
        self.cache[layer].flatten(0, 1).index_copy_(0, self.slots, entries.nan_to_num(0, 0, 0))


class _BySequence(_Storing):
    spans: list[_Span]

    def begin(self, layout: StepLayout, rows: int) -> Hashable | None:
        block_size = self.capacity.block_size
        positions, slots = layout.locate_tokens(block_size)
        self.positions = functional.pad(torch.from_numpy(positions), (0, rows - len(positions)))
        self.slots = torch.from_numpy(slots).long()
        self.faults.zero_()
        self.spans = []
        for index, first in enumerate(layout.first_rows):
            start, count = layout.starts[index], layout.counts[index]
            blocks = layout.blocks[layout.block_offsets[index] : layout.block_offsets[index + 1]]
            self.spans.append(_Span(slice(first, first + count), _slots(blocks, start + count, block_size)))
        return None


class StockHeads(_Storing, HeadAttention):
    """All of head attention but the mixing, which FlashInfer does on a GPU. A slot is keys, then values."""

    def cache_shape(self, blocks: int) -> tuple[int, ...]:
        return (blocks, self.capacity.block_size, 2, self.shape.kv_heads, self.shape.head_size)

    def attend(
        self, layer: int, qkv: Tensor, norms: HeadNorms | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        shape = self.shape
        heads = torch.unflatten(qkv, 1, (-1, shape.head_size))
        queries, keys, values = heads.tensor_split([shape.heads, shape.heads + shape.kv_heads], dim=1)
        if norms is not None:
            queries = _rms(queries, norms.query_gain, norms.epsilon)
            keys = _rms(keys, norms.key_gain, norms.epsilon)
            if shape.value_norm:
                values = functional.rms_norm(values, [shape.head_size], eps=norms.epsilon)
        if self.has_keys(qkv):
            self.write(layer, torch.stack([self.turn(keys).bfloat16(), values], dim=1))
        queries = (self.turn(queries, queries=True) * shape.query_scale).bfloat16()
        return self.mix(layer, queries, sinks).flatten(1)

    @abstractmethod
    def mix(self, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        """Attend over the cache with [rows, heads, head_size] queries that are already scaled."""


class StockAttention(_BySequence, StockHeads):
    def mix(self, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        mixed, cache = torch.zeros_like(queries), self.cache[layer].flatten(0, 1)
        for rows, slots in self.spans:
            keys, values = cache[slots].unbind(1)
            mixed[rows] = _causal(queries[rows], keys, values, self.shape.window, sinks)
        return mixed


class StockLatentAttention(_BySequence, LatentAttention):
    def store(self, layer: int, turning: Tensor, latents: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        latent, key = latents.split_with_sizes([self.shape.latent_size, self.shape.head_size], dim=-1)
        self.write(layer, torch.cat([_rms(latent, gain, epsilon), self.turn(key[:, None])[:, 0]], dim=-1))
        return (self.turn(turning) * self.shape.query_scale).bfloat16()

    def mix(self, layer: int, absorbed: Tensor, turned: Tensor) -> Tensor:
        mixed, cache = absorbed.new_zeros(absorbed.shape), self.cache[layer].flatten(0, 1)
        queries = torch.cat([absorbed, turned], dim=-1)
        for rows, slots in self.spans:
            keys = cache[slots][:, None]
            mixed[rows] = _causal(queries[rows], keys, keys[..., : self.shape.latent_size])
        return mixed


def plan_latent_decode(block_size: int, calls: list[list[Context]]) -> list[Decode]:
    """The stock MLA decode kernel. It pads every context to the longest, so its sums follow the batch."""
    slots = ([_slots(blocks, length, block_size) for blocks, length in contexts] for contexts in calls)
    return [partial(_decode_padded, pad_sequence(some, batch_first=True, padding_value=-1)) for some in slots]


def _decode_padded(slots: Tensor, absorbed: Tensor, turned: Tensor, cache: Tensor) -> Tensor:
    batch = max(1, _PADDED_KEYS // slots.shape[1])
    queries = torch.cat([absorbed, turned], dim=-1).float() * LN_2
    mixed = []
    for some_slots, some_queries in zip(torch.split(slots, batch), torch.split(queries, batch), strict=True):
        keys = cache.flatten(0, 1)[some_slots].float()
        scores = (some_queries @ keys.mT).masked_fill(some_slots[:, None] < 0, -torch.inf)
        mixed.append(scores.softmax(-1) @ keys[..., : absorbed.shape[-1]])
    return torch.cat(mixed).bfloat16()
