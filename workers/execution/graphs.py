"""CUDA graphs of the forward pass, one for each bucket of rows and each shape of step."""

import gc
from bisect import bisect_left, insort
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.kernels.attention.base import Capacity

# Above the last of these, a step is long enough to hide the cost of launching its kernels one by one.
# The exception is a step in halves: see warmup.py.
_MIXED_BUCKETS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024)
_DECODE_BUCKETS = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 512, 32), *range(512, 1025, 128))


def buckets(capacity: Capacity, *, decoding: bool) -> list[int]:
    """The row counts that steps are padded to. A step is decoding when each of its sequences has one row."""
    sizes, limit = (_DECODE_BUCKETS, capacity.sequences) if decoding else (_MIXED_BUCKETS, capacity.tokens)
    return sorted({min(size, limit) for size in sizes})


class _Graph(NamedTuple):
    replay: Callable[[], None]
    hidden: Tensor
    kept: Tensor | None  # the rows that it gives, if not all


class Graphs:
    """Runs `forward` through a graph where it has one, and eagerly otherwise."""

    def __init__(
        self, forward: Callable[..., Tensor], max_rows: int, device: torch.device, most_kept: int = 0
    ) -> None:
        self.replays = 0
        self._forward = forward
        self._token_ids = torch.zeros(max_rows, dtype=torch.int32, device=device)
        self._most_kept = most_kept
        self._buckets: dict[bool, list[int]] = {False: [], True: []}
        self._graphs: dict[tuple[int, Hashable], _Graph] = {}

    def padded(self, tokens: int, *, decoding: bool) -> int:
        """How many rows a step of this many tokens should have."""
        return self.bucket(tokens, decoding=decoding) or tokens

    def bucket(self, tokens: int, *, decoding: bool) -> int | None:
        """The rows of the smallest graph that holds this many tokens."""
        sizes = self._buckets[decoding]
        index = bisect_left(sizes, tokens)
        return sizes[index] if index < len(sizes) else None

    def forward(self, token_ids: Tensor, key: Hashable | None, rows: Tensor | None = None) -> Tensor:
        """As `Decoder.forward`. The graphs share their memory, so the result lasts until the next call."""
        graph = self._graphs.get((len(token_ids), key))
        if graph is None or (graph.kept is not None and (rows is None or len(rows) > len(graph.kept))):
            return self._forward(token_ids, rows=rows)
        self._token_ids[: len(token_ids)].copy_(token_ids)
        if graph.kept is not None and rows is not None:
            graph.kept[: len(rows)].copy_(rows)
        graph.replay()
        self.replays += 1
        if rows is None:
            return graph.hidden
        return graph.hidden.index_select(0, rows) if graph.kept is None else graph.hidden[: len(rows)]

    def capture(self, rows: int, key: Hashable, *, decoding: bool) -> None:
        """Capture the step that attention has begun. One like it must have run before, to compile.

        Smaller steps are padded to it only if it has the size of a bucket. A larger one gives
        only `most_kept` rows, so that its last MLP can skip the others.
        """
        is_bucket = decoding or rows <= _MIXED_BUCKETS[-1]
        if is_bucket and rows not in self._buckets[decoding]:
            insort(self._buckets[decoding], rows)
        if (rows, key) not in self._graphs:
            kept = None if is_bucket else self._token_ids.new_zeros(self._most_kept)
            step = partial(self._forward, self._token_ids[:rows], rows=kept)
            if self._differs_in_a_graph(decoding):
                step()
            self._graphs[rows, key] = _Graph(*self._record(step), kept)

    def _differs_in_a_graph(self, decoding: bool) -> bool:
        """Whether a step must first run as its graph will. Eagerly, the last MLP may take only some rows."""
        return not decoding

    def free(self) -> None:
        self._buckets = {False: [], True: []}
        self._graphs.clear()
        vars(self).pop("_pool", None)  # torch cannot capture into a pool whose graphs are all gone

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        # Graphs can reuse each other's memory only if they are captured on one stream.
        return torch.cuda.Stream()  # type: ignore[no-untyped-call]

    @cached_property
    def _pool(self) -> "torch.cuda._POOL_HANDLE":
        return torch.cuda.graph_pool_handle()

    def _record(self, step: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        # Not `torch.cuda.graph`, which empties the allocator's caches for every capture.
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        collecting = gc.isenabled()
        gc.disable()  # freeing an older graph or pinned buffer would void the capture
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
                try:
                    hidden = step()
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        torch.cuda.synchronize()
        return graph.replay, hidden
