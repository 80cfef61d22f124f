"""A hash of the loaded weights that is a sum over rows, so that any split among ranks adds up to it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samebits.workers.checkpoints.hashing import chunks, mix_, row_keys, word_keys
from samebits.workers.checkpoints.rows import Rows


class Digest:
    """Catches accidents. It is not cryptographic: weights can be crafted to match a given digest."""

    def __init__(self, device: torch.device) -> None:
        self.total = torch.zeros((), dtype=torch.int64, device=device)

    def add(self, parts: Sequence[Rows], values: Tensor) -> None:
        """Count `values`, which holds `parts` one below the other. Does not wait for the device."""
        device = self.total.device
        words = _as_words(values)
        keys, sums = word_keys(words.shape[1], device), row_keys(parts, device)
        for chunk in chunks(len(words), len(keys), device):
            sums[chunk].add_(mix_(words[chunk] + keys).sum(1))
        self.total += mix_(sums).sum()

    def hexdigest(self) -> str:
        return "" if self.total.is_meta else f"{int(self.total) % (1 << 64):016x}"


def _as_words(values: Tensor) -> Tensor:
    octets = values.view(torch.uint8)
    if padding := -octets.shape[1] % 8:
        octets = torch.nn.functional.pad(octets, (0, padding))
    return octets.view(torch.int64)
