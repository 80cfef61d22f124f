"""Mapping the peers' buffers through torch's symmetric memory, and checking them against NCCL."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from samebits.errors import StartupError
from samebits.workers.parallel.communicator import Communicator
from samebits.workers.parallel.peer_buffers import (
    BUFFER_BYTES,
    PeerBuffers,
    SymmetricGather,
    SymmetricScatter,
)

# How long the check waits for a peer, which may still be compiling the kernel.
CHECK_SECONDS = 30
_CHECKED_WORDS = 36  # in a row
_SEMAPHORE_BYTES = 1 << 16  # enough for more GPUs than a host has


class GpuBuffers(PeerBuffers):
    """`mapped` holds the buffer, and then the semaphores of the kernel that writes."""

    def __init__(self, mapped: Tensor, handle: Any) -> None:
        super().__init__(mapped[:BUFFER_BYTES], handle.rank, handle.world_size)
        self._handle = handle
        buffers = [handle.get_buffer(rank, mapped.shape, mapped.dtype) for rank in range(self.size)]
        self._addresses = torch.tensor([buffer.data_ptr() for buffer in buffers], device=mapped.device)
        self._semaphores = self._addresses + BUFFER_BYTES
        mapped.zero_()

    def exchange(self, x: Tensor, start: int, stride: int, wanted: Tensor | None = None) -> None:
        """In one kernel, during which the next product can already fetch its weights."""
        from samebits.kernels.cuda.peers.write import Signals, write  # it imports Triton

        signals = Signals(self._semaphores, round(1e9 * (self.timeout or 0)))
        write(x, wanted, self._addresses, self.index, start, stride, signals)

    def barrier(self) -> None:
        # A timeout traps the kernel, which the host sees as an error when it next waits for the device.
        self._handle.barrier(channel=0, timeout_ms=round(1000 * (self.timeout or 0)))


def can_map(device: torch.device) -> bool:
    return device.type == "cuda"


def on_one_host(hosts: Communicator) -> bool:
    return len(set(hosts.gather_json(socket.gethostname()))) == 1


def open_buffers(hosts: Communicator, devices: Communicator, device: torch.device) -> PeerBuffers:
    """`hosts` and `devices` join the same ranks. A StartupError is raised on all of them or on none."""
    if not on_one_host(hosts):
        raise _refusal("a replica's ranks are on several hosts")
    buffers = map_buffers(hosts, device)
    with _on_all(hosts, f"its check against NCCL failed, or took over {CHECK_SECONDS} s"):
        _check(buffers, devices)
    return buffers


def map_buffers(hosts: Communicator, device: torch.device) -> PeerBuffers:
    from torch.distributed import _symmetric_memory as symmetric_memory

    assert hosts.handle is not None
    with _on_all(hosts, "the buffer cannot be allocated"):
        own = symmetric_memory.empty(BUFFER_BYTES + _SEMAPHORE_BYTES, dtype=torch.uint8, device=device)
    with _on_all(hosts, "the GPUs cannot map each other's memory"):
        return GpuBuffers(own, symmetric_memory.rendezvous(own, hosts.handle.group_name))


def _check(buffers: PeerBuffers, devices: Communicator) -> None:
    """Both halves of the buffer are filled and used again, and each form of the kernel runs."""
    size, device = buffers.size, buffers.own.device
    generator = torch.Generator().manual_seed(buffers.index)

    def words(*shape: int) -> Tensor:
        bounds = torch.iinfo(torch.int32)
        drawn = torch.randint(bounds.min, bounds.max, (*shape, _CHECKED_WORDS), generator=generator)
        return drawn.int().to(device)

    most_rows = len(buffers.own) // 2 // (size * _CHECKED_WORDS * torch.int32.itemsize)
    parts, answers = [words(rows) for rows in (most_rows, most_rows, 1, 3)], words(size, 2 * size)
    rows = torch.arange(2 * size, device=device)
    writers = rows % size
    wanted = torch.where(writers == buffers.index, 0, -1).int().repeat(size, 1)
    # NCCL is done before the first barrier, so that a failure cannot strand a peer in it.
    expected = [torch.cat(devices.gather(part).unbind(), 1).cpu() for part in parts]
    expected.append(devices.all_to_all(answers)[writers, rows].cpu())

    buffers.timeout = CHECK_SECONDS
    buffers.own.zero_()
    gather = SymmetricGather(buffers)
    gather.begin()
    results = [gather.side_by_side(part).clone() for part in parts]
    buffers.barrier()
    results.append(SymmetricScatter(buffers).deliver(answers, wanted))
    if not all(torch.equal(result.cpu(), truth) for result, truth in zip(results, expected, strict=True)):
        raise RuntimeError("other bytes arrived")
    buffers.timeout = None  # like NCCL, it now waits until the front ends the group


@contextmanager
def _on_all(hosts: Communicator, problem: str) -> Iterator[None]:
    cause = None
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0] or repr(error)
    if cause := next(filter(None, hosts.gather_json(cause)), None):
        raise _refusal(f"{problem} ({cause})")


def _refusal(reason: str) -> StartupError:
    return StartupError(f"--gather symm_mem cannot be used: {reason}. Use --gather nccl.")
