"""Refusing the weights of a training run that has diverged."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from samebits.errors import StartupError
from samebits.workers.checkpoints.rows import FP8, Rows
from samebits.workers.checkpoints.stored import StoredWeights

_FP8_NAN = 0x7F  # without its sign. The format has no infinity.
_MXFP4_NAN = 0xFF


@dataclass(frozen=True)
class FiniteWeights:
    """Checks the values as they are served, so it also refuses an fp32 one that is too large for bf16."""

    stored: StoredWeights

    def is_fp8(self, part: Rows) -> bool:
        return self.stored.is_fp8(part)

    def read(self, parts: Sequence[Rows], dtype: torch.dtype) -> Tensor:
        values = self.stored.read(parts, dtype)
        return values if parts[0].name.endswith("_blocks") else self._checked(parts, values, "")

    def read_scales(self, parts: Sequence[Rows]) -> Tensor:
        return self._checked(parts, self.stored.read_scales(parts), "_scale_inv")

    def _checked(self, parts: Sequence[Rows], values: Tensor, suffix: str) -> Tensor:
        if _finite(values):
            return values
        pieces = torch.split(values, [len(part.span) for part in parts])
        part = next(part for part, piece in zip(parts, pieces, strict=True) if not _finite(piece))
        raise StartupError(
            f"{self.stored.place(part).name}{suffix} holds a NaN or an infinity. Check the training run."
        )


def _finite(values: Tensor) -> bool:
    if values.dtype == FP8:
        return int((values.view(torch.uint8) & _FP8_NAN).max()) != _FP8_NAN
    if values.dtype == torch.uint8:  # MXFP4's exponents. Its codes are all numbers.
        return int(values.max()) != _MXFP4_NAN
    return bool(values.min().isfinite() & values.max().isfinite())  # both pass on a NaN
