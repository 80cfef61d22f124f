"""Ranks that are threads of this process, for testing what moves between ranks without an engine."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from samebits.workers.parallel.communicator import Communicator

_PATIENCE = 60


class ThreadCommunicator(Communicator):
    """`moved` lists the rows that this rank sent and received in each all-to-all."""

    def __init__(self, index, size, barrier, mail):
        super().__init__()
        self.index, self.size, self.moved = index, size, []
        self.barrier, self._mail = barrier, mail

    def share(self, value):
        self._mail[self.index] = value
        self.barrier.wait()
        values = list(self._mail)
        self.barrier.wait()
        return values

    def gather(self, x):
        return torch.stack(self.share(x.clone()))

    def all_to_all(self, x, sent=None, due=None):
        parts = [each[self.index] for each in self.share(x.clone().split(sent or len(x) // self.size))]
        assert due in (None, [len(part) for part in parts])
        self.moved.append((len(x), sum(map(len, parts))))
        return torch.cat(parts)


def on_threads(size, work):
    """What `work(communicator)` returns on each rank."""
    barrier, mail = threading.Barrier(size, timeout=_PATIENCE), [None] * size

    def run(index):
        try:
            return work(ThreadCommunicator(index, size, barrier, mail))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, index) for index in range(size)]
    futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
    return [future.result() for future in futures]
