"""Writing rows into the memory of other GPUs, and waiting for theirs."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor, int32
from triton.language.extra.cuda import globaltimer

from samebits.kernels.cuda.launch import admit_next, ceil_div, launch, wait_for_previous

# Sizes are counted in the widest access that a thread can make, so that one compiled form serves them all.
_UNIT_BYTES = 16
_UNITS = 512
MOST_PROGRAMS = 128  # for each peer


class Signals(NamedTuple):
    """Each rank has int32 [ranks, MOST_PROGRAMS] semaphores, which are all 0 between calls."""

    addresses: Tensor  # int64, of each rank's
    nanoseconds: int  # after which a wait fails, or 0 for never


@triton.jit
def _meet(theirs: tl.tensor, own: tl.tensor, nanoseconds: tl.tensor) -> None:
    """Tell a peer's program that this one has written, and wait until that one has."""
    tl.debug_barrier()  # every thread's stores come before the one thread that announces them
    tl.atomic_add(theirs, 1, sem="release", scope="sys")
    start = globaltimer()
    while tl.atomic_add(own, 0, sem="acquire", scope="sys") == 0:
        if (nanoseconds > 0) & (globaltimer() - start > nanoseconds):
            # The host sees this as an error when it next waits for the device.
            tl.inline_asm_elementwise("trap; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
    tl.atomic_add(own, -1, sem="relaxed", scope="sys")


@triton.jit(do_not_specialize=["rank", "rows", "width", "rank_stride", "start", "stride", "nanoseconds"])
def _write(
    x: tl.tensor,
    wanted: tl.tensor,
    addresses: tl.tensor,
    semaphores: tl.tensor,
    nanoseconds: tl.int64,
    rank: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    rank_stride: tl.tensor,
    start: tl.tensor,
    stride: tl.tensor,
    UNITS: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    # Neighbouring programs serve different peers, so that all links are busy at once.
    peer, program = (tl.program_id(0) + rank) % tl.num_programs(0), tl.program_id(1)
    buffer = tl.multiple_of(tl.load(addresses + peer).to(tl.pointer_type(tl.int32)), 16)
    if semaphores is not None:
        theirs = tl.load(semaphores + peer).to(tl.pointer_type(tl.int32)) + rank * PROGRAMS + program
        own = tl.load(semaphores + rank).to(tl.pointer_type(tl.int32)) + peer * PROGRAMS + program
    admit_next()
    for first in range(program * UNITS, rows * width, tl.num_programs(1) * UNITS):
        units = first + tl.arange(0, UNITS)
        row, words = units // width, tl.arange(0, 4)[None, :]
        present, places = row < rows, start + row * stride + units % width
        wait_for_previous()  # after the divisions, which need nothing from it
        if wanted is not None:
            present &= tl.load(wanted + peer * rows + row, present, -1) >= 0
        values = tl.load(x + (peer * rank_stride + units)[:, None] * 4 + words, present[:, None])
        # The buffer is soon written again, so writing it back from the L2 cache would be wasted.
        tl.store(buffer + places[:, None] * 4 + words, values, present[:, None], eviction_policy="evict_last")
    if semaphores is not None:
        _meet(theirs, own, nanoseconds)


def write(
    x: Tensor,
    wanted: Tensor | None,
    addresses: Tensor,
    rank: int,
    start: int,
    stride: int,
    signals: Signals | None = None,
) -> None:
    """`PeerBuffers.exchange`, into the buffers at the int64 `addresses`.

    With `signals`, every rank must write as many bytes, and the kernel ends once all of theirs have arrived.
    """
    rows, width = x.shape[-2], x.shape[-1] * x.itemsize // _UNIT_BYTES
    launch(
        _write,
        (len(addresses), min(ceil_div(rows * width, _UNITS), MOST_PROGRAMS)),
        *(x.contiguous().view(int32), wanted, addresses, *(signals or (None, 0)), rank, rows, width),
        *(rows * width if x.ndim == 3 else 0, start // _UNIT_BYTES, stride // _UNIT_BYTES),
        *(_UNITS, MOST_PROGRAMS),
    )
