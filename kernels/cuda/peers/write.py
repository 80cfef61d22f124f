"""Writing rows into the memory of other GPUs."""

import triton
import triton.language as tl
from torch import Tensor, int32

from samebits.kernels.cuda.launch import ceil_div, launch, wait_for_previous

# Sizes are counted in the widest access that a thread can make, so that one compiled form serves them all.
_UNIT_BYTES = 16
_UNITS = 512


@triton.jit(do_not_specialize=["rank", "ranks", "rows", "width", "rank_stride", "start", "stride"])
def _write(
    x: tl.tensor,
    wanted: tl.tensor,
    addresses: tl.tensor,
    rank: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    rank_stride: tl.tensor,
    start: tl.tensor,
    stride: tl.tensor,
    UNITS: tl.constexpr,
) -> None:
    wait_for_previous()
    # Neighbouring programs serve different peers, so that all links are busy at once.
    peer = (tl.program_id(0) + rank) % ranks
    units = tl.program_id(0) // ranks * UNITS + tl.arange(0, UNITS)
    row, words = units // width, tl.arange(0, 4)[None, :]
    present = row < rows
    if wanted is not None:
        present &= tl.load(wanted + peer * rows + row, present, -1) >= 0
    values = tl.load(x + (peer * rank_stride + units)[:, None] * 4 + words, present[:, None])
    buffer = tl.multiple_of(tl.load(addresses + peer).to(tl.pointer_type(tl.int32)), 16)
    places = start + row * stride + units % width
    tl.store(buffer + places[:, None] * 4 + words, values, present[:, None])


def write(x: Tensor, wanted: Tensor | None, addresses: Tensor, rank: int, start: int, stride: int) -> None:
    """`PeerBuffers.write`, into the buffers at the int64 `addresses`."""
    ranks, (rows, columns) = len(addresses), x.shape[-2:]
    width = columns * x.itemsize // _UNIT_BYTES
    launch(
        _write,
        (ranks * ceil_div(rows * width, _UNITS),),
        *(x.contiguous().view(int32), wanted, addresses, rank, ranks, rows, width),
        *(rows * width if x.ndim == 3 else 0, start // _UNIT_BYTES, stride // _UNIT_BYTES, _UNITS),
    )
