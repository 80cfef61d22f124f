"""From a spec and a folder to a model on a kernel set."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from samebits.errors import StartupError
from samebits.kernels.attention.base import AttentionShape
from samebits.kernels.interface import DecoderKernels, KernelSet
from samebits.workers.checkpoints.dummy import DummyWeights
from samebits.workers.checkpoints.expert_names import ExpertNames
from samebits.workers.checkpoints.files import CONFIG
from samebits.workers.checkpoints.rows import Rows, WeightSource
from samebits.workers.checkpoints.stored import StoredWeights
from samebits.workers.models.caches import layer_kinds, widest_shape
from samebits.workers.models.decoder import Decoder, Model
from samebits.workers.models.families.registry import EXPERT_NAMINGS
from samebits.workers.models.layer_loader import LayerLoader
from samebits.workers.models.reader import DecoderWeights, WeightReader
from samebits.workers.models.spec import ModelSpec
from samebits.workers.models.weight import Weight, owner
from samebits.workers.models.weights import EMBEDDING, HEAD, describe_weights, is_spare
from samebits.workers.parallel.experts import ExpertExchange
from samebits.workers.parallel.shard import UNCUT, Shard
from samebits.workers.parallel.tensor import ALONE, TensorParallel
from samebits.workers.progress import progress

_ROWS_COMPARED_AT_ONCE = 4096


def attention_shape(spec: ModelSpec, shard: Shard = UNCUT) -> AttentionShape:
    return widest_shape(layer_kinds(spec, shard))


def load_model(
    spec: ModelSpec,
    source: Path | WeightSource,
    kernels: KernelSet[Any],
    *,
    dummy: bool = False,
    shard: Shard = UNCUT,
    tensor: TensorParallel = ALONE,
    exchange: ExpertExchange | None = None,
) -> Model:
    """Loads this rank's `shard`, with no word to the other ranks."""
    if dummy:
        source = DummyWeights(kernels.device, fp8=spec.uses_fp8)
    elif isinstance(source, Path):
        source = open_checked(spec, source, shard, kernels.device)
    weights = describe_weights(spec, shard)
    progress.begin("Loading the weights", total=sum(name == owner(name) for name in weights))
    reader = WeightReader(weights, source, kernels)
    decoder = build_decoder(spec, reader, kernels, shard, tensor, exchange)
    return Model(**vars(decoder), digest=reader.digest, weight_bytes=reader.nbytes, held=tuple(reader.held))


def build_decoder(
    spec: ModelSpec,
    reader: DecoderWeights,
    kernels: DecoderKernels[Any],
    shard: Shard = UNCUT,
    tensor: TensorParallel = ALONE,
    exchange: ExpertExchange | None = None,
) -> Decoder:
    embedding = reader.bf16_matrix("embedding")
    head = embedding if spec.tied_embeddings else reader.matrix("head")
    per_layer = None
    if spec.per_layer_size:
        table, projection = reader.bf16_matrix("per_layer_embedding"), reader.matrix("per_layer_projection")
        per_layer = table, projection, reader.vector("per_layer_gain")
    loader = LayerLoader(spec, reader, shard, tensor, exchange)
    layers = tuple(loader.layer(layer) for layer in range(spec.layers))
    return Decoder(spec, kernels, embedding, per_layer, layers, reader.vector("final_gain"), head, tensor)


def open_checked(spec: ModelSpec, folder: Path, shard: Shard, device: torch.device) -> StoredWeights:
    stored = _open(spec, folder, device, partial=False)
    if not _check(spec, stored, describe_weights(spec).values(), shard, device):
        raise StartupError(
            f"{folder / CONFIG} ties the embeddings, but {HEAD} differs from {EMBEDDING}. "
            "Set tie_word_embeddings to false to use both."
        )
    stored.read_ahead(weight.parts for weight in describe_weights(spec, shard).values())
    return stored


def open_some(
    spec: ModelSpec, source: Path | Mapping[str, torch.Tensor], shard: Shard, device: torch.device
) -> tuple[StoredWeights, set[str]]:
    """Some of a model's tensors, and the names of the weights that they make up. Each must be whole."""
    stored, weights = _open(spec, source, device, partial=True), describe_weights(spec)
    names = {
        owner(name)
        for name, weight in weights.items()
        if any(stored.place(part).name in stored for part in weight.parts)
    }
    if spec.tied_embeddings and HEAD in stored:
        names.add("embedding")
    needed = [weight for name, weight in weights.items() if owner(name) in names]
    if not _check(spec, stored, needed, shard, device):
        raise StartupError(f"this model ties its embeddings, but {HEAD} differs from {EMBEDDING}. Omit it.")
    stored.read_ahead(
        weight.parts for name, weight in describe_weights(spec, shard).items() if owner(name) in names
    )
    return stored, names


def expert_namings(spec: ModelSpec) -> list[ExpertNames]:
    """A stack's name alone does not say how its rows are ordered."""
    interleaved = spec.experts is not None and spec.experts.biases
    return [naming for naming in dict.fromkeys(EXPERT_NAMINGS) if naming.interleaved == interleaved]


def _open(
    spec: ModelSpec, source: Path | Mapping[str, torch.Tensor], device: torch.device, *, partial: bool
) -> StoredWeights:
    experts = spec.experts.count if spec.experts else 0
    return StoredWeights(
        source,
        device,
        experts=experts,
        expert_namings=expert_namings(spec),
        fp8=spec.uses_fp8,
        partial=partial,
    )


def _check(
    spec: ModelSpec, stored: StoredWeights, weights: Iterable[Weight], shard: Shard, device: torch.device
) -> bool:
    """Raises unless the tensors are those of `weights`. Returns whether a tied head is the embedding."""
    needed = [(part, weight.dtype) for weight in weights for part in weight.parts]
    tables = [
        Rows.whole(name, spec.vocab_size, spec.hidden_size).cut(shard.tensor) for name in (EMBEDDING, HEAD)
    ]
    # Some tied checkpoints store a copy of the embedding as their head.
    copied = spec.tied_embeddings and HEAD in stored
    if copied:
        needed.append((tables[1], torch.bfloat16))
    stored.check(needed, lambda name: is_spare(spec, name))
    return not copied or device.type == "meta" or _same_rows(stored, *tables)


def _same_rows(stored: StoredWeights, first: Rows, second: Rows) -> bool:
    def bits(part: Rows, start: int) -> torch.Tensor:
        return stored.read([part[start : start + _ROWS_COMPARED_AT_ONCE]], torch.bfloat16).view(torch.int16)

    starts = range(0, len(first.span), _ROWS_COMPARED_AT_ONCE)
    return all(torch.equal(bits(first, start), bits(second, start)) for start in starts)
