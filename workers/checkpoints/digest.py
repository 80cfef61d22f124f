"""A hash of the loaded weights that is a sum over rows, so that any split among ranks adds up to it."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from samebits.workers.checkpoints.hashing import chunks, mix_, row_keys, word_keys
from samebits.workers.checkpoints.rows import Rows
from samebits.workers.parallel.shard import Share


class Digest:
    """Catches accidents. It is not cryptographic: weights can be crafted to match a given digest."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._totals: dict[Share, Tensor] = {}

    @staticmethod
    def of_all(digests: Iterable["Digest"]) -> "Digest":
        """Of the rows that they have counted between them. There must be at least one."""
        first, *others = digests
        whole = Digest(first._device)
        for digest in (first, *others):
            for share, total in digest._totals.items():
                whole._totals[share] = total + whole._totals.get(share, 0)
        return whole

    def add(self, parts: Sequence[Rows], values: Tensor) -> None:
        """Count `values`, which holds `parts` one below the other. Does not wait for the device."""
        device = self._device
        words = _as_words(values)
        keys, sums = word_keys(words.shape[1], device), row_keys(parts, device)
        for chunk in chunks(len(words), len(keys), device):
            sums[chunk].add_(mix_(words[chunk] + keys).sum(1))
        start = 0
        for share, run in groupby(parts, lambda part: part.share):
            stop = start + sum(len(part.span) for part in run)
            self._totals[share] = mix_(sums[start:stop]).sum() + self._totals.get(share, 0)
            start = stop

    def by_share(self) -> dict[str, int]:
        """Ranks that hold the same share get the same sum for it. One of each adds up to the whole."""
        return {f"{share.index}/{share.count}": int(total) for share, total in self._totals.items()}

    def hexdigest(self) -> str:
        return "" if self._device.type == "meta" else hexdigest(self.by_share().values())


def hexdigest(sums: Iterable[int]) -> str:
    return f"{sum(sums) % (1 << 64):016x}"


def _as_words(values: Tensor) -> Tensor:
    octets = values.view(torch.uint8)
    if padding := -octets.shape[1] % 8:
        octets = torch.nn.functional.pad(octets, (0, padding))
    return octets.view(torch.int64)
