"""From a layer's weights to its blocks."""

import math
from dataclasses import dataclass, fields

from torch import Tensor

from samebits.kernels.attention.base import DeltaWeights, HeadNorms, LatentWeights
from samebits.kernels.interface import Activation, Routing
from samebits.workers.models.attention_blocks import DeltaBlock, HeadBlock, LatentBlock, QueryUp
from samebits.workers.models.decoder import Beside, Layer, PerLayerBlock
from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.mlp_blocks import (
    Experts,
    Mixture,
    MixtureNorms,
    Mlp,
    SpreadExperts,
    SpreadMixture,
)
from samebits.workers.models.reader import DecoderWeights
from samebits.workers.models.spec import LatentSpec, ModelSpec
from samebits.workers.parallel.experts import ExpertExchange
from samebits.workers.parallel.shard import Shard
from samebits.workers.parallel.tensor import ALONE, TensorParallel

# DeepSeek's code and transformers use this for MLA's inner norms, whatever rms_norm_eps says.
_LATENT_EPSILON = 1e-6
# Listed here because a trainer loads layers under torch.compile, which cannot trace `fields`.
_ROUTING_FIELDS = tuple(field.name for field in fields(Routing))


@dataclass(frozen=True)
class LayerLoader:
    spec: ModelSpec
    reader: DecoderWeights
    shard: Shard
    tensor: TensorParallel
    exchange: ExpertExchange | None

    def layer(self, layer: int) -> Layer:
        spec, reader = self.spec, self.reader

        def vector(name: str, present: bool = True) -> Tensor | None:
            return reader.vector(f"{layer}.{name}") if present else None

        attend: HeadBlock | LatentBlock | DeltaBlock
        if spec.latent:
            attend = self._latent(spec.latent, layer)
        else:
            attend = self._delta(layer) if spec.layer(layer).linear else self._heads(layer)
        experts = spec.experts if spec.has_experts(layer) else None
        return Layer(
            attention_gain=vector("attention_gain", spec.norms != "after"),
            attend=attend,
            attention_output_gain=vector("attention_output_gain", spec.norms != "before"),
            mlp_gain=vector("mlp_gain", spec.norms != "after"),
            mlp=self._mixture(experts, layer) if experts else self._mlp(f"{layer}.mlp", self.tensor),
            beside=self._beside(layer) if experts and experts.beside_mlp else None,
            mlp_output_gain=vector("mlp_output_gain", spec.norms != "before"),
            per_layer=self._per_layer(layer) if spec.per_layer_size else None,
            scale=vector("scale", spec.layer_scales),
        )

    def _heads(self, layer: int) -> HeadBlock:
        spec, reader, norms = self.spec, self.reader, None
        if spec.head_norms or spec.wide_norms:
            gain = reader.vector(f"{layer}.query_gain")
            has_keys = spec.layer(layer).source is None
            norms = HeadNorms(gain, reader.vector(f"{layer}.key_gain") if has_keys else gain, spec.epsilon)
        return HeadBlock(
            *(layer, reader.matrix(f"{layer}.qkv"), reader.matrix(f"{layer}.output"), self.tensor),
            query_width=self.shard.tensor.largest(spec.heads) * spec.layer(layer).head_size,
            norms=norms,
            wide_norms=spec.wide_norms,
            gated=spec.output_gate,
            sinks=reader.vector(f"{layer}.sinks") if spec.sinks else None,
        )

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

    def _delta(self, layer: int) -> DeltaBlock:
        inputs, gates, output = (
            self.reader.matrix(f"{layer}.{name}") for name in ("inputs", "gates", "output")
        )
        weights = DeltaWeights(*[self.reader.vector(f"{layer}.{name}") for name in DeltaWeights._fields])
        gain = self.reader.vector(f"{layer}.output_gain")
        return DeltaBlock(layer, inputs, gates, weights, gain, self.spec.epsilon, output, self.tensor)

    @property
    def _activation(self) -> Activation:
        given = self.spec.activation
        return Activation(given.kind, given.slope, given.limit)

    def _mlp(self, name: str, tensor: TensorParallel) -> Mlp:
        gate_up, down = self.reader.matrix(f"{name}.gate_up"), self.reader.matrix(f"{name}.down")
        return Mlp(gate_up, down, tensor, self._activation)

    def _mixture(self, spec: ExpertSpec, layer: int) -> Mixture | SpreadMixture:
        reader, exchange = self.reader, self.exchange
        tensor = ALONE if exchange else self.tensor
        count = len(self.shard.experts_on(self.shard.experts.index, spec.count))
        gate_up, down = reader.matrix(f"{layer}.experts.gate_up"), reader.matrix(f"{layer}.experts.down")
        here = Experts(count, gate_up, down, tensor, self._activation)
        mixture = Mixture(
            router=reader.matrix(f"{layer}.router"),
            router_bias=reader.vector(f"{layer}.router_bias") if spec.router_bias else None,
            routing=Routing(**{name: getattr(spec, name) for name in _ROUTING_FIELDS}),
            experts=SpreadExperts(here, exchange) if exchange else here,
            shared=self._mlp(f"{layer}.shared", tensor) if spec.shared_width else None,
            shared_gate=reader.matrix(f"{layer}.shared_gate") if spec.shared_gate else None,
            norms=self._mixture_norms(layer) if spec.beside_mlp else None,
        )
        return SpreadMixture(mixture, exchange) if exchange else mixture

    def _mixture_norms(self, layer: int) -> MixtureNorms:
        return MixtureNorms(
            router_gain=self.reader.vector(f"{layer}.router_gain"),
            router_scale=1 / math.sqrt(self.spec.hidden_size),
            gain=self.reader.vector(f"{layer}.experts_gain"),
            epsilon=self.spec.epsilon,
            expert_scales=self.reader.vector(f"{layer}.expert_scales"),
        )

    def _beside(self, layer: int) -> Beside:
        gains = [self.reader.vector(f"{layer}.{name}_output_gain") for name in ("dense", "experts")]
        return Beside(self._mlp(f"{layer}.mlp", self.tensor), *gains)

    def _per_layer(self, layer: int) -> PerLayerBlock:
        gate, output = (self.reader.matrix(f"{layer}.per_layer_{name}") for name in ("gate", "output"))
        return PerLayerBlock(gate, output, self.reader.vector(f"{layer}.per_layer_gain"))
