"""Where a transformers model holds the weights that the server's decoder takes."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samebits.errors import StartupError
from samebits.workers.checkpoints.expert_names import Place
from samebits.workers.checkpoints.files import CONFIG
from samebits.workers.checkpoints.rows import Rows
from samebits.workers.models.caches import layer_kinds, rotary_tables
from samebits.workers.models.families.registry import FAMILIES
from samebits.workers.models.load import attention_shape
from samebits.workers.models.spec import ModelSpec
from samebits.workers.models.spec_reader import read_spec
from samebits.workers.models.weights import EMBEDDING, HEAD, describe_weights
from samebits.workers.training.adapters import Fetch, refuse, served_tensor
from samebits.workers.training.parameters import ParameterReader, Recipe


def write_config(config: Any, folder: Path) -> None:
    """The config.json of a model as it is in memory."""
    plain = config.to_dict()
    for key in ("architectures", "quantization_config"):  # they describe the files that it came from
        plain.pop(key, None)
    type(config).from_dict(plain).to_json_file(folder / CONFIG)


def _read_spec(config: Any) -> ModelSpec:
    """Through a file, so that it is read just as a server reads it."""
    with tempfile.TemporaryDirectory() as scratch:
        write_config(config, Path(scratch))
        try:
            return read_spec(Path(scratch))
        except StartupError as error:
            raise StartupError(str(error).replace(str(Path(scratch, CONFIG)), "The model's config")) from None


def backbone(model: Any) -> Any:
    """The module with the decoder's layers, which a multimodal model holds beside its towers."""
    return getattr(model.model, "language_model", model.model)


def _unsharded(tensor: Tensor, name: str) -> Tensor:
    if isinstance(tensor, DTensor):
        refuse(
            f"{name}, which is still sharded as its layer runs,",
            "Apply fully_shard to whole decoder layers and to the model, and no tensor parallelism.",
        )
    return as_it_is(tensor, name)


def _gathered(tensor: Tensor, name: str) -> Tensor:
    if isinstance(tensor, DTensor):
        sharded = cast(DTensor, tensor.to(tensor.device_mesh.device_type))  # FSDP may have offloaded it
        tensor = sharded.full_tensor()
    return as_it_is(tensor, name)


def as_it_is(tensor: Tensor, name: str) -> Tensor:
    if tensor.dtype not in (torch.float32, torch.bfloat16):
        refuse(f"{name} in {tensor.dtype}", "Load the model unquantised, in torch.float32 or torch.bfloat16.")
    return tensor


class Binding:
    """It holds no module or parameter, since FSDP and PEFT replace those. Each call looks them up."""

    def __init__(self, config: Any) -> None:
        self.spec = spec = _read_spec(config)
        self.shape = attention_shape(spec)
        self.kinds = layer_kinds(spec)
        self.sources = {layer.source for layer in spec.layer_specs}  # whose keys later layers read
        naming = FAMILIES[config.get_text_config().model_type].in_memory_experts

        def place(part: Rows) -> Place:
            return naming.place(part.name, part.shape, spec.experts.count if spec.experts else 0)

        weights = describe_weights(spec)
        self._recipes = {name: Recipe.of(weight, place) for name, weight in weights.items()}
        self.served_as = {name: recipe.dtype for recipe in self._recipes.values() for name in recipe.names}
        self._shapes = dict(place(part)[:2] for weight in weights.values() for part in weight.parts)
        self._shapes[HEAD] = self._shapes[EMBEDDING]
        self._in_layer = [
            [name for name in self.served_as if name.startswith(f"model.layers.{layer}.")]
            for layer in range(spec.layers)
        ]
        # As integers, because FSDP casts a layer's float inputs.
        self._rotaries = [table.view(torch.int32) for table in rotary_tables(spec, spec.max_positions)]

    def rotaries(self, device: torch.device) -> list[Tensor]:
        if self._rotaries[0].device != device:
            with torch.inference_mode(False):  # a later backward pass will save it
                self._rotaries = [table.to(device) for table in self._rotaries]
        return self._rotaries

    def tensor(self, module: nn.Module, name: str, depth: int = 0, fetch: Fetch = _unsharded) -> Tensor:
        """`module` is the one that the first `depth` parts of `name` lead to."""
        *path, attribute = name.split(".")[depth:]
        for step in path:
            module = getattr(module, step)
        tensor = served_tensor(module, attribute, name, fetch)
        if tensor.shape != self._shapes[name]:
            raise StartupError(
                f"{name} has the shape {list(tensor.shape)}, and the config gave {list(self._shapes[name])}. "
                "Call make_exact after you have resized the model."
            )
        return tensor

    def layer_reader(self, module: nn.Module, layer: int) -> ParameterReader:
        tensors = {name: self.tensor(module, name, depth=3) for name in self._in_layer[layer]}
        return ParameterReader(self._recipes, tensors)

    def reader(self, module: nn.Module, name: str, weight: str) -> ParameterReader:
        """For a module whose one tensor is `name`, and makes the decoder's `weight`."""
        [source] = self._recipes[weight].names
        return ParameterReader(self._recipes, {source: self.tensor(module, name, depth=name.count("."))})

    @torch.no_grad()
    def served_weights(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        for name, dtype in self.served_as.items():
            holder, depth = (model, 0) if name == HEAD else (backbone(model), 1)
            yield name, self.tensor(holder, name, depth, _gathered).to(dtype, copy=True)
