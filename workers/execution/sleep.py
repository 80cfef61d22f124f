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

_NO_ROOM = "The GPU has too little free memory to wake up. Free it, and try again."


class Sleeper:
    """Every rank of a group makes the same calls, between steps."""

    def __init__(self, runner: Runner, ranks: Ranks, blocks: int, *, graphs: bool) -> None:
        self.released: tuple[Part, ...] = ()
        self._runner, self._ranks, self._blocks, self._graphs = runner, ranks, blocks, graphs
        self._weights = [tensor for held in runner.model.held for tensor in held.tensors]
        self._offloaded = 0  # how many of those, from the first, are on the host
        self._held_blocks = blocks

    @torch.inference_mode(False)  # or the cache could be written only in that mode
    def hold_all_but(self, parts: tuple[Part, ...]) -> None:
        """If any rank lacks the memory, all stay as they were and raise a RequestError."""
        if set(parts) == set(self.released):
            return
        before, self.released = self.released, get_args(Part)  # nothing may run if the move breaks off
        try:
            with self._ranks.together():
                if not self._move(parts):
                    raise StartupError(_NO_ROOM)
            if self._graphs and not parts and not self._capture():
                raise StartupError(_NO_ROOM)
        except StartupError as error:
            refusal = str(error)
        else:
            self.released = parts
            return
        self._move(before)
        self.released = before
        raise RequestError(refusal)

    def _move(self, released: Collection[Part]) -> bool:
        """Returns whether the device had the room. It frees before it takes."""
        self._settle_device()  # no graph is running
        self._runner.graphs.free()
        try:
            while "weights" in released and self._offloaded < len(self._weights):
                self._put(self._offloaded, torch.device("cpu"))
                self._offloaded += 1
            if "kv_cache" in released and self._held_blocks != 1:
                self._shrink_cache()
            while "weights" not in released and self._offloaded:
                self._put(self._offloaded - 1, self._runner.device)
                self._offloaded -= 1
            if "kv_cache" not in released and self._held_blocks != self._blocks:
                self._allocate(self._blocks)
        except torch.OutOfMemoryError:
            return False
        finally:
            self._settle_device()
        return True

    def _shrink_cache(self) -> None:
        """To one block, which renews any views of the cache.

        torch gives a GPU's memory back only in the pieces that it took. So that block must not be cut from
        the old cache or from a weight, or all of that piece would stay.
        """
        self._settle_device()
        old = self._runner.attention.cache
        self._allocate(1)
        del old

    def _allocate(self, blocks: int) -> None:
        self._held_blocks = 0  # the old cache is gone even if this fails
        self._runner.attention.allocate(blocks)
        self._held_blocks = blocks

    def _capture(self) -> bool:
        """Returns whether the device had the room."""
        try:
            capture_graphs(self._runner)
        except torch.OutOfMemoryError:
            if self._ranks.everyone.size > 1:  # the others may be in a collective, so the group restarts
                raise
            return False
        return True

    def _put(self, index: int, device: torch.device) -> None:
        """The tensor stays the same object, so the model and a weight update both find it where it is.

        A CPU copies too, and so takes the path of a GPU. torch keeps pinned memory for the next sleep.
        """
        tensor = self._weights[index]
        pinned = tensor.is_cuda and device.type == "cpu"
        tensor.data = torch.empty_like(tensor, device=device, pin_memory=pinned).copy_(tensor)
        progress.advance()

    def _settle_device(self) -> None:
        if self._runner.device.type == "cuda":
            torch.cuda.synchronize(self._runner.device)
            torch.cuda.empty_cache()
