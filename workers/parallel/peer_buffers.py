"""Collectives in which a rank writes straight into its peers' memory. Only bytes move."""

from abc import ABC, abstractmethod

from torch import Tensor

BUFFER_BYTES = 32 << 20
_ALIGNMENT = 16


class PeerBuffers(ABC):
    """A buffer of bytes on each rank, which all can write to. `own` is this rank's."""

    def __init__(self, own: Tensor, index: int, size: int) -> None:
        self.own, self.index, self.size = own, index, size
        self.timeout: float | None = None  # the seconds after which a wait for the peers fails

    @abstractmethod
    def exchange(self, x: Tensor, start: int, stride: int, wanted: Tensor | None = None) -> None:
        """Put row i at byte `start + i * stride` of every rank's buffer. Sizes are multiples of 16 bytes.

        `x` is [rows, columns], or [ranks, rows, columns] to give each rank its own. Then a row is left out
        where the int32 `wanted`, [ranks, rows], is negative. Every rank gives an `x` of the same size, and
        what the device does next comes after all of their writes.
        """

    @abstractmethod
    def barrier(self) -> None:
        """What the device does next comes after all that every rank did before this call."""


class SymmetricGather:
    """Each rank writes its columns where they belong in every rank's result.

    Results take turns in the two halves of the buffer. A fast rank can write to a half again only after the
    gather in between, and a slow one joins that only when it has read the half.
    """

    def __init__(self, buffers: PeerBuffers) -> None:
        self._buffers = buffers
        self._half = len(buffers.own) // 2
        self._start = 0

    def begin(self) -> None:
        """Call this first in each forward pass. A graph cannot know which half the one before it ended on."""
        self._buffers.barrier()
        self._start = 0

    def takes(self, x: Tensor) -> bool:
        return _is_aligned(x) and x.nbytes * self._buffers.size <= self._half

    def side_by_side(self, x: Tensor) -> Tensor:
        """The result lasts only until the next call."""
        buffers, start, width = self._buffers, self._start, x.shape[-1] * x.itemsize
        self._start = self._half - start
        buffers.exchange(x.flatten(0, -2), start + buffers.index * width, buffers.size * width)
        return buffers.own[start : start + x.nbytes * buffers.size].view(x.dtype).view(*x.shape[:-1], -1)


class SymmetricScatter:
    """Each row of a rank's result is written by the one peer that has it, and nothing else moves."""

    def __init__(self, buffers: PeerBuffers) -> None:
        self._buffers = buffers

    def takes(self, x: Tensor) -> bool:
        return _is_aligned(x) and x.nbytes // self._buffers.size <= len(self._buffers.own)

    def deliver(self, x: Tensor, wanted: Tensor) -> Tensor:
        """From [ranks, rows, columns] to [rows, columns]. A row that no rank wants to write is undefined.

        The result lasts until this rank joins another collective of the group, and one must come between
        two calls. That keeps a fast rank from overwriting it.
        """
        buffers = self._buffers
        buffers.exchange(x, 0, x.shape[-1] * x.itemsize, wanted)
        return buffers.own[: x.nbytes // buffers.size].view(x.dtype).view(x.shape[1:])


def _is_aligned(x: Tensor) -> bool:
    return x.shape[-1] * x.itemsize % _ALIGNMENT == 0
