"""From a spec and a folder to a model on a kernel set."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from samebits.errors import StartupError
from samebits.kernels.attention.base import AttentionShape, HeadNorms, LatentWeights
from samebits.kernels.interface import DecoderKernels, KernelSet, Routing
from samebits.workers.checkpoints.dummy import DummyWeights
from samebits.workers.checkpoints.files import CONFIG
from samebits.workers.checkpoints.rows import Rows, WeightSource
from samebits.workers.checkpoints.stored import StoredWeights
from samebits.workers.models.decoder import (
    Decoder,
    Experts,
    HeadBlock,
    LatentBlock,
    Layer,
    Mixture,
    Mlp,
    Model,
    QueryUp,
    SpreadExperts,
    SpreadMixture,
)
from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.families.registry import EXPERT_NAMINGS
from samebits.workers.models.reader import DecoderWeights, WeightReader
from samebits.workers.models.rope import softmax_scale
from samebits.workers.models.spec import LatentSpec, ModelSpec
from samebits.workers.models.weights import EMBEDDING, HEAD, Weight, describe_weights, is_spare
from samebits.workers.parallel.experts import ExpertExchange
from samebits.workers.parallel.shard import UNCUT, Shard
from samebits.workers.parallel.tensor import ALONE, TensorParallel
from samebits.workers.progress import progress

# DeepSeek's code and transformers use this for MLA's inner norms, whatever rms_norm_eps says.
_LATENT_EPSILON = 1e-6
_ROWS_COMPARED_AT_ONCE = 4096
# Listed here because a trainer calls `build_decoder` under torch.compile, which cannot trace `fields`.
_ROUTING_FIELDS = tuple(field.name for field in fields(Routing))


def attention_shape(spec: ModelSpec, shard: Shard = UNCUT) -> AttentionShape:
    heads, kv_heads = shard.tensor.largest(spec.heads), shard.tensor.largest(spec.kv_heads)
    latent_size = spec.latent.size if spec.latent else 0
    return AttentionShape(spec.layers, heads, kv_heads, spec.head_size, softmax_scale(spec), latent_size)


def load_model(
    spec: ModelSpec,
    folder: Path,
    kernels: KernelSet[Any],
    *,
    dummy: bool,
    shard: Shard = UNCUT,
    tensor: TensorParallel = ALONE,
    exchange: ExpertExchange | None = None,
) -> Model:
    """Loads this rank's `shard`, with no word to the other ranks."""
    source: WeightSource
    if dummy:
        source = DummyWeights(kernels.device, fp8=spec.uses_fp8)
    else:
        source = open_checked(spec, folder, shard, kernels.device)
    weights = describe_weights(spec, shard)
    # A bias is read with its matrix.
    progress.begin("Loading the weights", total=sum(not name.endswith(".bias") for name in weights))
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
    gains = [reader.vector(f"{layer}.attention_gain") for layer in range(spec.layers)]
    gains.append(reader.vector("final_gain"))
    loader = LayerLoader(spec, reader, shard, tensor, exchange)
    layers = tuple(loader.layer(layer, gains[layer + 1]) for layer in range(spec.layers))
    return Decoder(spec, kernels, embedding, gains[0], layers, head, tensor)


def open_checked(spec: ModelSpec, folder: Path, shard: Shard, device: torch.device) -> StoredWeights:
    stored = _open(spec, folder, device, partial=False)
    if not _check(spec, stored, describe_weights(spec).values(), shard, device):
        raise StartupError(
            f"{folder / CONFIG} ties the embeddings, but {HEAD} differs from {EMBEDDING}. "
            "Set tie_word_embeddings to false to use both."
        )
    return stored


