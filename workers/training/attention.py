"""Attention over a packed batch, as operators: the server's backend, with a cache that lasts for one call.

`positions` is on the host, and counts each sequence's rows from 0. `rotary` is the bits of the fp32 table.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.attention.base import (
    AttentionShape,
    Capacity,
    DeltaShape,
    DeltaWeights,
    HeadNorms,
    Ints,
    LatentWeights,
    PagedAttention,
    StateLayout,
    StepLayout,
)
from samebits.kernels.attention.groups import CacheGroups
from samebits.kernels.attention.hybrid import KeyLayer, LayerKind
from samebits.kernels.backends.selector import select
from samebits.kernels.backends.table import DELTA_RULES
from samebits.workers.training import attention_gradients, delta_gradients
from samebits.workers.training.registration import kernels_for, operator


def _lengths(positions: Tensor) -> Ints:
    return np.diff(np.flatnonzero(positions.cpu().numpy() == 0), append=len(positions)).astype(np.int32)


def _begin(x: Tensor, shape: AttentionShape, rotary: Tensor, positions: Tensor) -> PagedAttention:
    """A backend that is ready to prefill every sequence in one step."""
    selection = select(shape, x.device.type, invariant=True, name=None, block_size=None)
    counts = _lengths(positions)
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


def _like_heads(qkv: Tensor, *arguments: Any) -> Tensor:
    heads, kv_heads = arguments[-4:-2]
    return qkv.new_empty(qkv.shape[0], qkv.shape[1] // (heads + 2 * kv_heads) * heads)


@operator(_like_heads, attention_gradients.attend_heads)
def attend_heads(
    qkv: Tensor,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    sinks: Tensor | None,
    rotary: Tensor,
    positions: Tensor,
    epsilon: float,
    scale: float,
    heads: int,
    kv_heads: int,
    window: int,
    value_norm: bool,
) -> Tensor:
    size = qkv.shape[1] // (heads + 2 * kv_heads)
    shape = AttentionShape(1, heads, kv_heads, size, scale, 0, window, sinks is not None, value_norm)
    backend = _begin(qkv, shape, rotary, positions)
    norms = None if query_gain is None or key_gain is None else HeadNorms(query_gain, key_gain, epsilon)
    return _show_faults(backend.attend_heads(0, qkv, norms, sinks), backend.faults, positions)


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


def _like_mixed(qkv: Tensor, *arguments: Any) -> Tensor:
    *_, key_heads, key_size = arguments
    return qkv.new_empty(qkv.shape[0], qkv.shape[1] - 2 * key_heads * key_size)


@operator(_like_mixed, delta_gradients.delta_rule)
def delta_rule(
    qkv: Tensor,
    gates: Tensor,
    taps: Tensor,
    log_rates: Tensor,
    step_biases: Tensor,
    positions: Tensor,
    key_heads: int,
    key_size: int,
) -> Tensor:
    heads, channels, counts = len(log_rates), qkv.shape[1], _lengths(positions)
    value_size = (channels - 2 * key_heads * key_size) // heads
    shape = DeltaShape(key_heads, heads, key_size, value_size, len(taps) // channels)
    capacity = Capacity(len(qkv), len(counts), int(counts.max()), 1, CacheGroups(state_blocks=1))
    rule = DELTA_RULES[qkv.device.type](shape, capacity, qkv.new_zeros(len(qkv), dtype=torch.int32))
    # No state is read or stored, so all sequences can have one block.
    rule.cache, zeros = qkv.new_empty(1, key_heads * rule.record.size), np.zeros_like(counts)
    rule.begin(StepLayout(zeros, counts, counts, zeros, zeros), StateLayout(zeros[:, None], zeros, zeros))
    mixed = rule.apply(0, qkv, gates, DeltaWeights(taps, log_rates, step_biases))
    return _show_faults(mixed, rule.faults, positions)


class PackedAttention:
    """DecoderAttention with gradients."""

    faults = None  # they show as NaN

    def __init__(self, kinds: Sequence[LayerKind], rotaries: Sequence[Tensor], positions: Tensor) -> None:
        self._kinds, self._rotaries, self._positions = kinds, rotaries, positions
        # Each layer's keys and values before their norms, and its keys' gain, for the layers that read them.
        self.keys: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def shape(self) -> AttentionShape:
        return cast(KeyLayer, self._kinds[0]).shape

    def attend_heads(self, layer: int, qkv: Tensor, norms: HeadNorms | None, sinks: Tensor | None) -> Tensor:
        shape, rotary, source = cast(KeyLayer, self._kinds[layer])
        query_gain, key_gain, epsilon = (None, None, 0.0) if norms is None else norms
        if source is not None:
            keys, key_gain = self.keys[source]
            qkv = torch.cat([qkv, keys], dim=1)
        elif key_gain is not None:
            self.keys[layer] = qkv[:, shape.heads * shape.head_size :], key_gain
        return attend_heads(
            *(qkv, query_gain, key_gain, sinks, self._rotaries[rotary], self._positions),
            *(epsilon, shape.scale, shape.heads, shape.kv_heads, shape.window, shape.value_norm),
        )

    def attend_latents(self, layer: int, queries: Tensor, latents: Tensor, weights: LatentWeights) -> Tensor:
        ups, places = (weights.key_up.values, weights.value_up.values), (self._rotaries[0], self._positions)
        return attend_latents(
            queries, latents, weights.gain, *ups, *places, weights.epsilon, self.shape.scale
        )

    def apply_delta_rule(self, layer: int, qkv: Tensor, gates: Tensor, weights: DeltaWeights) -> Tensor:
        shape = cast(DeltaShape, self._kinds[layer])
        return delta_rule(qkv, gates, *weights, self._positions, shape.key_heads, shape.key_size)
