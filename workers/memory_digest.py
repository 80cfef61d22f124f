"""A digest of a rank's weights as they lie in its memory: cut, packed, quantised or merged.

The fingerprint's digest is of the rows that were read from a checkpoint. This one is compared only with
itself, and takes one pass at the memory's speed.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, compress
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.workers.checkpoints.hashing import mix_, word_keys
from samebits.workers.models.reader import LoadedWeight
from samebits.workers.progress import progress

_PAGE = 4096  # bytes


class Piece(NamedTuple):
    name: str
    tensor: Tensor  # and not a view of it, since sleep moves its memory
    span: slice  # of its bytes

    def digest(self) -> Tensor:
        """A flipped bit changes its page's sum, and so the result. Does not wait for the device."""
        octets = self.tensor.view(-1).view(torch.uint8)[self.span]
        whole = len(octets) // _PAGE * _PAGE
        last = torch.nn.functional.pad(octets[whole:], (0, whole + _PAGE - len(octets)))
        sums = torch.cat([x.view(-1, _PAGE).view(torch.int64).sum(1) for x in (octets[:whole], last)])
        return mix_(sums.add_(word_keys(len(sums), sums.device))).sum()


class MemoryDigest:
    """The weights must be right when it is made. Each of its `slices` has at most `slice_bytes`."""

    def __init__(self, weights: Iterable[LoadedWeight], slice_bytes: int) -> None:
        self.slices: list[list[Piece]] = [[]]
        self.changed: str | None = None  # the first weight that was ever found to differ
        room = slice_bytes
        for name, tensor in ((weight.name, tensor) for weight in weights for tensor in weight.tensors):
            for start in range(0, tensor.nbytes, slice_bytes):
                if (size := min(tensor.nbytes - start, slice_bytes)) > room:
                    self.slices.append([])
                    room = slice_bytes
                self.slices[-1].append(Piece(name, tensor, slice(start, start + size)))
                room -= size
        self._right = torch.stack(self._read_all()).cpu()

    def compare(self, digests: list[Tensor]) -> None:
        """Takes those of all the pieces, in order."""
        differing = (torch.stack(digests).cpu() != self._right).tolist()
        if self.changed is None and any(differing):
            self.changed = next(compress(chain.from_iterable(self.slices), differing)).name

    @contextmanager
    def rewriting(self) -> Iterator[None]:
        """Goes around an update, which would hide a fault: by overwriting it, or by taking it for right."""
        self.compare(self._read_all())
        yield
        self._right = torch.stack(self._read_all()).cpu()

    def _read_all(self) -> list[Tensor]:
        digests = []
        for pieces in self.slices:
            digests += [piece.digest() for piece in pieces]
            progress.advance()
        return digests
