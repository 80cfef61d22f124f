"""What an all-gather leaves in memory, for a rehearsal: a copy of this rank's part for every rank.

This is a plain launch: like NCCL's kernels, it overlaps with neither the kernel before nor the next.
"""

import triton
import triton.language as tl
from torch import Tensor, int32

from samebits.kernels.cuda.launch import ceil_div, hardware

_UNIT_BYTES = 16
# One program of so few finds room on each processor, beside a matrix product's.
_UNITS = tl.constexpr(512)


@triton.jit(do_not_specialize=["count"])
def _repeat(x: tl.tensor, out: tl.tensor, count: tl.tensor, RANKS: tl.constexpr) -> None:
    for first in range(tl.program_id(0) * _UNITS, count, tl.num_programs(0) * _UNITS):
        units = first + tl.arange(0, _UNITS)[:, None]
        places = units * 4 + tl.arange(0, 4)[None, :]
        words = tl.load(x + places, units < count)
        for rank in tl.static_range(RANKS):
            tl.store(out + rank * 4 * count.to(tl.int64) + places, words, units < count)


def repeat(x: Tensor, out: Tensor) -> Tensor:
    """Fills [ranks, *x.shape]. `x` is contiguous, and its address and size are multiples of 16 bytes."""
    count = x.nbytes // _UNIT_BYTES
    programs = min(ceil_div(count, _UNITS.value), hardware().processors)
    _repeat[(programs,)](x.view(-1).view(int32), out.view(-1).view(int32), count, len(out))
    return out
