"""The 64-bit hash behind dummy weights and the weights digest. Integers wrap alike on every device."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.arithmetic import MIX_MULTIPLIERS, MIX_STEP
from samebits.workers.checkpoints.rows import Rows

# The constants of SplitMix64, as int64.
_STEP = MIX_STEP - (1 << 64)
_ROUNDS = ((30, MIX_MULTIPLIERS[0] - (1 << 64)), (27, MIX_MULTIPLIERS[1] - (1 << 64)))
_LAST_SHIFT = 31

# Large enough that waking threads or launching kernels costs little beside the work.
_CPU_CHUNK_WORDS = 1 << 20
_GPU_CHUNK_WORDS = 1 << 24


def mix_(words: Tensor) -> Tensor:
    """SplitMix64's finaliser, a bijection of int64, in place."""
    for shift, multiplier in _ROUNDS:
        _fold_(words, shift).mul_(multiplier)
    return _fold_(words, _LAST_SHIFT)


def _fold_(words: Tensor, shift: int) -> Tensor:
    # The mask turns torch's arithmetic shift into a logical one.
    return words.bitwise_xor_((words >> shift).bitwise_and_((1 << (64 - shift)) - 1))


def row_keys(parts: Sequence[Rows], device: torch.device) -> Tensor:
    """An int64 for each row, from its tensor's name and its index in the whole tensor."""
    keys = []
    for part in parts:
        name = int.from_bytes(hashlib.sha256(part.name.encode()).digest()[:8], "little", signed=True)
        keys.append(np.arange(part.span.start, part.span.stop, part.span.step, dtype=np.int64) * _STEP + name)
    return torch.from_numpy(np.concatenate(keys)).to(device, non_blocking=True)


def word_keys(words: int, device: torch.device) -> Tensor:
    """An int64 for each 64-bit word of a row."""
    return mix_(torch.arange(1, words + 1, dtype=torch.int64, device=device).mul_(_STEP))


def chunks(rows: int, words: int, device: torch.device) -> Iterator[slice]:
    """Ranges of rows that keep the hash's scratch memory bounded."""
    step = max(1, (_CPU_CHUNK_WORDS if device.type == "cpu" else _GPU_CHUNK_WORDS) // words)
    return (slice(start, start + step) for start in range(0, rows, step))
