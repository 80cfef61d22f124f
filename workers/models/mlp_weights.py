"""The weights of MLPs and of experts."""

from dataclasses import replace

import torch

from samebits.kernels.arithmetic import MXFP4_BLOCK
from samebits.workers.checkpoints.rows import Rows
from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.spec import ModelSpec
from samebits.workers.models.weight import Described, Weight, gain, joined, last, whole
from samebits.workers.parallel.shard import UNCUT, Shard


def mlps(shard: Shard, name: str, modules: list[str], hidden: int, width: int) -> Described:
    gate_up = (f"{module}.{role}_proj.weight" for module in modules for role in ("gate", "up"))
    down = (f"{module}.down_proj.weight" for module in modules)
    yield f"{name}.gate_up", joined(Rows.whole(tensor, width, hidden).cut(shard.tensor) for tensor in gate_up)
    yield f"{name}.down", last(shard, [Rows.whole(tensor, hidden, width) for tensor in down])


def mixture(spec: ModelSpec, shard: Shard, experts: ExpertSpec, layer: str) -> Described:
    prefix, hidden = f"{layer}.mlp", spec.hidden_size
    yield "router", whole(f"{prefix}.gate.weight", experts.count, hidden)
    if experts.biases:
        yield "router.bias", whole(f"{prefix}.gate.bias", experts.count)
    if experts.router_bias:
        bias = Rows.whole(f"{prefix}.gate.e_score_correction_bias", experts.count)
        yield "router_bias", Weight((bias,), dtype=torch.float32)
    held = shard.experts_on(shard.experts.index, experts.count)
    cutting = UNCUT if shard.spreads_experts else shard
    modules = [f"{prefix}.experts.{expert}" for expert in held]
    for name, weight in mlps(cutting, "experts", modules, hidden, experts.width):
        if shard.spreads_experts:
            weight = replace(weight, parts=tuple(replace(part, share=shard.experts) for part in weight.parts))
        yield from _stack(name, replace(weight, stack=len(held)), spec.uses_mxfp4, experts.biases)
    if experts.shared_width:
        modules = [f"{prefix}.shared_expert" if experts.shared_gate else f"{prefix}.shared_experts"]
        yield from mlps(cutting, "shared", modules, hidden, experts.shared_width)
    if experts.shared_gate:
        yield "shared_gate", whole(f"{prefix}.shared_expert_gate.weight", 1, hidden)
    if experts.beside_mlp:
        yield "router_gain", whole(f"{layer}.router.scale", hidden)
        yield "expert_scales", whole(f"{layer}.router.per_expert_scale", experts.count)
        yield "experts_gain", gain(spec, f"{layer}.pre_feedforward_layernorm_2", hidden)
        yield "dense_output_gain", gain(spec, f"{layer}.post_feedforward_layernorm_1", hidden)
        yield "experts_output_gain", gain(spec, f"{layer}.post_feedforward_layernorm_2", hidden)


def mxfp4_parts(part: Rows) -> tuple[Rows, Rows]:
    """The same rows of a matrix's codes, and of its exponents."""
    shape = part.shape[0], part.columns // MXFP4_BLOCK
    codes = replace(part, name=f"{part.name}_blocks", shape=(*shape, MXFP4_BLOCK // 2))
    return codes, replace(part, name=f"{part.name}_scales", shape=shape)


def _stack(name: str, weight: Weight, mxfp4: bool, biases: bool) -> Described:
    if mxfp4:
        codes, exponents = zip(*map(mxfp4_parts, weight.parts), strict=True)
        yield name, replace(weight, parts=codes, dtype=torch.uint8)
        yield f"{name}.scales", replace(weight, parts=exponents, dtype=torch.uint8)
    else:
        yield name, weight
    if biases and not weight.columns.index:  # a sum over ranks takes it once
        parts = (
            replace(p, name=p.name.removesuffix("weight") + "bias", shape=p.shape[:1]) for p in weight.parts
        )
        yield f"{name}.bias", joined(parts)
