"""From a configuration to a spec, by the keys that families share. This does not import torch."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from samebits.errors import StartupError
from samebits.kernels.arithmetic import FP8_BLOCK, MAX_VOCABULARY, MXFP4_BLOCK
from samebits.workers.checkpoints.files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, read_json
from samebits.workers.checkpoints.tokenizer_files import read_end_tokens
from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.families.base import FULL, Family
from samebits.workers.models.families.registry import FAMILIES, WRAPPERS
from samebits.workers.models.layer_reader import read_ropes, with_layers
from samebits.workers.models.rope_spec import YarnScaling
from samebits.workers.models.settings import Settings
from samebits.workers.models.spec import LatentSpec, ModelSpec

# Setting one of these changes a model's answers in a way that is not implemented.
_UNIMPLEMENTED = (
    "attention_chunk_size",
    "attn_logit_softcapping",
    "clip_qkv",
    "compression_config",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "mlp_bias",
    "original_max_position_embeddings",
    "per_layer_config",
    "quantization",
    "rope_interleaved",
)
_SET_BY_A_WRAPPER = ("eos_token_id", "quantization_config", "tie_word_embeddings")


def read_spec(folder: Path, overrides: Mapping[str, Any] | None = None, merging: bool = False) -> ModelSpec:
    """`overrides` replace keys of config.json. An adapter is refused unless the caller is `merging` it."""
    if not merging:
        _refuse_adapter(folder)
    given = _read_overridden(folder / CONFIG, overrides or {})
    family = FAMILIES[given.choice("model_type", FAMILIES)]
    config = replace(given, values={**family.defaults, **given.values})
    layers, positions = config.integer("num_hidden_layers"), config.integer("max_position_embeddings")
    ropes = read_ropes(config, family, positions)
    rope = ropes[FULL]
    if isinstance(rope.scaling, YarnScaling):  # Qwen's instructions for YaRN leave the old limit in place.
        positions = max(positions, int(rope.scaling.factor * rope.scaling.original_max_position_embeddings))
    _refuse_unimplemented(config, family)

    latent = family.read_latent(config) if family.read_latent else None
    heads, kv_heads, head_size = _read_heads(config, latent)
    experts = _read_experts(config, family, layers)
    biases = family.read_biases(config)
    vocab_size = config.integer("vocab_size")
    if vocab_size > MAX_VOCABULARY:
        config.invalid("vocab_size", f"at most {MAX_VOCABULARY}")
    quantized = _is_quantized(config, family, experts)
    all_experts = experts and len(experts.layers) == layers and not experts.beside_mlp
    spec = ModelSpec(
        vocab_size=vocab_size,
        hidden_size=config.integer("hidden_size"),
        layers=layers,
        mlp_width=0 if all_experts else config.integer("intermediate_size"),
        epsilon=config.number("rms_norm_eps", 1e-6),
        tied_embeddings=config.flag("tie_word_embeddings"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        qkv_bias=biases.qkv,
        output_bias=biases.output,
        head_norms=family.head_norms,
        rope=rope,
        latent=latent,
        experts=experts,
        multipliers=family.read_multipliers(config),
        max_positions=positions,
        eos_token_ids=_read_end_tokens(config, vocab_size),
        uses_fp8=quantized and family.quantization == "fp8",
        uses_mxfp4=quantized and family.quantization == "mxfp4",
        prediction_layers=config.integer(
            config.key_in_use("num_nextn_predict_layers", "num_mtp_layers"), 0, least=0
        ),
    )
    return with_layers(config, family, spec, ropes)


def text_config(config: Settings) -> Settings:
    """Of a multimodal model, the settings of its text model, as if that had been saved alone."""
    wrapper = config.choice("model_type", [*FAMILIES, *WRAPPERS])
    if wrapper not in WRAPPERS:
        return config
    text = config.section("text_config")
    held = [name for name, family in FAMILIES.items() if wrapper in family.wrappers]
    family = FAMILIES[text.choice("model_type", held, WRAPPERS[wrapper])]
    _check_architecture(config, family.wrappers[wrapper], family.architecture)
    outer = {key: config.values[key] for key in filter(config.has, _SET_BY_A_WRAPPER)}
    own = {"model_type": family.model_type, "architectures": [family.architecture]}
    return replace(text, values={**text.values, **outer, **own})


def _read_overridden(path: Path, overrides: Mapping[str, Any]) -> Settings:
    """An override reaches the text model whether it is wrapped or not, since a trainer may save either."""
    nested = Settings(path, overrides).section("text_config").values
    flat = {key: value for key, value in overrides.items() if key != "text_config"}
    text = text_config(Settings(path, read_json(path) | flat))
    own = {key: value for key, value in flat.items() if key not in ("model_type", "architectures")}
    return replace(text, values=_merged({**text.values, **own}, nested))


def _merged(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """As vLLM applies overrides to a `text_config`: key by key, at every depth."""
    merged = dict(values)
    for key, change in changes.items():
        both_nest = isinstance(change, dict) and isinstance(values.get(key), dict)
        merged[key] = _merged(values[key], change) if both_nest else change
    return merged


def _refuse_adapter(folder: Path) -> None:
    if (adapter := folder / ADAPTER_CONFIG).exists():
        raise StartupError(
            f"{adapter} describes an adapter, which cannot be applied here. "
            "Merge it with PEFT's merge_and_unload and save the result to a new folder. For the "
            f"weights as they are, use a copy of the folder without {adapter.name}."
        )


def _check_architecture(config: Settings, *names: str) -> None:
    # Trainers save the name of their wrapper, such as FSDPLlamaForCausalLM.
    architectures = config.values.get("architectures")
    if architectures and not any(name.lower() in str(architectures).lower() for name in names):
        config.refuse("architectures", f'If this model generates text, set it to ["{names[0]}"].')


def _refuse_unimplemented(config: Settings, family: Family) -> None:
    _check_architecture(config, family.architecture, *family.wrappers.values())
    if "hidden_act" not in family.extra_keys:
        config.choice("hidden_act", ["silu", "swish"], "silu")
    config.choice("is_causal", [True], True)
    for key in filter(config.values.get, _UNIMPLEMENTED):
        if key not in family.extra_keys:
            config.refuse(key)


def _read_heads(config: Settings, latent: LatentSpec | None) -> tuple[int, int, int]:
    heads = config.integer("num_attention_heads")
    if latent:
        kv_heads, key = 1, "qk_rope_head_dim"
        head_size = config.integer(key)
    else:
        kv_heads, key = config.integer("num_key_value_heads", heads), "head_dim"
        head_size = config.integer(key, config.integer("hidden_size") // heads)
    if heads % kv_heads:
        config.invalid("num_key_value_heads", f"a divisor of num_attention_heads, which is {heads}")
    if head_size % 2:
        config.invalid(key, "even")
    return heads, kv_heads, head_size


def _read_experts(config: Settings, family: Family, layers: int) -> ExpertSpec | None:
    if family.read_experts is None or (experts := family.read_experts(config, layers)) is None:
        return None
    eligible = experts.count // experts.groups * experts.top_groups
    if experts.top_k > eligible:
        key = config.key_in_use("num_experts_per_tok", "top_k_experts")
        config.invalid(key, f"at most the {eligible} experts that a token can choose from")
    return experts if experts.layers else None


def _read_end_tokens(config: Settings, vocab_size: int) -> tuple[int, ...]:
    tokens = config.indices("eos_token_id")
    generation = config.path.with_name(GENERATION_CONFIG)
    if generation.exists():
        tokens = tokens + Settings(generation, read_json(generation)).indices("eos_token_id")
    tokens = tokens + read_end_tokens(config.path.parent)  # a chat fine-tune may set only these
    # An id outside the vocabulary is never drawn, and a request that named it would be refused.
    return tuple(sorted({token for token in tokens if token < vocab_size}))


def _is_quantized(config: Settings, family: Family, experts: ExpertSpec | None) -> bool:
    quantization = config.section("quantization_config")
    if not quantization.values:
        return False
    if quantization.choice("quant_method", [family.quantization]) == "mxfp4":
        if experts and (experts.width % MXFP4_BLOCK or config.integer("hidden_size") % MXFP4_BLOCK):
            quantization.invalid(
                "quant_method", f"left out unless the experts' sizes are multiples of {MXFP4_BLOCK}"
            )
        return True
    quantization.choice("fmt", ["e4m3"], "e4m3")
    if quantization.values.get("activation_scheme") not in (None, "dynamic"):
        quantization.refuse("activation_scheme", "Use the model's bf16 checkpoint, or one in block FP8.")
    if quantization.values.get("weight_block_size") != [FP8_BLOCK, FP8_BLOCK]:
        quantization.refuse("weight_block_size", f"Use a model with [{FP8_BLOCK}, {FP8_BLOCK}].")
    return True
