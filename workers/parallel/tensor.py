"""Tensor parallelism: putting together what the ranks of a replica computed from their rows of a matrix."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.kernels.interface import DecoderKernels, Matrix
from samebits.workers.parallel.communicator import Communicator, as_words
from samebits.workers.parallel.peer_buffers import SymmetricGather
from samebits.workers.parallel.shard import Share
from samebits.workers.parallel.symmetric import SymmetricSum


@dataclass(frozen=True)
class TensorParallel:
    """A block computes `join(last_matrix(widen(inner)))`.

    Under invariance both are gathers, so each output is one rank's whole dot product, as on a single rank.
    With `partial_sums`, the last matrix takes this rank's inner columns alone, and `join` adds.

    A forward pass starts with `embed`. Use the result of `widen` or `join` before calling either again: with
    `symmetric_gather`, the peers may overwrite it from then on.
    """

    group: Communicator = field(default_factory=Communicator)
    partial_sums: bool = False
    symmetric: SymmetricSum | None = None
    symmetric_gather: SymmetricGather | None = None

    def widen(self, x: Tensor) -> Tensor:
        return x if self.partial_sums or self.group.size == 1 else self._side_by_side(x)

    def join(self, x: Tensor) -> Tensor:
        if self.group.size == 1:
            return x
        if not self.partial_sums:
            return self._side_by_side(x)
        return self.symmetric.add(x) if self.symmetric and self.symmetric.takes(x) else self.group.add_(x)

    def embed(
        self, kernels: DecoderKernels[Any], table: Matrix, token_ids: Tensor, vocabulary: int
    ) -> Tensor:
        if self.group.size == 1:
            return kernels.embed(table, token_ids)
        if self.symmetric_gather:
            self.symmetric_gather.begin()
        own = token_ids - Share(self.group.index, self.group.size).of(vocabulary).start
        nearest = own.clamp(0, table.rows - 1)
        rows = kernels.embed(table, nearest).masked_fill((own != nearest)[:, None], 0).contiguous()
        # Each byte is zero on all ranks but one, so an integer sum only moves it.
        self.group.add_(rows.view(torch.uint8))
        return rows

    def join_logits(self, logits: Tensor, vocabulary: int) -> Tensor:
        if self.group.size == 1:
            return logits
        width = Share(self.group.index, self.group.size).largest(vocabulary)
        if short := width - logits.shape[1]:
            logits = functional.pad(logits, (0, short))
        *full, last = self.group.gather(logits).unbind()
        return torch.cat([*full, last[:, : vocabulary - len(full) * width]], dim=1)

    def join_faults_(self, faults: Tensor, rows: int) -> None:
        """A rank sees only its own heads' faults, and all must fail the same requests."""
        if self.group.size > 1:
            self.group.add_(faults[:rows])

    def _side_by_side(self, x: Tensor) -> Tensor:
        if self.symmetric_gather and self.symmetric_gather.takes(x):
            return self.symmetric_gather.side_by_side(x)
        return as_words(self.group.gather(x)).movedim(0, -2).contiguous().flatten(-2).view(x.dtype)


ALONE = TensorParallel()
