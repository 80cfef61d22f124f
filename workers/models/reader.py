"""Brings described weights onto a kernel set's device, one at a time, and hashes them on the way."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from samebits.kernels.arithmetic import FP8_BLOCK
from samebits.kernels.interface import KernelSet, Matrix
from samebits.kernels.stock.kernels import widen_mxfp4
from samebits.workers.checkpoints.digest import Digest
from samebits.workers.checkpoints.rows import FP8, Rows, WeightSource
from samebits.workers.models.weight import Weight
from samebits.workers.progress import progress

Form = Literal["vector", "matrix", "bf16", "transposed"]


class LoadedWeight(NamedTuple):
    """A weight on the device: how it was asked for, the memory that it takes, and its own digest."""

    name: str
    form: Form
    tensors: tuple[Tensor, ...]
    digest: Digest


class DecoderWeights(Protocol):
    """Gives a decoder's weights, by their names in `describe_weights`. A trainer's have gradients."""

    def vector(self, name: str) -> Tensor: ...

    def matrix(self, name: str) -> Matrix: ...

    def bf16_matrix(self, name: str, *, transposed: bool = False) -> Matrix: ...


class WeightReader:
    def __init__(self, weights: dict[str, Weight], source: WeightSource, kernels: KernelSet[Any]) -> None:
        self._weights = weights
        self._source = source
        self._kernels = kernels
        self._digest = Digest(kernels.device)  # of the weight that is being read
        self.held: list[LoadedWeight] = []

    @property
    def digest(self) -> Digest:
        return Digest.of_all(held.digest for held in self.held)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for held in self.held for tensor in held.tensors)

    def again(self, held: LoadedWeight) -> LoadedWeight:
        """The same weight, from this reader's source."""
        if held.form == "vector":
            self.vector(held.name)
        elif held.form == "matrix":
            self.matrix(held.name)
        else:
            self.bf16_matrix(held.name, transposed=held.form == "transposed")
        return self.held[-1]

    def vector(self, name: str) -> Tensor:
        weight = self._weights[name]
        values = self._read(weight.parts, weight.dtype).flatten()
        if weight.offset:
            values = values.float() + weight.offset
        self._hold(name, "vector", values := _without_base(values))
        return values

    def matrix(self, name: str) -> Matrix:
        """Stays FP8 if all of its parts are, unless its columns are cut within a block of scales."""
        weight = self._weights[name]
        if weight.dtype == torch.uint8:
            return self._mxfp4_matrix(name)
        cuts_block = weight.columns.count > 1 and weight.parts[0].columns % (weight.columns.count * FP8_BLOCK)
        if cuts_block or not all(map(self._source.is_fp8, weight.parts)):
            return self._pack(name, "matrix", self._as_bf16(weight), None)
        values, scales = self._read_fp8(weight.parts)
        return self._pack(name, "matrix", _shaped(values, weight), _shaped(scales, weight))

    def bf16_matrix(self, name: str, *, transposed: bool = False) -> Matrix:
        values = self._as_bf16(self._weights[name])
        if transposed:
            return self._pack(name, "transposed", values.mT.contiguous(), None)
        return self._pack(name, "bf16", values, None)

    def _mxfp4_matrix(self, name: str) -> Matrix:
        weight = self._weights[name]
        codes, exponents = (
            self._read(self._weights[part].parts, torch.uint8) for part in (name, f"{name}.scales")
        )
        if exponents.shape[1] % weight.columns.count:
            return self._pack(name, "matrix", _shaped(widen_mxfp4(codes, exponents), weight), None)
        return self._pack(name, "matrix", _shaped(codes, weight), _shaped(exponents, weight))

    def _as_bf16(self, weight: Weight) -> Tensor:
        runs = [
            dequantize(*self._read_fp8(list(parts))) if fp8 else self._read(list(parts), torch.bfloat16)
            for fp8, parts in groupby(weight.parts, self._source.is_fp8)
        ]
        return _shaped(torch.cat(runs) if len(runs) > 1 else runs[0], weight)

    def _pack(self, name: str, form: Form, values: Tensor, scales: Tensor | None) -> Matrix:
        bias = self._weights.get(f"{name}.bias")
        matrix = self._kernels.pack(
            values, scales, self._read(bias.parts, bias.dtype).flatten() if bias else None
        )
        held = {part: _without_base(x) for part, x in vars(matrix).items() if isinstance(x, Tensor)}
        matrix = Matrix(matrix.rows, matrix.columns, **held)
        self._hold(name, form, matrix.values, matrix.scales, matrix.bias)
        return matrix

    def _hold(self, name: str, form: Form, *tensors: Tensor | None) -> None:
        self.held.append(LoadedWeight(name, form, tuple(x for x in tensors if x is not None), self._digest))
        self._digest = Digest(self._kernels.device)
        progress.advance()

    def _read(self, parts: Sequence[Rows], dtype: torch.dtype) -> Tensor:
        values = self._source.read(parts, dtype)
        self._digest.add(parts, values)
        return values

    def _read_fp8(self, parts: Sequence[Rows]) -> tuple[Tensor, Tensor]:
        scales = self._source.read_scales(parts)
        self._digest.add([part.scales for part in parts], scales)
        return self._read(parts, FP8), scales


def _without_base(values: Tensor) -> Tensor:
    """The same memory. A view would keep its base, and with it the memory, when sleep moves it away."""
    return values.data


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
