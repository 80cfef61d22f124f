"""From a spec and a folder to a model on a kernel set."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from samebits.kernels.attention.base import AttentionShape, HeadNorms, LatentWeights
from samebits.kernels.errors import StartupError
from samebits.kernels.interface import KernelSet, Routing
from samebits.workers.checkpoints.dummy import DummyWeights
from samebits.workers.checkpoints.files import CONFIG
from samebits.workers.checkpoints.rows import Rows, WeightSource
from samebits.workers.checkpoints.stored import StoredWeights
from samebits.workers.models.decoder import HeadBlock, LatentBlock, Layer, Mixture, Mlp, Model, QueryUp
from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.reader import WeightReader
from samebits.workers.models.rope import softmax_scale
from samebits.workers.models.spec import LatentSpec, ModelSpec
from samebits.workers.models.weights import EMBEDDING, HEAD, Weight, describe_weights, is_spare

# DeepSeek's code and transformers use this for MLA's inner norms, whatever rms_norm_eps says.
_LATENT_EPSILON = 1e-6
_ROWS_COMPARED_AT_ONCE = 4096


def attention_shape(spec: ModelSpec) -> AttentionShape:
    latent_size = spec.latent.size if spec.latent else 0
    return AttentionShape(
        spec.layers, spec.heads, spec.kv_heads, spec.head_size, softmax_scale(spec), latent_size
    )


def load_model(spec: ModelSpec, folder: Path, kernels: KernelSet[Any], *, dummy: bool) -> Model:
    weights = describe_weights(spec)
    source: WeightSource
    if dummy:
        source = DummyWeights(kernels.device, fp8=spec.uses_fp8)
    else:
        source = _open_checked(spec, folder, weights, kernels.device)
    reader = WeightReader(weights, source, kernels)

    embedding = reader.bf16_matrix("embedding")
    head = embedding if spec.tied_embeddings else reader.matrix("head")
    gains = [reader.vector(f"{layer}.attention_gain") for layer in range(spec.layers)]
    gains.append(reader.vector("final_gain"))
    layers = tuple(_load_layer(spec, reader, layer, gains[layer + 1]) for layer in range(spec.layers))
    return Model(spec, kernels, embedding, gains[0], layers, head, reader.digest.hexdigest(), reader.nbytes)


def _open_checked(
    spec: ModelSpec, folder: Path, weights: dict[str, Weight], device: torch.device
) -> StoredWeights:
    stored = StoredWeights(
        folder, device, experts=spec.experts.count if spec.experts else 0, fp8=spec.uses_fp8
    )
    needed = [(part, weight.dtype) for weight in weights.values() for part in weight.parts]
    tables = [Rows.whole(name, spec.vocab_size, spec.hidden_size) for name in (EMBEDDING, HEAD)]
    # Some tied checkpoints store a copy of the embedding as their head.
    copied = spec.tied_embeddings and HEAD in stored
    if copied:
        needed.append((tables[1], torch.bfloat16))
    stored.check(needed, lambda name: is_spare(spec, name))
    if copied and device.type != "meta" and not _same_rows(stored, *tables):
        raise StartupError(
            f"{folder / CONFIG} ties the embeddings, but {HEAD} differs from {EMBEDDING}. "
            "Set tie_word_embeddings to false to use both."
        )
    return stored


def _same_rows(stored: StoredWeights, first: Rows, second: Rows) -> bool:
    def bits(part: Rows, start: int) -> torch.Tensor:
        return stored.read([part[start : start + _ROWS_COMPARED_AT_ONCE]], torch.bfloat16).view(torch.int16)

    starts = first.span[::_ROWS_COMPARED_AT_ONCE]
    return all(torch.equal(bits(first, start), bits(second, start)) for start in starts)


def _load_layer(spec: ModelSpec, reader: WeightReader, layer: int, next_gain: torch.Tensor) -> Layer:
    attend = _load_latent(spec.latent, reader, layer) if spec.latent else _load_heads(spec, reader, layer)
    mlp: Mlp | Mixture
    if spec.experts and layer in spec.experts.layers:
        mlp = _load_mixture(spec.experts, reader, layer)
    else:
        mlp = _load_mlp(reader, f"{layer}.mlp")
    return Layer(attend, reader.vector(f"{layer}.mlp_gain"), mlp, next_gain)


def _load_heads(spec: ModelSpec, reader: WeightReader, layer: int) -> HeadBlock:
    norms = None
    if spec.head_norms:
        norms = HeadNorms(
            reader.vector(f"{layer}.query_gain"), reader.vector(f"{layer}.key_gain"), spec.epsilon
        )
    return HeadBlock(layer, reader.matrix(f"{layer}.qkv"), norms, reader.matrix(f"{layer}.output"))


def _load_latent(latent: LatentSpec, reader: WeightReader, layer: int) -> LatentBlock:
    query_up = None
    if latent.query_rank:
        query_up = QueryUp(reader.vector(f"{layer}.query_gain"), reader.matrix(f"{layer}.query_up"))
    weights = LatentWeights(
        gain=reader.vector(f"{layer}.latent_gain"),
        epsilon=_LATENT_EPSILON,
        key_up=reader.bf16_matrix(f"{layer}.key_up", transposed=True),
        value_up=reader.bf16_matrix(f"{layer}.value_up"),
    )
    return LatentBlock(
        layer, reader.matrix(f"{layer}.down"), query_up, weights, reader.matrix(f"{layer}.output")
    )


def _load_mlp(reader: WeightReader, name: str) -> Mlp:
    return Mlp(reader.matrix(f"{name}.gate_up"), reader.matrix(f"{name}.down"))


def _load_mixture(experts: ExpertSpec, reader: WeightReader, layer: int) -> Mixture:
    return Mixture(
        router=reader.matrix(f"{layer}.router"),
        router_bias=reader.vector(f"{layer}.router_bias") if experts.router_bias else None,
        routing=Routing(**{field.name: getattr(experts, field.name) for field in fields(Routing)}),
        gate_up=reader.matrix(f"{layer}.experts.gate_up"),
        down=reader.matrix(f"{layer}.experts.down"),
        shared=_load_mlp(reader, f"{layer}.shared") if experts.shared_width else None,
    )
