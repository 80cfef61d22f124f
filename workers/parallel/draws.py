"""Without invariance nothing promises that two ranks draw the same token from the same logits."""

import torch
from torch import Tensor

from samebits.kernels.interface import Truncation
from samebits.kernels.stock.kernels import StockKernels
from samebits.workers.parallel.communicator import Communicator


class LeaderDraws(StockKernels):
    """Every rank of a replica takes its leader's tokens, so that their schedulers cannot drift apart."""

    def __init__(self, device: torch.device, replica: Communicator) -> None:
        super().__init__(device)
        self._replica = replica

    def draw(self, logits: Tensor, noise: Tensor | None, truncation: Truncation | None = None) -> Tensor:
        return self._replica.broadcast_(super().draw(logits, noise, truncation))
