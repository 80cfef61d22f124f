"""Copies between the host and the device that wait for nothing.

Each copy gets new pinned memory from torch's caching allocator, which does not hand a buffer out again until
the copies that use it have finished.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays = dict[str, NDArray[Any]]
Tensors = dict[str, Tensor]

# Triton compiles a kernel again for a pointer that is aligned otherwise.
_ALIGNMENT = 16
_DTYPES = {np.uint8: torch.uint8, np.int32: torch.int32, np.int64: torch.int64, np.float32: torch.float32}


def upload(arrays: Arrays, device: torch.device) -> Tensors:
    """Send one-dimensional arrays in a single copy."""
    spans, size = [], 0
    for array in arrays.values():
        spans.append(slice(size, size + array.nbytes))
        size += array.nbytes + -array.nbytes % _ALIGNMENT
    staged = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    staged_bytes = staged.numpy()
    for span, array in zip(spans, arrays.values(), strict=True):
        staged_bytes[span].view(array.dtype)[:] = array
    sent = staged.to(device, non_blocking=True)
    return {
        name: sent[span].view(_DTYPES[array.dtype.type])
        for span, (name, array) in zip(spans, arrays.items(), strict=True)
    }


class Download:
    """What some tensors hold once the work queued so far is done."""

    def __init__(self, tensors: Tensors, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._copies = {
            name: torch.empty(part.shape, dtype=part.dtype, pin_memory=on_gpu).copy_(part, non_blocking=True)
            for name, part in tensors.items()
        }
        self._done = torch.cuda.current_stream(device).record_event() if on_gpu else None

    def wait(self) -> Arrays:
        if self._done is not None:
            self._done.synchronize()
        return {name: copy.numpy() for name, copy in self._copies.items()}
