"""Brings described weights onto a kernel set's device, one at a time, and hashes them on the way."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from samebits.kernels.arithmetic import FP8_BLOCK
from samebits.kernels.interface import KernelSet, Matrix
from samebits.workers.checkpoints.digest import Digest
from samebits.workers.checkpoints.rows import FP8, Rows, WeightSource
from samebits.workers.models.weights import Weight


class WeightReader:
    def __init__(self, weights: dict[str, Weight], source: WeightSource, kernels: KernelSet[Any]) -> None:
        self._weights = weights
        self._source = source
        self._kernels = kernels
        self.digest = Digest(kernels.device)
        self.nbytes = 0

    def vector(self, name: str) -> Tensor:
        weight = self._weights[name]
        values = self._read(weight.parts, weight.dtype).flatten()
        self.nbytes += values.nbytes
        return values

    def matrix(self, name: str) -> Matrix:
        """Stays FP8 if all of its parts are, unless its columns are cut within a block of scales."""
        weight = self._weights[name]
        cuts_block = weight.columns.count > 1 and weight.parts[0].columns % (weight.columns.count * FP8_BLOCK)
        if cuts_block or not all(map(self._source.is_fp8, weight.parts)):
            return self.bf16_matrix(name)
        values, scales = self._read_fp8(weight.parts)
        return self._pack(name, _shaped(values, weight), _shaped(scales, weight))

    def bf16_matrix(self, name: str, *, transposed: bool = False) -> Matrix:
        weight = self._weights[name]
        runs = [
            dequantize(*self._read_fp8(list(parts))) if fp8 else self._read(list(parts), torch.bfloat16)
            for fp8, parts in groupby(weight.parts, self._source.is_fp8)
        ]
        values = _shaped(torch.cat(runs) if len(runs) > 1 else runs[0], weight)
        return self._pack(name, values.mT.contiguous() if transposed else values, None)

    def _pack(self, name: str, values: Tensor, scales: Tensor | None) -> Matrix:
        bias = self._weights.get(f"{name}.bias")
        matrix = self._kernels.pack(
            values, scales, self._read(bias.parts, bias.dtype).flatten() if bias else None
        )
        self.nbytes += matrix.nbytes
        return matrix

    def _read(self, parts: Sequence[Rows], dtype: torch.dtype) -> Tensor:
        values = self._source.read(parts, dtype)
        self.digest.add(parts, values)
        return values

    def _read_fp8(self, parts: Sequence[Rows]) -> tuple[Tensor, Tensor]:
        scales = self._source.read_scales(parts)
        self.digest.add([part.scales for part in parts], scales)
        return self._read(parts, FP8), scales


def _shaped(values: Tensor, weight: Weight) -> Tensor:
    values = values[:, weight.columns.of(values.shape[1])].contiguous()
    return values if weight.stack is None else values.view(weight.stack, -1, values.shape[1])


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    """bf16(fp32(q) * scale), a block of columns at a time so that the whole is never held in fp32."""
    result = torch.empty_like(values, dtype=torch.bfloat16)
    for block in range(scales.shape[1]):
        columns = slice(block * FP8_BLOCK, (block + 1) * FP8_BLOCK)
        result[:, columns] = values[:, columns].float() * scales[:, block, None]
    return result
