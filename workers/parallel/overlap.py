"""A large step in two halves of its rows, so that one computes while the other's gather is on the link.

Each half runs the ordinary forward pass as a coroutine, and gives way once it has started a gather. Only
attention looks across rows, so the halves meet there.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, bfloat16

from samebits.kernels.attention.base import DecoderAttention, DeltaWeights, HeadNorms, LatentWeights

# Of a step's hidden states. Below this, launching each kernel twice would cost the host more than it saves.
SPLIT_ABOVE_BYTES = 32 << 20

Layers = Callable[[DecoderAttention, Tensor, Tensor | None], Tensor]


def splits(rows: int, hidden_size: int) -> bool:
    return rows > 1 and rows * hidden_size * bfloat16.itemsize > SPLIT_ABOVE_BYTES


class Overlap:
    def __init__(self) -> None:
        self.give_way: Callable[[], None] | None = None  # set while the halves run

    def run(self, layers: Layers, attention: DecoderAttention, x: Tensor, more: Tensor | None) -> Tensor:
        """`layers(attention, x, more)`. Every rank takes the same turns, so their collectives match."""
        from greenlet import getcurrent, greenlet  # a rank that is alone does without it

        give_way = self.give_way = getcurrent().switch
        meeting = _JointAttention(attention, give_way)
        inputs = zip(x.chunk(2), (None, None) if more is None else more.chunk(2), strict=True)
        halves = [greenlet(partial(layers, meeting, *each)) for each in inputs]
        try:
            while True:
                outputs = [half.switch() for half in halves]
                if all(half.dead for half in halves):
                    return torch.cat(outputs)
        finally:
            self.give_way = None


class _JointAttention:
    """Waits for the inputs of both halves, attends once, and gives each its rows."""

    def __init__(self, attention: DecoderAttention, give_way: Callable[[], None]) -> None:
        self.shape, self.faults = attention.shape, attention.faults
        self._attention, self._give_way = attention, give_way
        self._inputs: list[tuple[Tensor, ...]] = []
        self._outputs: list[Tensor] = []

    def attend_heads(self, layer: int, qkv: Tensor, norms: HeadNorms | None, sinks: Tensor | None) -> Tensor:
        return self._jointly(partial(self._attention.attend_heads, layer, norms=norms, sinks=sinks), qkv)

    def attend_latents(self, layer: int, queries: Tensor, latents: Tensor, weights: LatentWeights) -> Tensor:
        attend = partial(self._attention.attend_latents, layer, weights=weights)
        return self._jointly(attend, queries, latents)

    def apply_delta_rule(self, layer: int, qkv: Tensor, gates: Tensor, weights: DeltaWeights) -> Tensor:
        return self._jointly(partial(self._attention.apply_delta_rule, layer, weights=weights), qkv, gates)

    def _jointly(self, attend: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        self._inputs.append(inputs)
        self._give_way()
        if not self._outputs:
            whole = map(torch.cat, zip(*self._inputs, strict=True))
            self._inputs, self._outputs = [], list(attend(*whole).chunk(2))
        return self._outputs.pop(0)
