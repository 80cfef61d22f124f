"""What each layer of a model keeps between steps, and the attention that holds it."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from samebits.kernels.attention.base import AttentionShape, Capacity, DeltaShape, PagedAttention
from samebits.kernels.attention.groups import ALL_KEYS, CacheGroups
from samebits.kernels.attention.hybrid import BlockPlan, HybridAttention, KeyLayer, LayerKind
from samebits.kernels.backends.selector import Selection
from samebits.kernels.backends.table import DELTA_RULES
from samebits.kernels.interface import KernelSet
from samebits.workers.models.rope import rotary_table, softmax_scale
from samebits.workers.models.spec import ModelSpec
from samebits.workers.parallel.shard import UNCUT, Shard


def _ropes(spec: ModelSpec) -> dict[object, int]:
    """Each rope and head size that has a table, and a layer that uses it."""
    layers = enumerate(map(spec.layer, range(spec.layers)))
    return {(layer.rope, layer.head_size): index for index, layer in layers if not layer.linear}


def rotary_tables(spec: ModelSpec, positions: int) -> list[Tensor]:
    return [rotary_table(spec, positions, layer) for layer in _ropes(spec).values()]


def layer_kinds(spec: ModelSpec, shard: Shard = UNCUT) -> list[LayerKind]:
    own, ropes, scale = shard.tensor.largest, list(_ropes(spec)), softmax_scale(spec)
    kinds: list[LayerKind] = []
    for layer in map(spec.layer, range(spec.layers)):
        if layer.linear and (delta := spec.delta):
            heads = own(delta.key_heads), own(delta.value_heads)
            kinds.append(DeltaShape(*heads, delta.key_size, delta.value_size, delta.taps))
            continue
        shape = AttentionShape(
            *(1, own(spec.heads), own(layer.kv_heads), layer.head_size, scale),
            latent_size=spec.latent.size if spec.latent else 0,
            window=layer.window,
            sinks=spec.sinks,
            value_norm=spec.value_norms,
            shares_pool=bool(spec.layer_specs),
        )
        kinds.append(KeyLayer(shape, ropes.index((layer.rope, layer.head_size)), layer.source))
    return kinds


def widest_shape(kinds: list[LayerKind]) -> AttentionShape:
    """What a backend is chosen for. It describes every layer, unless they share a pool."""
    shapes = (kind.shape for kind in kinds if isinstance(kind, KeyLayer))
    return replace(max(shapes, key=lambda shape: shape.head_size), layers=len(kinds))


def cache_groups(spec: ModelSpec, shard: Shard, block_size: int) -> CacheGroups:
    return BlockPlan.of(layer_kinds(spec, shard), block_size).groups if spec.layer_specs else ALL_KEYS


def build_attention(
    spec: ModelSpec, shard: Shard, selection: Selection, kernels: KernelSet[Any], capacity: Capacity
) -> PagedAttention:
    tables = rotary_tables(spec, capacity.length)
    if not spec.layer_specs:
        return selection.build(kernels, selection.shape, capacity, tables[0])
    plan = BlockPlan.of(layer_kinds(spec, shard), capacity.block_size)
    delta_rule = DELTA_RULES[selection.backend.device_type]
    return HybridAttention(kernels, plan, capacity, tables, selection.build, delta_rule)
