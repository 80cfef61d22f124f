"""Weights in safetensors files or in named tensors, read by rows."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from samebits.errors import StartupError
from samebits.kernels.arithmetic import FP8_BLOCK
from samebits.workers.checkpoints.expert_names import ExpertNames, Place, detect_expert_names
from samebits.workers.checkpoints.files import CONFIG, check_readable, weight_files
from samebits.workers.checkpoints.named import HeldSlice
from samebits.workers.checkpoints.read_ahead import Extent, ReadAhead, tensor_extents
from samebits.workers.checkpoints.rows import Rows, count_blocks, empty_like
from samebits.workers.checkpoints.wrapped_names import unwrapped

logger = logging.getLogger(__name__)

FLOATS = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}
_FP8 = "F8_E4M3"
_ADVICE = f"Check that {CONFIG} and the weights are of the same model, and that no shard is left out."
_ADVICE_FOR_SOME = (
    "Give tensors as the model's checkpoint has them. Those that are held as one matrix must come together: "
    "a layer's q, k and v; gate and up; all of a layer's experts; a matrix and its bias."
)


class StoredWeights:
    """The files are mapped, so only the rows that are asked for are read."""

    def __init__(
        self,
        source: Path | Mapping[str, Tensor],
        device: torch.device,
        *,
        experts: int,
        expert_namings: Sequence[ExpertNames],
        fp8: bool,
        partial: bool = False,
    ) -> None:
        self.origin, self._advice = ("the update", _ADVICE_FOR_SOME) if partial else (str(source), _ADVICE)
        self._device = device
        self._experts = experts
        self._fp8 = fp8
        self._files: list[Path] = []
        self._ahead: ReadAhead[tuple[Place, range]] | None = None
        if isinstance(source, Path):
            self._files = weight_files(source)
            self._tensors = open_tensors(self._files)
        else:
            self._tensors = {name: HeldSlice(tensor) for name, tensor in source.items()}
        self._tensors = unwrapped(self._tensors, self.origin, quiet=partial)
        self._expert_names = detect_expert_names(self._tensors, expert_namings)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def check(self, needed: Iterable[tuple[Rows, torch.dtype]], is_spare: Callable[[str], bool]) -> None:
        """From the headers alone, refuse a checkpoint that lacks a needed tensor or has an unknown one."""
        used, rounded = set(), set()
        for part, dtype in needed:
            place = self.place(part)
            stored = self._check_tensor(
                place, fp8=self._fp8 and len(part.shape) == 2, octets=dtype == torch.uint8
            )
            used.add(place.name)
            if stored == _FP8:
                self._check_tensor(scales := _place_of_scales(place), fp8=False)
                used.add(scales.name)
            elif stored != "BF16" and dtype == torch.bfloat16:
                rounded.add(FLOATS[stored])
        if surplus := sorted(name for name in self._tensors.keys() - used if not is_spare(name)):
            others = f" (and {len(surplus) - 1} more)" if surplus[1:] else ""
            raise StartupError(
                f"{self.origin} has a tensor that its model does not use: {surplus[0]}{others}. "
                f"If the model is right without it, leave it out. {self._advice}"
            )
        if rounded:
            logger.info("Casting %s weights to bf16.", " and ".join(sorted(rounded)))

    def read_ahead(self, weights: Iterable[Sequence[Rows]]) -> None:
        """Say which parts will be read, weight by weight, so that several can come from the disk at once."""
        if not self._files or self._device.type == "meta":
            return
        extents = unwrapped(tensor_extents(self._files), self.origin, quiet=True)

        def locate(piece: tuple[Place, range]) -> list[Extent]:
            place, rows = piece
            path, span = extents[place.name]
            own = place.extent(span, rows)
            # Slicing a tensor touches its first byte too.
            return [Extent(path, span[:1])] * (span.start not in own) + [Extent(path, own)]

        pieces = []
        for parts in weights:
            values = list(map(self._rows_of, parts))
            pieces += [_scales_of(*piece) for piece in values if self._is_fp8(piece[0])] + values
        self._ahead = ReadAhead(pieces, locate)

    def is_fp8(self, part: Rows) -> bool:
        return self._is_fp8(self.place(part))

    def read(self, parts: Sequence[Rows], dtype: torch.dtype) -> Tensor:
        return self._gather(parts, empty_like(parts, dtype, self._device), self._slice)

    def read_scales(self, parts: Sequence[Rows]) -> Tensor:
        def rows(place: Place, span: range) -> Tensor:
            blocks = torch.arange(span.start, span.stop, span.step) // FP8_BLOCK
            return self._slice(*_scales_of(place, span))[blocks - span.start // FP8_BLOCK]

        scales = empty_like([part.scales for part in parts], torch.float32, self._device)
        return self._gather(parts, scales, rows)

    def _gather(self, parts: Sequence[Rows], out: Tensor, rows: Callable[[Place, range], Tensor]) -> Tensor:
        for part, target in zip(parts, torch.split(out, [len(part.span) for part in parts]), strict=True):
            values = rows(*self._rows_of(part))
            # Casting on the host gives every device the same bits.
            target.copy_(values.to(out.dtype).reshape(target.shape), non_blocking=True)
        return out

    def place(self, part: Rows) -> Place:
        return self._expert_names.place(part.name, part.shape, self._experts)

    def _rows_of(self, part: Rows) -> tuple[Place, range]:
        place = self.place(part)
        return place, place.rows(part.span)

    def _is_fp8(self, place: Place) -> bool:
        return bool(self._tensors[place.name].get_dtype() == _FP8)

    def _slice(self, place: Place, span: range) -> Tensor:
        if self._ahead:
            self._ahead.wait_for((place, span))
        rows: Tensor = place.take(self._tensors[place.name], span)
        return rows

    def _check_tensor(self, place: Place, *, fp8: bool, octets: bool = False) -> str:
        """Returns the type that it is stored in."""
        if place.name not in self._tensors:
            raise StartupError(f"{self.origin} lacks the tensor {place.name}. {self._advice}")
        tensor = self._tensors[place.name]
        dtype: str = tensor.get_dtype()
        if octets and dtype != "U8":
            raise StartupError(f"{place.name} in {self.origin} is stored as {dtype}, and MXFP4 needs U8.")
        if not octets and dtype not in FLOATS and not (fp8 and dtype == _FP8):
            raise StartupError(
                f"{place.name} in {self.origin} is stored as {dtype}. Use a checkpoint in bf16, fp16 or "
                f"fp32, or one with {_FP8} matrices and a quantization_config in its {CONFIG}."
            )
        if tuple(tensor.get_shape()) != place.shape:
            raise StartupError(
                f"{place.name} in {self.origin} has the shape {tensor.get_shape()}, "
                f"where {list(place.shape)} is expected. {self._advice}"
            )
        return dtype


def _place_of_scales(place: Place) -> Place:
    *stack, rows, columns = place.shape
    return Place(f"{place.name}_scale_inv", (*stack, count_blocks(rows), count_blocks(columns)), place.expert)


def _scales_of(place: Place, rows: range) -> tuple[Place, range]:
    return _place_of_scales(place), range(rows.start // FP8_BLOCK, rows[-1] // FP8_BLOCK + 1)


def open_tensors(paths: list[Path]) -> dict[str, Any]:
    """Lazy slices, by name."""
    tensors: dict[str, Any] = {}
    for path in paths:
        check_readable(path)
        try:
            file: Any = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise StartupError(f"{path} is truncated or damaged ({error}). Download it again.") from None
        names = file.keys()
        if repeated := tensors.keys() & names:
            raise StartupError(f"{path} repeats {min(repeated)} from another shard. Download it again.")
        tensors.update((name, file.get_slice(name)) for name in names)
    return tensors
