"""Weights that are computed from a checkpoint's as they are read: widened to bf16, or with LoRA merged in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits.errors import StartupError
from samebits.kernels.interface import KernelSet
from samebits.kernels.stock.kernels import widen_mxfp4
from samebits.workers.checkpoints.rows import FP8, Rows, WeightSource, empty_like
from samebits.workers.models.adapter import Adapter
from samebits.workers.models.lora import merge_lora
from samebits.workers.models.mlp_weights import mxfp4_parts
from samebits.workers.models.reader import dequantize

_ROWS_AT_ONCE = 8192  # which pass through fp32


class _Unquantized:
    def is_fp8(self, part: Rows) -> bool:
        return False

    def read_scales(self, parts: Sequence[Rows]) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class WidenedWeights(_Unquantized):
    """An FP8 or MXFP4 checkpoint, read like a bf16 copy of it."""

    source: WeightSource
    device: torch.device
    mxfp4: bool

    def read(self, parts: Sequence[Rows], dtype: torch.dtype) -> Tensor:
        values = empty_like(parts, dtype, self.device)
        for part, target in _pieces(parts, values):
            target.copy_(self._read(part, dtype))
        return values

    def _read(self, part: Rows, dtype: torch.dtype) -> Tensor:
        source = self.source
        if self.mxfp4 and ".experts." in part.name and part.name.endswith(".weight"):
            return widen_mxfp4(*(source.read([each], torch.uint8) for each in mxfp4_parts(part)))
        if source.is_fp8(part):
            return dequantize(source.read([part], FP8), source.read_scales([part]))
        return source.read([part], dtype)


@dataclass(frozen=True)
class MergedWeights(_Unquantized):
    base: WeightSource
    adapter: Adapter
    kernels: KernelSet[Any]

    def read(self, parts: Sequence[Rows], dtype: torch.dtype) -> Tensor:
        values = self.base.read(parts, dtype)
        for part, target in _pieces(parts, values):
            replacement, factors = self.adapter.replacement(part), self.adapter.factors(part)
            if replacement is not None:
                target.copy_(replacement.to(dtype).reshape(target.shape))
            if factors is not None:
                lora_a, lora_b = (x.bfloat16().to(values.device) for x in factors[:2])
                for rows, of_b in zip(
                    *(torch.split(x, _ROWS_AT_ONCE) for x in (target, lora_b)), strict=True
                ):
                    rows.copy_(merge_lora(self.kernels, rows, lora_a, of_b, factors.scale))
            if (replacement is not None or factors is not None) and not target.isfinite().all():
                raise StartupError(
                    f"The adapter in {self.adapter.folder} puts a NaN or an infinity into {part.name}. Check "
                    "the training run."
                )
        return values


def _pieces(parts: Sequence[Rows], values: Tensor) -> list[tuple[Rows, Tensor]]:
    return list(zip(parts, torch.split(values, [len(part.span) for part in parts]), strict=True))
