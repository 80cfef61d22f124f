"""With TP, each rank samples some of a step's rows, so that no rank receives all of the logits."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from samebits.workers.parallel.communicator import Communicator


@dataclass(frozen=True)
class Logits:
    """The `own` rows of a step that has `rows`, each over the whole vocabulary. `group` has the others."""

    values: Tensor
    own: slice
    rows: int
    group: Communicator = field(default_factory=Communicator)

    @staticmethod
    def whole(values: Tensor) -> "Logits":
        return Logits(values, slice(0, len(values)), len(values))

    def editable(self, *, copy: bool) -> Tensor:
        """[rows, vocabulary], with the own rows in their places. The others are undefined."""
        if self.group.size == 1 and not copy:
            return self.values
        placed = self.values.new_empty((self.rows, self.values.shape[1]))
        placed[self.own] = self.values
        return placed

    def join(self, results: dict[str, Tensor]) -> dict[str, Tensor]:
        """From int32 or fp32 results for the own rows to those for all."""
        if self.group.size == 1:
            return results
        sizes = [self.rows * result.shape[1:].numel() for result in results.values()]
        words, joined = self._blank(sum(sizes)), {}
        for (name, result), part in zip(results.items(), torch.split(words, sizes), strict=True):
            joined[name] = part.view(result.dtype).view(self.rows, *result.shape[1:])
            joined[name][self.own] = result
        # Each word is zero on all ranks but one, so an integer sum only moves it.
        self.group.add_(words)
        return joined

    def _blank(self, words: int) -> Tensor:
        return self.values.new_zeros(words, dtype=torch.int32)
