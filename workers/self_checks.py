"""A live replica's checks of itself, a little in each step: its weights' digest, and the self-test."""

from collections.abc import Callable, Iterator

from samebits.workers.memory_digest import MemoryDigest
from samebits.workers.messages import Update
from samebits.workers.models.decoder import Model
from samebits.workers.orders import SelfCheck
from samebits.workers.parallel.communicator import Communicator

SLICE_BYTES = {"cuda": 2**30, "cpu": 2**25}  # of the weights, in one step


class SelfChecks:
    """Every rank of a replica makes the same calls."""

    def __init__(self, model: Model, replica: Communicator, passes_self_test: Callable[[], bool]) -> None:
        self.digest = MemoryDigest(model.held, SLICE_BYTES[model.kernels.device.type])
        self.open: dict[int, Iterator[Update | None]] = {}  # by id, the oldest first
        self._replica = replica
        self._passes_self_test = passes_self_test
        self._steps: int = max(replica.gather_json(len(self.digest.slices)))  # shares may be uneven

    def add(self, order: SelfCheck) -> None:
        self.open[order.id] = self._run(order)

    def step(self) -> list[Update]:
        if (update := next(next(iter(self.open.values())))) is None:
            return []
        del self.open[update.id]
        return [update]

    def _run(self, order: SelfCheck) -> Iterator[Update | None]:
        digests, slices = [], iter(self.digest.slices)
        for _ in range(self._steps):
            digests += [piece.digest() for piece in next(slices, ())]
            yield None
        self.digest.compare(digests)
        fault, where = None, f"TP rank {self._replica.index}"
        if self.digest.changed:
            fault = f"The weight {self.digest.changed} has changed in the memory of {where}."
        elif order.self_test and not self._passes_self_test():
            fault = f"The self-test of {where} gives other bits than at its start."
        faults = " ".join(filter(None, self._replica.gather_json(fault)))
        yield Update(order.id, finish_reason="error" if faults else "stop", error=faults or None)
