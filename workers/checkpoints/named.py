"""Weights that a caller hands over as named tensors."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits.errors import RequestError
from samebits.workers.checkpoints.rows import FP8

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

_TYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    FP8: "F8_E4M3",
    torch.uint8: "U8",
}
_FORMS = "Give a checkpoint's folder, a mapping from names to torch tensors, or (name, tensor) pairs."


def on_host(given: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """One at a time, so that a device never holds them all. An iterator may reuse its tensors' memory."""
    lasting = isinstance(given, Mapping)
    if not isinstance(given, Iterable):
        raise RequestError(f"The weights are a {type(given).__name__}. {_FORMS}", "weights")
    seen: set[str] = set()
    for entry in given.items() if isinstance(given, Mapping) else given:
        match entry:
            case (str(name), Tensor() as tensor):
                _check(name, tensor, seen)
                seen.add(name)
                yield name, tensor.detach().to("cpu", copy=not lasting)
            case _:
                raise RequestError(
                    f"Entry {len(seen)} of the weights is no named tensor. {_FORMS}", "weights"
                )
    if not seen:
        raise RequestError(f"No tensor was given. An iterator can be used only once. {_FORMS}", "weights")


def _check(name: str, tensor: Tensor, seen: set[str]) -> None:
    if name in seen:
        fault = "is given twice. Give each tensor once"
    elif tensor.dtype not in _TYPE_NAMES:
        fault = f"is {tensor.dtype}. Give bf16, fp16 or fp32, or float8_e4m3fn for an FP8 model"
    elif tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "full_tensor"):
        fault = "is a meta, sparse or sharded tensor. Give a dense one that holds all of its values"
    else:
        return
    raise RequestError(f"{name} {fault}.", "weights")


@dataclass(frozen=True)
class HeldSlice:
    """A tensor in memory, read like one in a safetensors file."""

    tensor: Tensor

    def get_dtype(self) -> str:
        return _TYPE_NAMES[self.tensor.dtype]

    def get_shape(self) -> list[int]:
        return list(self.tensor.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self.tensor[index]
