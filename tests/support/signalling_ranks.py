"""Two processes that gather through the GPU's kernel, in Triton's interpreter and on shared host memory.

`TRITON_INTERPRET=1 python -m tests.support.signalling_ranks [--no-signals]` prints, for each rank, how many
gathers gave other bytes and how many semaphores were left raised. The interpreter runs one program at a
time, so three ranks would wait for each other in a circle.
"""

import json
import multiprocessing
import random
import sys
import time
from types import SimpleNamespace

import torch

from samebits.kernels.cuda.peers import write
from samebits.workers.parallel import peer_mapping
from samebits.workers.parallel.peer_buffers import BUFFER_BYTES, SymmetricGather
from tests.support.peer_kernels import interpret_without_a_gpu

RANKS, GATHERS = 2, 40


def run_rank(buffers, wrong):
    """Each is sometimes late to write, and sometimes so late to read that the other is a gather ahead."""
    gather, delays = SymmetricGather(buffers), random.Random(buffers.index)
    generator = torch.Generator().manual_seed(0)
    for number in range(GATHERS):
        rows = (1, 70, 3, 200, 31)[number % 5]  # one program for each peer, or several
        parts = torch.randint(1 << 30, (RANKS, rows, 36), generator=generator, dtype=torch.int32)
        time.sleep(delays.choice((0, 0.1)))
        result = gather.side_by_side(parts[buffers.index])
        time.sleep(delays.choice((0, 0.1)))
        wrong[buffers.index] += not torch.equal(result, torch.cat(parts.unbind(), 1))


def main(signals):
    interpret_without_a_gpu()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    if not signals:
        write._meet = lambda *arguments, **options: None
    mapped = torch.ones((RANKS, BUFFER_BYTES + peer_mapping._SEMAPHORE_BYTES), dtype=torch.uint8)
    wrong, ranks = torch.zeros(RANKS, dtype=torch.int32).share_memory_(), []
    for rank, own in enumerate(mapped.share_memory_()):
        handle = SimpleNamespace(rank=rank, world_size=RANKS, get_buffer=lambda peer, *form: mapped[peer])
        arguments = peer_mapping.GpuBuffers(own, handle), wrong
        ranks.append(
            multiprocessing.get_context("fork").Process(target=run_rank, args=arguments, daemon=True)
        )
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
        assert rank.exitcode == 0
    return {"wrong": wrong.tolist(), "raised": mapped[:, BUFFER_BYTES:].count_nonzero(1).tolist()}


if __name__ == "__main__":
    print(json.dumps(main("--no-signals" not in sys.argv)))
