"""Row ranges of named tensors: the unit in which weights are described, read and hashed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from samebits.kernels.arithmetic import FP8_BLOCK
from samebits.workers.parallel.shard import WHOLE, Share

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True, slots=True)
class Rows:
    """Some rows of a checkpoint's matrix. All its dimensions but the first count as columns."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    span: range
    share: Share = WHOLE  # ranks with the same share hold the same rows

    @staticmethod
    def whole(name: str, *shape: int) -> "Rows":
        return Rows(name, shape, range(shape[0]))

    def __getitem__(self, rows: slice) -> "Rows":
        return replace(self, span=self.span[rows])

    def cut(self, share: Share) -> "Rows":
        return replace(self, span=self.span[share.of(len(self.span))], share=share)

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def scales(self) -> "Rows":
        """The same rows of this matrix's FP8 scales, taken as one for each row and block of columns."""
        return replace(self, name=f"{self.name}_scale_inv", shape=(self.shape[0], count_blocks(self.columns)))


def count_blocks(size: int) -> int:
    return -(-size // FP8_BLOCK)


def empty_like(parts: Sequence[Rows], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Room for `parts`, one below the other."""
    return torch.empty((sum(len(part.span) for part in parts), parts[0].columns), dtype=dtype, device=device)


class WeightSource(Protocol):
    """Gives rows of equal width, one below the other, in new memory on the model's device."""

    def is_fp8(self, part: Rows) -> bool: ...

    def read(self, parts: Sequence[Rows], dtype: torch.dtype) -> Tensor: ...

    def read_scales(self, parts: Sequence[Rows]) -> Tensor:
        """The fp32 scales of FP8 `parts`."""
