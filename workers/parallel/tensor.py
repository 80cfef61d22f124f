"""Tensor parallelism: putting together what the ranks of a replica computed from their rows of a matrix."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.kernels.interface import DecoderKernels, Matrix
from samebits.workers.parallel.communicator import Communicator
from samebits.workers.parallel.logits import Logits
from samebits.workers.parallel.overlap import Overlap
from samebits.workers.parallel.peer_buffers import SymmetricGather
from samebits.workers.parallel.shard import Share
from samebits.workers.parallel.symmetric import SymmetricSum

# With fewer rows of logits for each rank, one gather is quicker than dividing them and joining the results.
_DIVIDED_FROM = 2


@dataclass(frozen=True)
class TensorParallel:
    """A block computes `join(last_matrix(widen(inner)))`.

    Under invariance both are gathers, so each output is one rank's whole dot product, as on a single rank.
    Their results may be in the form of kernels/gathered.py, so they must go to a kernel that takes it.
    With `partial_sums`, the last matrix takes this rank's inner columns alone, and `join` adds.

    A forward pass starts with `embed`. Use the result of `widen` or `join` before calling either again: with
    `symmetric_gather`, the peers may overwrite it from then on.
    """

    group: Communicator = field(default_factory=Communicator)
    partial_sums: bool = False
    symmetric: SymmetricSum | None = None
    symmetric_gather: SymmetricGather | None = None
    overlap: Overlap | None = None

    def widen(self, x: Tensor) -> Tensor:
        return x if self.partial_sums or self.group.size == 1 else self._gather(x)

    def join(self, x: Tensor) -> Tensor:
        if self.group.size == 1:
            return x
        if not self.partial_sums:
            return self._gather(x)
        return self.symmetric.add(x) if self.symmetric and self.symmetric.takes(x) else self.group.add_(x)

    @property
    def in_halves(self) -> bool:
        """Whether this is half of a large step."""
        return bool(self.overlap and self.overlap.give_way)

    def own_columns(self, x: Tensor) -> Tensor:
        """What this rank would give `join` for it to return `x`."""
        return x.view(len(x), self.group.size, -1)[:, self.group.index]

    def embed(
        self, kernels: DecoderKernels[Any], table: Matrix, token_ids: Tensor, vocabulary: int
    ) -> Tensor:
        if self.group.size == 1:
            return kernels.embed(table, token_ids)
        if self.symmetric_gather:
            self.symmetric_gather.begin()
        first = Share(self.group.index, self.group.size).of(vocabulary).start
        rows = kernels.embed_share(table, token_ids, first)
        # Each byte is zero on all ranks but one, so an integer sum only moves it.
        self.group.add_(rows.view(torch.uint8))
        return rows

    def join_logits(self, logits: Tensor, vocabulary: int) -> Tensor:
        """From this rank's share of the vocabulary to all of it."""
        if self.group.size == 1:
            return logits
        return _unpadded(self.group.gather(self._padded(logits, vocabulary)), vocabulary)

    def divide_logits(self, logits: Tensor, vocabulary: int) -> Logits:
        """Like `join_logits`, for only the rows that this rank is to sample."""
        group, rows = self.group, len(logits)
        if group.size == 1 or self.partial_sums or rows < _DIVIDED_FROM * group.size:
            return Logits.whole(self.join_logits(logits, vocabulary))
        runs = list(pairwise(rank * rows // group.size for rank in range(group.size + 1)))
        counts = [end - start for start, end in runs]
        received = group.all_to_all(
            self._padded(logits, vocabulary), counts, [counts[group.index]] * group.size
        )
        values = _unpadded(received.view(group.size, counts[group.index], -1), vocabulary)
        return Logits(values, slice(*runs[group.index]), rows, group)

    def join_faults_(self, faults: Tensor, rows: int) -> None:
        """A rank sees only its own heads' faults, and all must fail the same requests."""
        if self.group.size > 1:
            self.group.add_(faults[:rows])

    def _padded(self, logits: Tensor, vocabulary: int) -> Tensor:
        short = Share(self.group.index, self.group.size).largest(vocabulary) - logits.shape[1]
        return functional.pad(logits, (0, short)) if short else logits

    def _gather(self, x: Tensor) -> Tensor:
        if self.overlap and self.overlap.give_way:
            # Not through symmetric memory: the other half gathers before this result is used.
            return self.group.gather_while(x, self.overlap.give_way).movedim(0, -2)
        if self.symmetric_gather and self.symmetric_gather.takes(x):
            return self.symmetric_gather.side_by_side(x)
        return self.group.gather(x).movedim(0, -2)


def _unpadded(shares: Tensor, vocabulary: int) -> Tensor:
    """From [ranks, rows, largest share] to [rows, vocabulary]."""
    if shares.shape[1] == 1 and shares.numel() == vocabulary:  # which needs no copy
        return shares.view(1, vocabulary)
    *full, last = shares.unbind()
    return torch.cat([*full, last[:, : vocabulary - len(full) * shares.shape[2]]], dim=1)


ALONE = TensorParallel()
