"""The module that a trainer holds."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from samebits.errors import RequestError, SamebitsError, StartupError
from samebits.kernels.backends.selector import select
from samebits.workers.checkpoints.locate import locate
from samebits.workers.models.caches import layer_kinds, rotary_tables
from samebits.workers.models.load import attention_shape, build_decoder, open_checked
from samebits.workers.models.spec_reader import read_spec
from samebits.workers.models.weights import describe_weights
from samebits.workers.parallel.shard import UNCUT
from samebits.workers.training.attention import PackedAttention
from samebits.workers.training.layers import TrainableKernels, take_rows
from samebits.workers.training.logprobs import logprobs
from samebits.workers.training.packing import PackedBatch, TokenLists, pack
from samebits.workers.training.parameters import ParameterReader, Recipe, read_tensors
from samebits.workers.training.saving import CheckpointWriter

_DTYPES = (torch.float32, torch.bfloat16)
_BUFFERS = ("e_score_correction_bias", "layer_scalar")  # as in transformers


class TrainableModel(nn.Module):
    """A served model with gradients, whose logprobs equal the server's in every bit.

    `model` is a Hugging Face name or a folder. The parameters have the checkpoint's names and the type
    `dtype`, and each forward pass rounds them to bf16 as the server's loader does. The default device is a
    GPU if there is one.
    """

    rotary: Tensor

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        if dtype not in _DTYPES:
            raise StartupError(f"dtype must be torch.float32 or torch.bfloat16, not {dtype!r}.")
        device = _usable_device(device)
        self.spec = spec = read_spec(locate(os.fspath(model), weights=False))
        self._kinds = layer_kinds(spec)
        select(
            attention_shape(spec), device.type, invariant=True, name=None, block_size=None
        )  # may refuse the shape
        folder = locate(os.fspath(model), weights=True)
        self._writer = CheckpointWriter(folder)
        stored = open_checked(spec, folder, UNCUT, torch.device("cpu"))
        weights = describe_weights(replace(spec, uses_mxfp4=False))
        self._recipes = {name: Recipe.of(weight, stored.place) for name, weight in weights.items()}
        self._served_as = {name: recipe.dtype for recipe in self._recipes.values() for name in recipe.names}
        for name, tensor in read_tensors(weights, stored, dtype, device).items():
            self._register(name, tensor)
        # As integers, which `to(torch.bfloat16)` leaves alone.
        tables = rotary_tables(spec, spec.max_positions)
        self._rotaries = ["rotary", *(f"rotary_{index}" for index in range(1, len(tables)))]
        for name, table in zip(self._rotaries, tables, strict=True):
            self.register_buffer(name, table.view(torch.int32).to(device), persistent=False)

    def _register(self, name: str, tensor: Tensor) -> None:
        *path, last = name.split(".")
        module: nn.Module = self
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, nn.Module())
            module = getattr(module, step)
        if last in _BUFFERS:
            module.register_buffer(last, tensor)
        else:
            module.register_parameter(last, nn.Parameter(tensor))

    def _tensor(self, name: str) -> Tensor:
        found: Any = self
        for step in name.split("."):
            found = getattr(found, step)
        return cast(Tensor, found)

    @property
    def device(self) -> torch.device:
        return self.rotary.device

    def pack(
        self, prompts: TokenLists, answers: TokenLists, *, temperature: float | Iterable[float] = 1.0
    ) -> PackedBatch:
        """Check and join lists of token ids, a prompt for each answer.

        A temperature other than 1, for all answers or for each, gives the server's processed logprobs.
        """
        return pack(self.spec, self.device, prompts, answers, temperature)

    def forward(self, batch: PackedBatch) -> Tensor:
        """fp32 [answer tokens]: the logprob of each, answer after answer."""
        self._check(batch)
        spec = self.spec
        reader = ParameterReader(self._recipes, {name: self._tensor(name) for name in self._served_as})
        decoder = build_decoder(spec, reader, TrainableKernels())
        attention = PackedAttention(
            self._kinds, [self._tensor(name) for name in self._rotaries], batch.positions
        )
        hidden = take_rows(decoder.forward(batch.token_ids, attention), batch.scored_rows)
        head = decoder.head.values
        return logprobs(
            hidden, head, batch.targets, batch.temperatures, spec.multipliers.logits, spec.logit_cap
        )

    def _check(self, batch: PackedBatch) -> None:
        if not isinstance(batch, PackedBatch):
            raise RequestError("Give the model what its `pack(prompts, answers)` returns.", "batch")
        vocabulary, context = batch.limits
        if vocabulary > self.spec.vocab_size or context > self.spec.max_positions:
            raise RequestError("This batch was packed by a larger model. Pack it with this one.", "batch")
        if batch.token_ids.device != self.device:
            raise RequestError("This batch is on another device than the model. Pack it again.", "batch")

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """For `LLM.update_weights`: copies of the weights as a server holds them, made one at a time."""
        for name, dtype in self._served_as.items():
            yield name, self._tensor(name).detach().to(dtype, copy=True)

    def save_pretrained(self, folder: str | os.PathLike[str], *, dtype: torch.dtype = torch.bfloat16) -> None:
        """Write a Hugging Face checkpoint to a new or empty folder. Either `dtype` serves the same bits."""
        if dtype not in _DTYPES:
            raise SamebitsError(f"dtype must be torch.float32 or torch.bfloat16, not {dtype!r}.")
        tensors = {
            name: (self._tensor(name), torch.promote_types(dtype, served))
            for name, served in self._served_as.items()
        }
        self._writer.write(Path(folder), tensors, dtype)


def _usable_device(given: str | torch.device | None) -> torch.device:
    if given is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise StartupError(f"device must be 'cpu', 'cuda' or like 'cuda:1', not {given!r}.")
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise StartupError(f"There is no device {device}: torch sees {count} GPUs. Use device='cpu'.")
    return device
