"""Attention over a packed batch, as operators: the server's backend, with a cache that lasts for one call.

`positions` is on the host, and counts each sequence's rows from 0. `rotary` is the bits of the fp32 table.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.attention.base import (
    AttentionShape,
    Capacity,
    HeadNorms,
    LatentWeights,
    PagedAttention,
    StepLayout,
)
from samebits.kernels.backends.selector import select
from samebits.workers.training import attention_gradients
from samebits.workers.training.registration import kernels_for, operator


def _begin(x: Tensor, shape: AttentionShape, rotary: Tensor, positions: Tensor) -> PagedAttention:
    """A backend that is ready to prefill every sequence in one step."""
    selection = select(shape, x.device.type, invariant=True, name=None, block_size=None)
    counts = np.diff(np.flatnonzero(positions.cpu().numpy() == 0), append=len(x)).astype(np.int32)
    offsets = np.cumsum([0, *-(-counts // selection.block_size)], dtype=np.int32)
    blocks = np.arange(offsets[-1], dtype=np.int32)
    capacity = Capacity(len(x), len(counts), int(counts.max()), selection.block_size)
    backend = selection.build(kernels_for(x), shape, capacity, rotary.view(torch.float32))
    backend.allocate(len(blocks))
    backend.begin(StepLayout(np.zeros_like(counts), counts, counts, offsets, blocks), len(x))
    return backend


def _show_faults(mixed: Tensor, faults: Tensor, positions: Tensor) -> Tensor:
    """NaN from a non-finite key or value to the end of its sequence, where the server fails the request."""
    rows = torch.arange(len(mixed), device=mixed.device)
    last_fault = rows.masked_fill(faults == 0, -1).cummax(0).values
    first_rows = rows - positions.to(mixed.device, non_blocking=True)
    return mixed.masked_fill((last_fault >= first_rows)[:, None], torch.nan)


def _like_heads(qkv: Tensor, *arguments: int) -> Tensor:
    *_, heads, kv_heads = arguments
    return qkv.new_empty(qkv.shape[0], qkv.shape[1] // (heads + 2 * kv_heads) * heads)


@operator(_like_heads, attention_gradients.attend_heads)
def attend_heads(
    qkv: Tensor,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    rotary: Tensor,
    positions: Tensor,
    epsilon: float,
    scale: float,
    heads: int,
    kv_heads: int,
) -> Tensor:
    shape = AttentionShape(1, heads, kv_heads, 2 * rotary.shape[-1], scale)
    backend = _begin(qkv, shape, rotary, positions)
    norms = None if query_gain is None or key_gain is None else HeadNorms(query_gain, key_gain, epsilon)
    return _show_faults(backend.attend_heads(0, qkv, norms), backend.faults, positions)


def _like_values(
    queries: Tensor, latents: Tensor, gain: Tensor, _: Tensor, up: Tensor, *__: object
) -> Tensor:
    return queries.new_empty(queries.shape[0], up.shape[0] * up.shape[1])


@operator(_like_values, attention_gradients.attend_latents)
def attend_latents(
    queries: Tensor,
    latents: Tensor,
    gain: Tensor,
    key_up: Tensor,
    value_up: Tensor,
    rotary: Tensor,
    positions: Tensor,
    epsilon: float,
    scale: float,
) -> Tensor:
    shape = AttentionShape(1, queries.shape[1], 1, 2 * rotary.shape[-1], scale, len(gain))
    kernels = kernels_for(queries)
    weights = LatentWeights(gain, epsilon, kernels.pack(key_up), kernels.pack(value_up))
    backend = _begin(queries, shape, rotary, positions)
    return _show_faults(backend.attend_latents(0, queries, latents, weights), backend.faults, positions)


@dataclass(frozen=True)
class PackedAttention:
    """DecoderAttention with gradients."""

    shape: AttentionShape
    rotary: Tensor
    positions: Tensor
    faults: None = None  # they show as NaN

    def attend_heads(self, layer: int, qkv: Tensor, norms: HeadNorms | None) -> Tensor:
        shape, places = self.shape, (self.rotary, self.positions)
        query_gain, key_gain, epsilon = (None, None, 0.0) if norms is None else norms
        return attend_heads(
            qkv, query_gain, key_gain, *places, epsilon, shape.scale, shape.heads, shape.kv_heads
        )

    def attend_latents(self, layer: int, queries: Tensor, latents: Tensor, weights: LatentWeights) -> Tensor:
        ups, places = (weights.key_up.values, weights.value_up.values), (self.rotary, self.positions)
        return attend_latents(
            queries, latents, weights.gain, *ups, *places, weights.epsilon, self.shape.scale
        )
