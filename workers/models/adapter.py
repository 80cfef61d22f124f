"""A PEFT adapter's tensors, each matched with the weight that it changes."""

import logging
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from samebits.errors import StartupError
from samebits.workers.checkpoints.expert_names import Place
from samebits.workers.checkpoints.files import ADAPTER_WEIGHTS
from samebits.workers.checkpoints.rows import Rows
from samebits.workers.checkpoints.stored import FLOATS, open_tensors
from samebits.workers.checkpoints.wrapped_names import text_model_name
from samebits.workers.models.adapter_config import AdapterConfig
from samebits.workers.models.load import expert_namings
from samebits.workers.models.spec import ModelSpec
from samebits.workers.models.weights import EMBEDDING, HEAD, describe_weights, is_spare

logger = logging.getLogger(__name__)

_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
_BASE_LAYER = re.compile(r"\.base_layer\b")
_STACKS = ("gate_up_proj", "down_proj")


class Factors(NamedTuple):
    lora_a: Tensor  # [rank, columns]
    lora_b: Tensor  # [rows, rank]
    scale: float


class Adapter:
    """Every tensor in its file is used or refused, unless it plays no part in generating from text."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.folder, self._spec = folder, spec
        self._config = AdapterConfig(folder)
        self._namings = expert_namings(spec)
        parts = {part.name: part for weight in describe_weights(spec).values() for part in weight.parts}
        self._known = {place.name: place for part in parts.values() for place in self._places(part)}
        self._known[HEAD] = self._known[EMBEDDING]._replace(name=HEAD)
        self._whole: dict[str, Any] = {}  # tensors that replace the base's, as with modules_to_save
        self._factors: dict[str, tuple[Any, Any, float]] = {}

        pairs: dict[str, dict[str, Any]] = defaultdict(dict)
        skipped = []
        for saved, tensor in open_tensors([folder / ADAPTER_WEIGHTS]).items():
            path = saved.removeprefix("base_model.model.")
            name = text_model_name(_BASE_LAYER.sub("", path))
            if name is None or is_spare(spec, name):
                skipped.append(saved)
            elif tensor.get_dtype() not in FLOATS:
                self._refuse(f"stores {saved} as {tensor.get_dtype()}. Save it in bf16, fp16 or fp32")
            elif factor := _FACTOR.fullmatch(path):
                pairs[factor[1]][factor[2]] = tensor
            else:
                self._add_whole(saved, name, tensor)
        for path, pair in pairs.items():
            self._add_factors(_BASE_LAYER.sub("", path), pair)
        self._check(list(parts.values()))
        if skipped:
            logger.warning(
                "Skipping %d of the adapter's tensors, such as %s, which generating from text does not use.",
                *(len(skipped), skipped[0]),
            )

    def replacement(self, part: Rows) -> Tensor | None:
        for place in self._places(part):
            if place.name in self._whole:
                rows: Tensor = place.take(self._whole[place.name], place.rows(part.span))
                return rows
        return None

    def factors(self, part: Rows) -> Factors | None:
        """With just the rows of B that `part` has."""
        for place in self._places(part):
            if place.name in self._factors:
                lora_a, lora_b, scale = self._factors[place.name]
                rows = place.rows(part.span)
                lora_b = lora_b[rows.start : rows.stop][:: rows.step]
                if not place.expert:
                    return Factors(lora_a[:], lora_b, scale)
                # PEFT orders A's rows by expert, and B's columns by rank.
                lora_b = lora_b[:, place.expert[0] :: place.shape[0]]
                first = place.expert[0] * lora_b.shape[1]
                return Factors(lora_a[first : first + lora_b.shape[1]], lora_b, scale)
        return None

    def _places(self, part: Rows) -> list[Place]:
        """Under any naming, since an adapter's is that of the transformers that trained it."""
        experts = self._spec.experts.count if self._spec.experts else 0
        return list(dict.fromkeys(naming.place(part.name, part.shape, experts) for naming in self._namings))

    def _add_whole(self, saved: str, name: str, tensor: Any) -> None:
        if "lora_embedding" in name:
            self._refuse(f"has {saved}. LoRA on the embedding is not implemented: use modules_to_save")
        if name not in self._known or name in self._whole:
            self._refuse(f"has a tensor that the model has no place for: {saved}. Check its base model")
        if tuple(tensor.get_shape()) != (shape := self._known[name].shape):
            self._refuse(
                f"gives {saved} the shape {tensor.get_shape()}, and the model has {list(shape)}. Check its "
                "base model. If the vocabulary was resized, save the resized base and serve that"
            )
        self._whole[name] = tensor

    def _add_factors(self, module: str, pair: dict[str, Any]) -> None:
        if len(pair) < 2:
            self._refuse(f"has only one of lora_A and lora_B for {module}. Save it again")
        a, b = (tuple(pair[factor].get_shape()) for factor in "AB")
        # Two stacks of one module differ only in how deep PEFT nests them, and in their shapes.
        for parameter in ("weight", *_STACKS):
            place = self._known.get(text_model_name(f"{module}.{parameter}") or "")
            if place is None or len(place.shape) != (3 if parameter in _STACKS else 2):
                continue
            *stack, rows, columns = place.shape
            rows, columns = (columns, rows) if place.transposed else (rows, columns)
            experts = stack[0] if stack else 1
            rank = a[0] // experts if a else 0
            if (a, b) == (
                (rank * experts, columns),
                (rows, rank * experts),
            ) and place.name not in self._factors:
                self._factors[place.name] = pair["A"], pair["B"], self._config.scale(module, parameter, rank)
                return
        self._refuse(
            f"has factors of the shapes {list(a)} and {list(b)} for {module}, which fit no matrix of the "
            "model. Check its base model"
        )

    def _check(self, parts: list[Rows]) -> None:
        if not (self._whole or self._factors):
            self._refuse("has no tensor for the language model. Save it again, with its weights gathered")
        for part in parts:
            for held in (self._whole, self._factors):
                if len(names := [place.name for place in self._places(part) if place.name in held]) > 1:
                    self._refuse(f"changes one weight twice, as {names[0]} and {names[1]}. Remove one")
        if self._spec.tied_embeddings:
            copies = [self._whole[name][:].bfloat16() for name in (EMBEDDING, HEAD) if name in self._whole]
            alike = not copies or (len(copies) == 2 and torch.equal(*copies))
            if not alike or self._factors.keys() & {EMBEDDING, HEAD}:
                self._refuse(
                    f"makes {HEAD} differ from {EMBEDDING}, and the model ties them. Leave both out of "
                    "target_modules and modules_to_save, or train on a copy of the base that unties them"
                )

    def _refuse(self, fault: str) -> NoReturn:
        raise StartupError(f"The adapter in {self.folder} {fault}.")