def open_some(
    spec: ModelSpec, source: Path | Mapping[str, torch.Tensor], shard: Shard, device: torch.device
) -> tuple[StoredWeights, set[str]]:
    """Some of a model's tensors, and the names of the weights that they make up. Each must be whole."""
    stored, weights = _open(spec, source, device, partial=True), describe_weights(spec)
    names = {
        name.removesuffix(".bias")
        for name, weight in weights.items()
        if any(stored.place(part).name in stored for part in weight.parts)
    }
    if spec.tied_embeddings and HEAD in stored:
        names.add("embedding")
    needed = [weight for name, weight in weights.items() if name.removesuffix(".bias") in names]
    if not _check(spec, stored, needed, shard, device):
        raise StartupError(f"this model ties its embeddings, but {HEAD} differs from {EMBEDDING}. Omit it.")
    return stored, names


def _open(
    spec: ModelSpec, source: Path | Mapping[str, torch.Tensor], device: torch.device, *, partial: bool
) -> StoredWeights:
    experts = spec.experts.count if spec.experts else 0
    return StoredWeights(
        source, device, experts=experts, expert_namings=EXPERT_NAMINGS, fp8=spec.uses_fp8, partial=partial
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


@dataclass(frozen=True)
class LayerLoader:
    spec: ModelSpec
    reader: DecoderWeights
    shard: Shard
    tensor: TensorParallel
    exchange: ExpertExchange | None

    def layer(self, layer: int, next_gain: torch.Tensor) -> Layer:
        spec = self.spec
        attend = self._latent(spec.latent, layer) if spec.latent else self._heads(layer)
        mlp: Mlp | Mixture | SpreadMixture
        if spec.experts and layer in spec.experts.layers:
            mlp = self._mixture(spec.experts, layer)
        else:
            mlp = self._mlp(f"{layer}.mlp", self.tensor)
        return Layer(attend, self.reader.vector(f"{layer}.mlp_gain"), mlp, next_gain)

    def _heads(self, layer: int) -> HeadBlock:
        reader, norms = self.reader, None
        if self.spec.head_norms:
            gains = reader.vector(f"{layer}.query_gain"), reader.vector(f"{layer}.key_gain")
            norms = HeadNorms(*gains, self.spec.epsilon)
        qkv, output = reader.matrix(f"{layer}.qkv"), reader.matrix(f"{layer}.output")
        return HeadBlock(layer, qkv, norms, output, self.tensor)

    def _latent(self, latent: LatentSpec, layer: int) -> LatentBlock:
        reader, query_up = self.reader, None
        if latent.query_rank:
            query_up = QueryUp(reader.vector(f"{layer}.query_gain"), reader.matrix(f"{layer}.query_up"))
        weights = LatentWeights(
            gain=reader.vector(f"{layer}.latent_gain"),
            epsilon=_LATENT_EPSILON,
            key_up=reader.bf16_matrix(f"{layer}.key_up", transposed=True),
            value_up=reader.bf16_matrix(f"{layer}.value_up"),
        )
        down, output = reader.matrix(f"{layer}.down"), reader.matrix(f"{layer}.output")
        return LatentBlock(layer, down, query_up, weights, output, self.tensor)

    def _mlp(self, name: str, tensor: TensorParallel) -> Mlp:
        return Mlp(self.reader.matrix(f"{name}.gate_up"), self.reader.matrix(f"{name}.down"), tensor)

    def _mixture(self, spec: ExpertSpec, layer: int) -> Mixture | SpreadMixture:
        reader, exchange = self.reader, self.exchange
        tensor = ALONE if exchange else self.tensor
        count = len(self.shard.experts_on(self.shard.experts.index, spec.count))
        gate_up, down = reader.matrix(f"{layer}.experts.gate_up"), reader.matrix(f"{layer}.experts.down")
        here = Experts(count, gate_up, down, tensor)
        mixture = Mixture(
            router=reader.matrix(f"{layer}.router"),
            router_bias=reader.vector(f"{layer}.router_bias") if spec.router_bias else None,
            routing=Routing(**{name: getattr(spec, name) for name in _ROUTING_FIELDS}),
            experts=SpreadExperts(here, exchange) if exchange else here,
            shared=self._mlp(f"{layer}.shared", tensor) if spec.shared_width else None,
        )
        return SpreadMixture(mixture, exchange) if exchange else mixture
