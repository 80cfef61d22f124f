"""All-reduce through torch's symmetric memory. It adds floats across ranks, so it is for --no-invariant."""

import logging
import socket

import torch
from torch import Tensor

from samebits.workers.parallel.communicator import Communicator

logger = logging.getLogger(__name__)

# Each rank reads every other's whole buffer. That beats NCCL's ring only while latency is what counts.
_BYTES_READ = 4 << 20
_ALIGNMENT = 16


class SymmetricSum:
    """The ranks map each other's buffers, and one kernel on each adds them all up."""

    def __init__(self, buffer: Tensor, group_name: str) -> None:
        self._buffer = buffer
        self._group_name = group_name

    def takes(self, x: Tensor) -> bool:
        return x.nbytes <= self._buffer.nbytes and x.nbytes % _ALIGNMENT == 0

    def add(self, x: Tensor) -> Tensor:
        staged = self._buffer[: x.numel()].copy_(x.flatten())
        total: Tensor = torch.ops.symm_mem.one_shot_all_reduce(staged, "sum", self._group_name)
        return total.view(x.shape)


def open_symmetric_sum(group: Communicator, device: torch.device) -> SymmetricSum | None:
    """`group` is on the host. Returns None on all of its ranks unless their GPUs can map each other."""
    from torch.distributed import _symmetric_memory as symmetric_memory

    def on_all_ranks(objection: str | None) -> bool:
        if objections := [text for text in group.gather_json(objection) if text is not None]:
            logger.info("All-reduce uses NCCL, and not symmetric memory: %s", objections[0])
        return not objections

    assert group.handle is not None
    objection = (
        None if len(set(group.gather_json(socket.gethostname()))) == 1 else "the ranks span several hosts."
    )
    try:
        elements = _BYTES_READ // group.size // torch.bfloat16.itemsize
        buffer = symmetric_memory.empty(elements, dtype=torch.bfloat16, device=device)
    except RuntimeError as error:
        objection = str(error).partition("\n")[0]
    if not on_all_ranks(objection):
        return None
    try:
        symmetric_memory.rendezvous(buffer, group.handle.group_name)
    except RuntimeError as error:
        objection = str(error).partition("\n")[0]
    return SymmetricSum(buffer, group.handle.group_name) if on_all_ranks(objection) else None
