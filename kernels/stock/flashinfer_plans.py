"""Planning a FlashInfer wrapper while the GPU is still at work on earlier steps."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def pinned(values: ArrayLike) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int32)).pin_memory()


def offsets(counts: ArrayLike) -> Tensor:
    """FlashInfer's `indptr`: where each run starts, and where the last one ends."""
    return pinned(np.cumsum(np.append(0, counts)))


class Planned:
    """A wrapper sends its plan from a pinned buffer without waiting, so the next plan could overwrite it."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._sent = torch.cuda.Event()  # type: ignore[no-untyped-call]

    def plan(self, *args: object, **options: object) -> None:
        self._sent.synchronize()
        self._wrapper.plan(*args, q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16, **options)
        self._sent.record()

    def run(self, *args: object) -> Tensor:
        mixed: Tensor = self._wrapper.run(*args)
        return mixed
