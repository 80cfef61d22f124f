"""From a model's configuration to its spec. Importing this does not import torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samebits.kernels.arithmetic import FP8_BLOCK, MAX_VOCABULARY
from samebits.workers.checkpoints.files import CONFIG, GENERATION_CONFIG, read_json
from samebits.workers.models.expert_spec import read_experts
from samebits.workers.models.rope_spec import YarnScaling, read_rope
from samebits.workers.models.settings import Settings
from samebits.workers.models.spec import LatentSpec, ModelSpec, Multipliers


@dataclass(frozen=True)
class _Family:
    architecture: str
    defaults: dict[str, Any] = field(default_factory=dict)  # as in transformers
    theta: float = 10000.0


_FAMILIES = {
    "llama": _Family("LlamaForCausalLM"),
    "qwen2": _Family("Qwen2ForCausalLM", {"use_sliding_window": False, "max_window_layers": 28}),
    "qwen3": _Family(
        "Qwen3ForCausalLM", {"use_sliding_window": False, "max_window_layers": 28, "head_dim": 128}
    ),
    "qwen3_moe": _Family("Qwen3MoeForCausalLM", {"use_sliding_window": False}),
    "granitemoe": _Family("GraniteMoeForCausalLM"),
    "mixtral": _Family("MixtralForCausalLM", {"rms_norm_eps": 1e-5}, theta=1e6),
    "deepseek_v2": _Family("DeepseekV2ForCausalLM", {"q_lora_rank": 1536, "n_shared_experts": 2}),
    "deepseek_v3": _Family(
        "DeepseekV3ForCausalLM",
        {
            "q_lora_rank": 1536,
            "n_shared_experts": 1,
            "first_k_dense_replace": 3,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "num_mtp_layers": 1,
        },
    ),
}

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


def read_spec(folder: Path) -> ModelSpec:
    given = Settings(folder / CONFIG, read_json(folder / CONFIG))
    family = given.choice("model_type", _FAMILIES)
    config = Settings(given.path, {**_FAMILIES[family].defaults, **given.values})
    layers, positions = config.integer("num_hidden_layers"), config.integer("max_position_embeddings")
    rope = read_rope(config, _FAMILIES[family].theta, positions)
    if isinstance(rope.scaling, YarnScaling):  # Qwen's instructions for YaRN leave the old limit in place.
        positions = max(positions, int(rope.scaling.factor * rope.scaling.original_max_position_embeddings))
    _refuse_unimplemented(config, family)
    _refuse_sliding_window(config, family, layers, positions)

    latent = _read_latent(config, family)
    heads, kv_heads, head_size = _read_heads(config, latent)
    experts = read_experts(config, family, layers)
    bias = config.flag("attention_bias")
    vocab_size = config.integer("vocab_size")
    if vocab_size > MAX_VOCABULARY:
        config.invalid("vocab_size", f"at most {MAX_VOCABULARY}")
    return ModelSpec(
        vocab_size=vocab_size,
        hidden_size=config.integer("hidden_size"),
        layers=layers,
        mlp_width=0 if experts and len(experts.layers) == layers else config.integer("intermediate_size"),
        epsilon=config.number("rms_norm_eps", 1e-6),
        tied_embeddings=config.flag("tie_word_embeddings"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        qkv_bias=bias or family == "qwen2",
        output_bias=bias and family != "qwen2",
        head_norms=family in ("qwen3", "qwen3_moe"),
        rope=rope,
        latent=latent,
        experts=experts,
        multipliers=_read_multipliers(config) if family == "granitemoe" else Multipliers(),
        max_positions=positions,
        eos_token_ids=_read_end_tokens(config, vocab_size),
        uses_fp8=_read_fp8(config),
        prediction_layers=config.integer(
            config.key_in_use("num_nextn_predict_layers", "num_mtp_layers"), 0, least=0
        ),
    )


def _refuse_unimplemented(config: Settings, family: str) -> None:
    architectures = [_FAMILIES[family].architecture]
    config.choice("architectures", [architectures], architectures)
    config.choice("hidden_act", ["silu", "swish"], "silu")
    config.choice("is_causal", [True], True)
    for key in filter(config.values.get, _UNIMPLEMENTED):
        config.refuse(key)


def _refuse_sliding_window(config: Settings, family: str, layers: int, positions: int) -> None:
    full = ["full_attention"] * layers
    config.choice("layer_types", [full], full)
    if not config.flag("use_sliding_window", True):
        return
    if family in ("qwen2", "qwen3") and config.integer("max_window_layers", least=0) >= layers:
        return
    if config.has("sliding_window") and config.integer("sliding_window") < positions:
        config.refuse("sliding_window")


def _read_latent(config: Settings, family: str) -> LatentSpec | None:
    if not family.startswith("deepseek"):
        return None
    config.choice("attention_bias", [False], False)
    return LatentSpec(
        query_rank=config.integer("q_lora_rank", 0, least=0),
        size=config.integer("kv_lora_rank"),
        plain_size=config.integer("qk_nope_head_dim"),
        value_size=config.integer("v_head_dim"),
        interleaved=config.flag("rope_interleave", True),
    )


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


def _read_multipliers(config: Settings) -> Multipliers:
    return Multipliers(
        embedding=config.number("embedding_multiplier", 1),
        attention=config.number("attention_multiplier", 1),
        residual=config.number("residual_multiplier", 1),
        logits=1 / config.number("logits_scaling", 1),
    )


def _read_end_tokens(config: Settings, vocab_size: int) -> tuple[int, ...]:
    tokens = config.indices("eos_token_id")
    generation = config.path.with_name(GENERATION_CONFIG)
    if generation.exists():
        tokens = tokens + Settings(generation, read_json(generation)).indices("eos_token_id")
    # An id outside the vocabulary is never drawn, and a request that named it would be refused.
    return tuple(sorted({token for token in tokens if token < vocab_size}))


def _read_fp8(config: Settings) -> bool:
    quantization = config.section("quantization_config")
    if not quantization.values:
        return False
    quantization.choice("quant_method", ["fp8"])
    quantization.choice("fmt", ["e4m3"], "e4m3")
    quantization.choice("activation_scheme", ["dynamic"], "dynamic")
    if quantization.values.get("weight_block_size") != [FP8_BLOCK, FP8_BLOCK]:
        quantization.refuse("weight_block_size", f"Use a model with [{FP8_BLOCK}, {FP8_BLOCK}].")
    return True
