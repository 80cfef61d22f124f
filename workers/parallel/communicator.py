"""Collectives among some ranks. They take tensors of any type and move them as bytes."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from samebits.workers.parallel.peer_buffers import SymmetricScatter

# torch 2.13 renamed it.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


class Communicator:
    """Every rank of a group must make the same calls in the same order. With no `handle`, a rank is alone."""

    def __init__(self, handle: "distributed.ProcessGroup | None" = None, *, invariant: bool = True) -> None:
        self.handle = handle
        self.index, self.size = (0, 1) if handle is None else (handle.rank(), handle.size())
        self._invariant = invariant
        self.scatter: SymmetricScatter | None = None  # if the ranks can write to each other's memory

    def gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]."""
        if self.size == 1:
            return x[None]
        gathered = x.new_empty((self.size, *x.shape))
        _all_gather(_as_bytes(gathered).view(-1), _as_bytes(x.contiguous()).view(-1), self.handle)
        return gathered

    def gather_while(self, x: Tensor, meanwhile: Callable[[], None]) -> Tensor:
        """`gather`. What `meanwhile` queues on the device runs beside it."""
        x, gathered = x.contiguous(), x.new_empty((self.size, *x.shape))
        work = _all_gather(_as_bytes(gathered).view(-1), _as_bytes(x).view(-1), self.handle, async_op=True)
        meanwhile()
        work.wait()
        return gathered

    def all_to_all(self, x: Tensor, sent: list[int] | None = None, due: list[int] | None = None) -> Tensor:
        """Send rank i the next `sent[i]` rows of `x` and get `due[i]` from it. By default, equally many."""
        received = x.new_empty((len(x) if due is None else sum(due), *x.shape[1:]))
        distributed.all_to_all_single(_as_bytes(received), _as_bytes(x.contiguous()), due, sent, self.handle)
        return received

    def add_(self, x: Tensor) -> Tensor:
        """Replace `x` by its sum over the ranks."""
        if self._invariant and x.is_floating_point():
            raise TypeError(
                "Under invariance no float is added across ranks: the sum would follow the layout."
            )
        if self.size > 1:
            self._all_reduce(x)
        return x

    def broadcast_(self, x: Tensor) -> Tensor:
        """Replace `x` by the first rank's."""
        if self.size > 1:
            distributed.broadcast(_as_bytes(x), group=self.handle, group_src=0)
        return x

    def gather_json(self, value: Any) -> list[Any]:
        """Each rank's value, which travels as JSON. For groups on the host."""
        if self.size == 1:
            return [value]
        text = json.dumps(value).encode()
        longest = int(self.gather(torch.tensor([len(text)])).max())
        texts = self.gather(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))
        return [json.loads(row.tobytes()) for row in texts.numpy()]

    def _all_reduce(self, x: Tensor) -> None:
        distributed.all_reduce(x, group=self.handle)


def _as_bytes(x: Tensor) -> Tensor:
    return x.view(torch.uint8)
