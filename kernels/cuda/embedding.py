"""Looking tokens up in one rank's share of an embedding."""

import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.cuda.launch import ceil_div, launch, pass_through

_COLUMNS = 1024


@triton.jit(do_not_specialize=["first", "rows"])
def _embed_share(
    table: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    pass_through()
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(ids + token).to(tl.int64) - first
    held = columns < tl.where((row >= 0) & (row < rows), width, 0)
    tl.store(
        out + token * width + columns, tl.load(table + row * width + columns, held, 0.0), columns < width
    )


def embed_share(table: Tensor, ids: Tensor, first: int) -> Tensor:
    rows, width = table.shape
    out = table.new_empty((len(ids), width))
    launch(
        _embed_share,
        (len(ids), ceil_div(width, _COLUMNS)),
        table,
        ids.contiguous(),
        out,
        first,
        rows,
        width,
        _COLUMNS,
    )
    return out
