"""One of a decoder's weights, described as row ranges of checkpoint tensors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from samebits.workers.checkpoints.rows import Rows
from samebits.workers.models.spec import ModelSpec
from samebits.workers.parallel.shard import WHOLE, Shard, Share


@dataclass(frozen=True)
class Weight:
    """`parts`, one below the other. With `stack`, they form that many matrices of equal size."""

    parts: tuple[Rows, ...]
    stack: int | None = None
    dtype: torch.dtype = torch.bfloat16  # unless it stays FP8. MXFP4 is uint8.
    columns: Share = WHOLE  # of the columns that are read, those that are kept
    offset: float = 0.0  # added to a gain, which is then held in fp32


Described = Iterator[tuple[str, Weight]]


def owner(name: str) -> str:
    """A matrix's bias and its MXFP4 scales are described under its name, and read with it."""
    return name.removesuffix(".bias").removesuffix(".scales")


def gain(spec: ModelSpec, module: str, size: int) -> Weight:
    return replace(whole(f"{module}.weight", size), offset=spec.gain_offset)


def last(shard: Shard, matrices: list[Rows]) -> Weight:
    """A block's last matrix."""
    if shard.partial_sums:
        return Weight(tuple(matrices), columns=shard.tensor)
    return joined(matrix.cut(shard.tensor) for matrix in matrices)


def whole(name: str, *shape: int) -> Weight:
    return Weight((Rows.whole(name, *shape),))


def cut(share: Share, name: str, *shape: int) -> Weight:
    return Weight((Rows.whole(name, *shape).cut(share),))


def joined(parts: Iterable[Rows], stack: int | None = None) -> Weight:
    return Weight(tuple(parts), stack)
