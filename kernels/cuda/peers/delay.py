"""Holding a stream up for a set time, by the GPU's own clock, so that a CUDA graph can do it.

These are plain launches: like NCCL's kernels, they overlap with neither the kernel before nor the next.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer


@triton.jit
def _note_time(start: tl.tensor) -> None:
    tl.store(start, globaltimer())


@triton.jit(do_not_specialize=["nanoseconds"])
def _wait(start: tl.tensor, nanoseconds: tl.int64) -> None:
    end = tl.load(start) + nanoseconds
    now = globaltimer()
    while now < end:
        now = globaltimer()


def note_time(start: Tensor) -> None:
    """Write the time at which the stream gets here to the int64 `start`."""
    _note_time[(1,)](start, num_warps=1)


def wait(start: Tensor, nanoseconds: int) -> None:
    """Hold the stream up until so long after `start`."""
    _wait[(1,)](start, nanoseconds, num_warps=1)
