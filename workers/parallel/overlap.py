"""A large step in two halves of its rows, so that one computes while the other's gather is on the link.

Each half runs the ordinary forward pass as a coroutine, and gives way once it has started a gather. Only
attention looks across rows, so the halves meet there. On a GPU each half has its own stream, since a narrow
product has too few tiles to fill the processors alone.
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


class _Streams:
    """The current stream for the first half, and `second` for the other."""

    def __init__(self, second: torch.Stream) -> None:
        self.both = torch.accelerator.current_stream(second.device_index), second

    def enter(self, half: int) -> None:
        torch.accelerator.set_stream(self.both[half])

    def let(self, half: int) -> None:
        """Let one half use what the other has computed so far."""
        self.both[half].wait_stream(self.both[1 - half])


class _NoStreams:
    def enter(self, half: int) -> None:
        pass

    let = enter


class Overlap:
    def __init__(self) -> None:
        self._second: torch.Stream | None = None
        self.give_way: Callable[[], None] | None = None  # set while the halves run

    def run(self, layers: Layers, attention: DecoderAttention, x: Tensor, more: Tensor | None) -> Tensor:
        """`layers(attention, x, more)`. Every rank takes the same turns, so their collectives match."""
        from greenlet import getcurrent, greenlet  # a rank that is alone does without it

        give_way = self.give_way = getcurrent().switch
        if x.is_cuda and self._second is None:
            self._second = torch.Stream(x.device)
        streams = _NoStreams() if self._second is None else _Streams(self._second)
        meeting = _JointAttention(attention, give_way, streams)
        inputs = zip(x.chunk(2), (None, None) if more is None else more.chunk(2), strict=True)
        halves = [greenlet(partial(layers, meeting, *each)) for each in inputs]
        streams.let(1)
        try:
            while not halves[1].dead:
                outputs = []
                for number, half in enumerate(halves):
                    streams.enter(number)
                    outputs.append(half.switch())
        finally:
            self.give_way = None
            streams.enter(0)
            streams.let(0)
        return torch.cat(outputs)


class _JointAttention:
    """Waits for the inputs of both halves, attends once, and gives each its rows."""

    def __init__(
        self, attention: DecoderAttention, give_way: Callable[[], None], streams: _Streams | _NoStreams
    ) -> None:
        self.shape, self.faults = attention.shape, attention.faults
        self._attention, self._give_way, self._streams = attention, give_way, streams
        self._inputs: list[tuple[Tensor, ...]] = []
        # Kept until the next meeting: only then has the second stream surely read them.
        self._outputs: tuple[Tensor, ...] = ()

    def attend_heads(self, layer: int, qkv: Tensor, norms: HeadNorms | None, sinks: Tensor | None) -> Tensor:
        return self._jointly(partial(self._attention.attend_heads, layer, norms=norms, sinks=sinks), qkv)

    def attend_latents(self, layer: int, queries: Tensor, latents: Tensor, weights: LatentWeights) -> Tensor:
        attend = partial(self._attention.attend_latents, layer, weights=weights)
        return self._jointly(attend, queries, latents)

    def apply_delta_rule(self, layer: int, qkv: Tensor, gates: Tensor, weights: DeltaWeights) -> Tensor:
        return self._jointly(partial(self._attention.apply_delta_rule, layer, weights=weights), qkv, gates)

    def _jointly(self, attend: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        second = bool(self._inputs)
        self._inputs.append(inputs)
        self._give_way()
        if second:
            return self._outputs[1]
        self._streams.let(0)
        whole = map(torch.cat, zip(*self._inputs, strict=True))
        self._inputs, self._outputs = [], ()
        self._outputs = attend(*whole).chunk(2)
        self._streams.let(1)
        return self._outputs[0]
