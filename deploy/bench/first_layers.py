"""A preset's first layers with made-up steps, for measuring kernels among their neighbours."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from samebits.deploy.bench.command import PRESETS
from samebits.kernels.arithmetic import DELTA_SPAN
from samebits.kernels.attention.base import Capacity, StateLayout, StepLayout
from samebits.kernels.backends.selector import select
from samebits.kernels.cuda.kernels import CudaKernels
from samebits.kernels.cuda.tiles import TOKEN_BUCKETS, Product, Tile
from samebits.workers.models.caches import build_attention, cache_groups
from samebits.workers.models.load import attention_shape, load_model
from samebits.workers.models.spec_reader import read_spec
from samebits.workers.parallel.link import Link
from samebits.workers.parallel.peer_buffers import SymmetricGather
from samebits.workers.parallel.shard import Shard, Share
from samebits.workers.parallel.stand_ins import StandInBuffers, StandIns, StandInTensorParallel

# Enough that the weights come from memory, and not from the L2 cache.
_LAYERS = 4
MOST_DECODED = 256

Run = Callable[[Tile], Tensor]


class TunedKernels(CudaKernels):
    """Uses the `tiles` that it is given, and keeps the products that it has `seen`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.tiles: dict[Product, Tile] = {}
        self.seen: dict[Product, list[Run]] | None = None

    def multiply(self, product: Product, tokens: int, run: Run) -> Tensor:
        if self.seen is not None:
            self.seen.setdefault(product, []).append(run)
        return run(self.tiles[product]) if product in self.tiles else super().multiply(product, tokens, run)

    def watch(self, step: Callable[[], object]) -> dict[Product, list[Run]]:
        seen: dict[Product, list[Run]] = {}
        self.seen = seen
        step()
        self.seen = None
        return seen


class FirstLayers:
    """As rank 0 of so many `ranks` under TP holds them, for sequences of up to `length`."""

    def __init__(
        self, preset: str, device: torch.device, length: int, ranks: int = 1, gather: str = "nccl"
    ) -> None:
        spec = read_spec(PRESETS[preset])
        spec = replace(spec, layers=_LAYERS, layer_specs=spec.layer_specs[:_LAYERS])
        shard, link = Shard(Share(0, ranks)), Link("none", device)
        direct = SymmetricGather(StandInBuffers(ranks, link, device)) if gather == "symm_mem" else None
        tensor = StandInTensorParallel(StandIns(ranks, link), symmetric_gather=direct)
        self.kernels = TunedKernels(device)
        self.kernels.runs_ahead = ranks == 1 or direct is not None
        self.model = load_model(spec, PRESETS[preset], self.kernels, dummy=True, shard=shard, tensor=tensor)
        selection = select(attention_shape(spec, shard), "cuda", True, None, None)
        groups = cache_groups(spec, shard, selection.block_size)
        capacity = Capacity(TOKEN_BUCKETS[-1], MOST_DECODED, length, selection.block_size, groups)
        self.attention = build_attention(spec, shard, selection, self.kernels, capacity)

    def begin(self, sequences: int, count: int, length: int) -> Callable[[], Tensor]:
        """The step that computes the last `count` of `length` positions of each sequence."""
        capacity = self.attention.capacity
        each, groups = -(-length // capacity.block_size), capacity.groups
        keys, of_states = len(groups.windows) * sequences * each, sequences * groups.state_blocks
        self.attention.allocate(keys + of_states)
        self.attention.cache.normal_(std=0.1)
        blocks = np.arange(keys + of_states, dtype=np.int32)
        first, *more = np.split(blocks[:keys], len(groups.windows))
        starts, counts = (np.full(sequences, value, np.int32) for value in (length - count, count))
        before, after = (
            np.maximum(end - 1, 0) // DELTA_SPAN * DELTA_SPAN for end in (starts, starts + counts)
        )
        states = StateLayout(blocks[keys:].reshape(sequences, -1), before, after) if of_states else None
        offsets = np.arange(sequences + 1, dtype=np.int32) * each
        self.attention.begin(
            StepLayout(starts, counts, starts, offsets, first, tuple(more), states), sequences * count
        )
        ids = torch.randint(self.model.spec.vocab_size, (sequences * count,), device=self.kernels.device)
        return partial(self.model.forward, ids.int(), self.attention)
