"""Giving a device's memory back for a while, and taking it again.

The weights and the cache come back at other addresses. So the CUDA graphs, which hold the old ones, are freed
first and captured anew last.
"""

from collections.abc import Collection
from typing import get_args

import torch

from samebits.errors import RequestError, StartupError
from samebits.workers.execution.runner import Runner
from samebits.workers.execution.warmup import capture_graphs
from samebits.workers.parallel.ranks import Ranks
from samebits.workers.progress import progress
from samebits.workers.sleep_levels import Part


class Sleeper:
    """Every rank of a group makes the same calls, between steps."""

    def __init__(self, runner: Runner, ranks: Ranks, blocks: int, *, graphs: bool) -> None:
        self.released: tuple[Part, ...] = ()
        self._runner, self._ranks, self._blocks, self._graphs = runner, ranks, blocks, graphs
        self._weights = [tensor for held in runner.model.held for tensor in held.tensors]
        self._offloaded = 0  # how many of those, from the first, are on the host
        self._has_cache = True

    @torch.inference_mode(False)  # or the cache could be written only in that mode
    def hold_all_but(self, parts: tuple[Part, ...]) -> None:
        """If any rank lacks the memory, all stay as they were and raise a RequestError."""
        if set(parts) == set(self.released):
            return
        before, self.released = self.released, get_args(Part)  # nothing may run if the move breaks off
        try:
            with self._ranks.together():
                if not self._move(parts):
                    raise StartupError(
                        "The GPU has too little free memory to wake up. Free it, and try again."
                    )
        except StartupError as error:
            refusal = str(error)
        else:
            self.released = parts
            if self._graphs and not parts:
                capture_graphs(self._runner)
            return
        self._move(before)
        self.released = before
        raise RequestError(refusal)

    def _move(self, released: Collection[Part]) -> bool:
        """Returns whether the device had the room. It frees before it takes."""
        runner = self._runner
        self._settle_device()
        runner.graphs.free()
        try:
            if "kv_cache" in released and self._has_cache:
                runner.attention.allocate(1)  # which also renews any views of the cache
                self._has_cache = False
            while "weights" in released and self._offloaded < len(self._weights):
                self._put(self._offloaded, torch.device("cpu"))
                self._offloaded += 1
            while "weights" not in released and self._offloaded:
                self._put(self._offloaded - 1, runner.device)
                self._offloaded -= 1
            if "kv_cache" not in released and not self._has_cache:
                self._has_cache = True  # even if this fails, the cache of one block is gone
                runner.attention.allocate(self._blocks)
        except torch.OutOfMemoryError:
            return False
        self._settle_device()
        return True

    def _put(self, index: int, device: torch.device) -> None:
        """The tensor stays the same object, so the model and a weight update both find it where it is."""
        tensor = self._weights[index]
        tensor.data = tensor.data.to(device, copy=True)  # a CPU copies too, and so takes the path of a GPU
        progress.advance()

    def _settle_device(self) -> None:
        if self._runner.device.type == "cuda":
            torch.cuda.synchronize(self._runner.device)
            torch.cuda.empty_cache()
