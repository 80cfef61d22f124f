"""Activations as an all-gather leaves them: [tokens, (slots,) ranks, columns], with the ranks outermost in
memory. Such a tensor stands for the one in which each rank's columns follow the last's."""

import torch
from torch import Tensor


def side_by_side(gathered: Tensor) -> Tensor:
    """The tensor that it stands for. That takes a copy, unless it has a single row."""
    return as_words(gathered).contiguous().flatten(-2).view(gathered.dtype)


def as_words(x: Tensor) -> Tensor:
    """A new tensor's rows in words of 8 bytes, if they divide so. torch's strided copies go by element."""
    return x if x.shape[-1] * x.itemsize % 8 else x.view(torch.int64)
