"""Batch invariance for an MLA decode kernel that lacks it: give the kernel one token at a time.

A token then gets the same call in every batch. Its bits still differ from those of prefill, so which of the
two computes a position depends only on whether it lies in the prompt, never on how it was scheduled.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.kernels.attention.base import Ints, LatentAttention, StepLayout


class Context(NamedTuple):
    """The keys that one query attends to."""

    blocks: Ints
    length: int


# `LatentAttention.mix` for one query a context: from (absorbed, turned, a layer's cache) to mixed latents.
Decode = Callable[[Tensor, Tensor, Tensor], Tensor]
# From the contexts of each call of a step, the calls that every layer then makes.
PlanDecode = Callable[[list[list[Context]]], list[Decode]]

# Keeps a batched call within the fixed tables of FlashInfer's planner.
_LARGEST_CALL = 4096


def _generated(layout: StepLayout, block_size: int) -> dict[int, Context]:
    """The context of each row that lies past its prompt."""
    contexts = {}
    columns = (layout.first_rows, layout.starts, layout.counts, layout.prompt_lengths, layout.block_offsets)
    for row, start, count, prompt_length, offset in zip(*(part.tolist() for part in columns), strict=False):
        for position in range(max(start, prompt_length), start + count):
            blocks = layout.blocks[offset : offset + position // block_size + 1]
            contexts[row + position - start] = Context(blocks, position + 1)
    return contexts


class LoopedLatentAttention(LatentAttention):
    """`prefill` keeps the cache and attends for prompt positions. Without `loop`, the rest is batched."""

    def __init__(self, prefill: LatentAttention, plan: PlanDecode, *, loop: bool) -> None:
        super().__init__(prefill.kernels, prefill.shape, prefill.capacity, prefill.rotary)
        self.faults = prefill.faults
        self._prefill = prefill
        self._plan = plan
        self._call_size = 1 if loop else _LARGEST_CALL

    def allocate(self, blocks: int) -> None:
        self.cache = torch.empty(0)  # or the old cache would outlive the making of the new one
        self._prefill.allocate(blocks)
        self.cache = self._prefill.cache

    def begin(self, layout: StepLayout, rows: int) -> Hashable | None:
        self._prefill.begin(layout, rows)
        generated = _generated(layout, self.capacity.block_size)
        contexts = list(generated.values())
        self._has_prompt_rows = len(contexts) < layout.counts.sum()
        self._generated_rows = torch.tensor(list(generated), dtype=torch.int64).to(
            self.device, non_blocking=True
        )
        firsts = range(0, len(contexts), self._call_size)
        self._calls = self._plan([contexts[first : first + self._call_size] for first in firsts])
        return None

    def store(self, layer: int, turning: Tensor, latents: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        return self._prefill.store(layer, turning, latents, gain, epsilon)

    def mix(self, layer: int, absorbed: Tensor, turned: Tensor) -> Tensor:
        if self._has_prompt_rows:
            mixed = self._prefill.mix(layer, absorbed, turned)
        else:
            mixed = absorbed.new_zeros(absorbed.shape)
        if self._calls:
            rows, cache = self._generated_rows, self.cache[layer]
            queries = (torch.split(part[rows].contiguous(), self._call_size) for part in (absorbed, turned))
            calls = zip(self._calls, *queries, strict=True)
            mixed[rows] = torch.cat([decode(plain, turning, cache) for decode, plain, turning in calls])
        return mixed
