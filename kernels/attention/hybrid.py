"""Several kinds of layer over one pool of blocks.

A block is one run of memory. It holds some positions of each layer of a group, or part of a recurrent state.
Each kind of attention gets an ordinary backend, whose cache is a strided view of the pool.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.arithmetic import DELTA_SPAN
from samebits.kernels.attention.base import (
    AttentionShape,
    Capacity,
    DeltaShape,
    DeltaWeights,
    HeadNorms,
    PagedAttention,
    StateLayout,
    StepLayout,
)
from samebits.kernels.attention.delta import DeltaRule, Record
from samebits.kernels.attention.groups import CacheGroups
from samebits.kernels.interface import KernelSet

_COPIED_AT_ONCE = 64  # blocks, which pass through a temporary


class KeyLayer(NamedTuple):
    shape: AttentionShape  # of this layer alone
    rotary: int  # which of the model's tables
    source: int | None = None  # the earlier layer whose keys and values it reads, if it has none


LayerKind = KeyLayer | DeltaShape


class _Run(NamedTuple):
    """Layers of one kind that lie side by side in a group's blocks."""

    kind: KeyLayer
    group: int
    offset: int
    layers: list[int]


@dataclass(frozen=True)
class BlockPlan:
    """Where each layer lies in a block. Sizes count 16-bit elements."""

    layers: Sequence[LayerKind]
    elements: int
    runs: list[_Run]
    groups: CacheGroups

    @staticmethod
    def of(layers: Sequence[LayerKind], block_size: int) -> "BlockPlan":
        """A block just holds the layers that keep all keys, since those take most of the memory."""
        owners = {i: k for i, k in enumerate(layers) if isinstance(k, KeyLayer) and k.source is None}
        records = [Record(**vars(kind)) for kind in layers if isinstance(kind, DeltaShape)]
        sizes = {
            kind: 2 * block_size * kind.shape.kv_heads * kind.shape.head_size for kind in owners.values()
        }
        by_window: Counter[int] = Counter()
        for kind in owners.values():
            by_window[kind.shape.window] += sizes[kind]
        unit = math.lcm(*sizes.values())
        least = max([by_window[min(by_window)], *(record.size for record in records)])
        elements = -(-least // unit) * unit

        runs: list[_Run] = []
        windows: list[int] = []
        used = 0
        for kind in sorted(sizes, key=lambda each: each.shape.window):
            for layer in (layer for layer, its in owners.items() if its == kind):
                if windows[-1:] != [kind.shape.window] or used + sizes[kind] > elements:
                    windows.append(kind.shape.window)
                    used = 0
                if not used or runs[-1].kind != kind:
                    runs.append(_Run(kind, len(windows) - 1, used, []))
                runs[-1].layers.append(layer)
                used += sizes[kind]
        groups = CacheGroups(tuple(windows))
        if records:
            blocks = -(-len(records) * records[0].key_heads // (elements // records[0].size))
            groups = replace(groups, state_blocks=blocks, state_lag=records[0].lag)
        return BlockPlan(layers, elements, runs, groups)


class HybridAttention(PagedAttention):
    def __init__(
        self,
        kernels: KernelSet[Any],
        plan: BlockPlan,
        capacity: Capacity,
        rotaries: Sequence[Tensor],
        build: Callable[[KernelSet[Any], AttentionShape, Capacity, Tensor], PagedAttention],
        delta_rule: Callable[[DeltaShape, Capacity, Tensor], DeltaRule],
    ) -> None:
        rotaries = [table.to(kernels.device) for table in rotaries]
        super().__init__(kernels, plan.runs[0].kind.shape, capacity, rotaries[0])
        self._plan = plan
        self._backends: list[PagedAttention] = []
        self._places: dict[int, tuple[PagedAttention, int]] = {}
        for kind, _, _, layers in plan.runs:
            backend = build(kernels, replace(kind.shape, layers=len(layers)), capacity, rotaries[kind.rotary])
            backend.faults = self.faults
            self._backends.append(backend)
            self._places |= {layer: (backend, index) for index, layer in enumerate(layers)}
        self._delta: DeltaRule | None = None
        self._delta_layers: dict[int, int] = {}
        for layer, each in enumerate(plan.layers):
            if isinstance(each, DeltaShape):
                self._delta = self._delta or delta_rule(each, capacity, self.faults)
                self._delta_layers[layer] = len(self._delta_layers)
            elif each.source is not None:
                self._places[layer] = self._places[each.source]
        self._sources: dict[int, int] = {}  # of the copies that wait, by target

    def cache_shape(self, blocks: int) -> tuple[int, ...]:
        """Of all layers."""
        return blocks, self._plan.elements

    @property
    def block_bytes(self) -> int:
        return self._plan.elements * torch.bfloat16.itemsize

    def allocate(self, blocks: int) -> None:
        holders: list[PagedAttention | DeltaRule] = [*self._backends, *filter(None, [self._delta])]
        for holder in (self, *holders):  # or the old cache would outlive the making of the new one
            holder.cache = torch.empty(0)
        self.cache = torch.zeros(self.cache_shape(blocks), dtype=torch.bfloat16, device=self.device)
        self._held_a_state = np.zeros(blocks, np.bool_)
        for backend, run in zip(self._backends, self._plan.runs, strict=True):
            size, count = math.prod(backend.cache_shape(1)), (blocks - 1) * self._stride(backend) + 1
            first = self.cache.view(-1)[run.offset :][: count * size].view(backend.cache_shape(count))
            backend.cache = first.as_strided((len(run.layers), *first.shape), (size, *first.stride()))
        if self._delta:
            self._delta.cache = self.cache

    def _stride(self, backend: PagedAttention) -> int:
        """How many of a backend's own blocks one of the pool's counts for."""
        return self._plan.elements // math.prod(backend.cache_shape(1))

    def copy_block(self, source: int, target: int) -> None:
        """A state has dozens of blocks, so copies wait for `begin` and go together."""
        self._sources[target] = self._sources.get(source, source)
        if len(self._sources) == _COPIED_AT_ONCE:
            self._copy_blocks()

    def _copy_blocks(self) -> None:
        targets, sources = list(self._sources), list(self._sources.values())
        self._sources = {}
        self._held_a_state[targets] = self._held_a_state[sources]
        self.cache.index_copy_(0, self._indexes(targets), self.cache.index_select(0, self._indexes(sources)))

    def _indexes(self, blocks: list[int]) -> Tensor:
        on_host = torch.tensor(blocks, dtype=torch.int64, pin_memory=self.device.type == "cuda")
        return on_host.to(self.device, non_blocking=True)

    def begin(self, layout: StepLayout, rows: int) -> Hashable | None:
        if self._sources:
            self._copy_blocks()
        tables = [layout.blocks, *(layout.more_blocks or [layout.blocks] * len(self._plan.groups.windows))]
        keys = []
        if self._delta:
            # Read as keys, what a state has left may be NaN, and attention counts on a finite cache.
            for table in tables:
                if len(stale := table[self._held_a_state[table]]):
                    self.cache.index_fill_(0, self._indexes(stale.tolist()), 0)
                    self._held_a_state[stale] = False
            states = layout.states or self._made_up_states(layout)
            self._held_a_state[states.blocks] = True
            keys.append(self._delta.begin(layout, states))
        for backend, run in zip(self._backends, self._plan.runs, strict=True):
            backend.general = self.general
            blocks = np.maximum(tables[run.group], 0) * self._stride(backend)  # NO_BLOCK is never read
            # A backend's last layer need not be the model's.
            keys.append(backend.begin(replace(layout, blocks=blocks, last_rows_only=False), rows))
        return None if None in keys else tuple(keys)

    def _made_up_states(self, layout: StepLayout) -> StateLayout:
        blocks = np.zeros((len(layout.starts), self._plan.groups.state_blocks), np.int32)
        before, after = (at - at % DELTA_SPAN for at in (layout.starts, layout.starts + layout.counts - 1))
        return StateLayout(blocks, before, after)

    def attend_heads(self, layer: int, qkv: Tensor, norms: HeadNorms | None, sinks: Tensor | None) -> Tensor:
        backend, index = self._places[layer]
        return backend.attend_heads(index, qkv, norms, sinks)

    def apply_delta_rule(self, layer: int, qkv: Tensor, gates: Tensor, weights: DeltaWeights) -> Tensor:
        assert self._delta is not None
        return self._delta.apply(self._delta_layers[layer], qkv, gates, weights)
