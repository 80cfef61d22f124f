"""Gemma 4: Gemma 3 with wider full layers, shared keys, embeddings for each layer, and maybe experts."""

from dataclasses import replace

from samebits.workers.checkpoints.expert_names import ExpertNames
from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.families import gemma3_text
from samebits.workers.models.families.base import FULL, SLIDING, every_nth_full
from samebits.workers.models.settings import Settings
from samebits.workers.models.spec import LayerSpec, ModelSpec

_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_EXPERTS = ExpertNames(
    router="router.proj.weight",
    gate="experts.gate_up_proj",
    up="experts.gate_up_proj",
    down="experts.down_proj",
)


def _read_experts(config: Settings, layers: int) -> ExpertSpec | None:
    if not config.flag("enable_moe_block"):
        return None
    return ExpertSpec(
        layers=tuple(range(layers)),
        count=config.integer("num_experts"),
        width=config.integer("moe_intermediate_size"),
        top_k=config.integer("top_k_experts"),
        normalize=True,
        beside_mlp=True,
    )


def _with_own_heads(config: Settings, layer: LayerSpec, index: int, kind: str) -> LayerSpec:
    """transformers once had two keys for all full layers, and now lists the layers."""
    same = kind == FULL and config.flag("attention_k_eq_v")
    size, heads = layer.head_size, layer.kv_heads
    if config.has("per_layer_config"):
        listed = config.section("per_layer_config")
        own = listed.section(next((key for key in listed.values if key.lstrip("0") == str(index or "")), ""))
        for key in own.values.keys() - {"head_dim", "num_key_value_heads"}:
            own.refuse(key)
        size, heads = own.integer("head_dim", size), own.integer("num_key_value_heads", heads)
    elif kind == FULL:
        size = config.integer("global_head_dim", 512)
        heads = config.integer("num_global_key_value_heads", heads) if same else heads
    return replace(layer, head_size=size, kv_heads=heads, values_from_keys=same)


def _finish(config: Settings, spec: ModelSpec, types: list[str]) -> ModelSpec:
    if types[-1] != FULL:  # transformers would make it so
        config.invalid("layer_types", f"a list that ends in {FULL}")
    layers = [_with_own_heads(config, spec.layer(index), index, kind) for index, kind in enumerate(types)]
    owners = max(spec.layers - config.integer("num_kv_shared_layers", 0, least=0), 0)
    latest = {kind: index for index, kind in enumerate(types[:owners])}
    width = spec.mlp_width * (2 if config.flag("use_double_wide_mlp") else 1)
    for index in range(owners, spec.layers):
        if types[index] not in latest:
            config.invalid("num_kv_shared_layers", "so small that a layer of each type has keys of its own")
        layers[index] = replace(layers[latest[types[index]]], source=latest[types[index]], mlp_width=width)
    if per_layer_size := config.integer("hidden_size_per_layer_input", 0, least=0):
        config.choice("vocab_size_per_layer_input", [spec.vocab_size])
    return replace(
        gemma3_text.with_gemma_blocks(config, spec, 1.0),
        layer_specs=tuple(layers),
        value_norms=True,
        per_layer_size=per_layer_size,
        layer_scales=True,
    )


FAMILY = replace(
    gemma3_text.FAMILY,
    model_type="gemma4_text",
    architecture="Gemma4ForCausalLM",
    wrappers={"gemma4": "Gemma4ForConditionalGeneration"},
    defaults={
        **gemma3_text.DEFAULTS,
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "rope_parameters": _ROPES,
    },
    extra_keys=(*gemma3_text.FAMILY.extra_keys, "per_layer_config", "partial_rotary_factor", "proportional"),
    read_experts=_read_experts,
    read_layer_types=lambda config, layers: [*every_nth_full(6, layers - 1), FULL],
    finish=_finish,
    published_experts=_EXPERTS,
    in_memory_experts=_EXPERTS,
)
