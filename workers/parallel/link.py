"""A model of how long collectives take among 8 H100s on NVLink, for a rehearsal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from samebits.workers.parallel.rank_info import LinkName

# Published by ai-dynamo/aiconfigurator, for results of 16 KiB, 512 KiB and 4 MiB. A rank receives 7/8 of one.
_RECEIVED_BYTES = (14 << 10, 448 << 10, 3584 << 10)
_NCCL_SECONDS = (11e-6, 15e-6, 33e-6)
# vLLM's own all-reduce, from the same source. It stands for any collective that writes to the peers' memory.
_DIRECT_SECONDS = (5e-6, 12e-6, 31e-6)
_BYTES_A_SECOND = 350e9  # assumed, beyond those sizes


def h100_seconds(received: int, *, direct: bool = False) -> float:
    """For a collective in which a rank receives so many bytes."""
    beyond = max(received - _RECEIVED_BYTES[-1], 0)
    published = _DIRECT_SECONDS if direct else _NCCL_SECONDS
    return float(np.interp(received, _RECEIVED_BYTES, published)) + beyond / _BYTES_A_SECOND


class Link:
    def __init__(self, name: LinkName, device: torch.device) -> None:
        self._name = name
        self._start = torch.zeros(1, dtype=torch.int64, device=device)

    @contextmanager
    def transfer(self, received: int, *, direct: bool = False) -> Iterator[None]:
        """The work inside, a stand-in's own copy, counts toward the transfer's time."""
        if self._name == "none":
            yield
            return
        seconds = h100_seconds(received, direct=direct)
        if self._start.is_cuda:
            from samebits.kernels.cuda.peers import delay  # it imports Triton

            delay.note_time(self._start)
            yield
            delay.wait(self._start, round(seconds * 1e9))
        else:
            end = time.perf_counter() + seconds
            yield
            time.sleep(max(end - time.perf_counter(), 0))
