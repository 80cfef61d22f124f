"""The kernels of `kernels/cuda/peers` without a GPU: `python -m tests.support.peer_kernels`.

It prints each one's PTX for an H100 as JSON. Under TRITON_INTERPRET=1 it runs the write on host memory, and
prints how many bytes differ from HostBuffers' in each case.
"""

import json

import torch
import triton
import triton.language as tl

from samebits.kernels.cuda.peers import delay
from samebits.kernels.cuda.peers import write as writing
from samebits.kernels.cuda.peers.write import MOST_PROGRAMS, Signals, write
from tests.support.shared_buffers import HostBuffers
from tests.support.triton_offline import AbsentGpu, compile_instead_of_launching

RANKS, RANK, BYTES = 3, 1, 1 << 22


def cases():
    torch.manual_seed(0)
    for rows, columns in ((1, 8), (5, 24), (70, 136), (4000, 136)):
        x, width = torch.randn((RANKS, rows, columns)).bfloat16(), 2 * columns
        yield x[0].clone(), 32 + RANK * width, RANKS * width, None
        yield x, 0, width, torch.randint(-1, 2, (RANKS, rows), dtype=torch.int32)


def written(x, start, stride, wanted):
    buffers = [torch.zeros(BYTES, dtype=torch.uint8) for _ in range(RANKS)]
    # The peers have already come, and this rank takes its own signal like theirs.
    semaphores = torch.zeros((RANKS, RANKS, MOST_PROGRAMS), dtype=torch.int32)
    semaphores[RANK], semaphores[RANK, RANK] = 1, 0
    signals = Signals(torch.tensor([each.data_ptr() for each in semaphores]), 0)
    write(x, wanted, torch.tensor([buffer.data_ptr() for buffer in buffers]), RANK, start, stride, signals)
    given, taken = semaphores[:, RANK], 1 - semaphores[RANK]
    assert all(torch.equal(given[peer], taken[peer]) for peer in range(RANKS) if peer != RANK)
    assert not given[RANK].any() and bool(given[0, 0]) == triton.knobs.runtime.interpret
    return torch.stack(buffers)


def interpret_without_a_gpu():
    triton.runtime.driver.set_active(AbsentGpu(90))
    tl.target_info.cuda_capability_geq = lambda *version: False  # the interpreter has no inline assembly
    writing.globaltimer = lambda: 0


def differences():
    interpret_without_a_gpu()
    for case in cases():
        expected = [torch.zeros(BYTES, dtype=torch.uint8) for _ in range(RANKS)]
        HostBuffers(expected, RANK).write(*case)
        yield [int((written(*case) != other).sum()) for other in (torch.stack(expected), 0)]


def compiled():
    kernels = compile_instead_of_launching(90)
    for case in cases():
        written(*case)
    delay.note_time(start := torch.zeros(1, dtype=torch.int64))
    for nanoseconds in (1, 16, 2**33):
        delay.wait(start, nanoseconds)
    return [(kernel.name, kernel.asm["ptx"]) for kernel in kernels.values()]


if __name__ == "__main__":
    print(json.dumps(list(differences()) if triton.knobs.runtime.interpret else compiled()))
