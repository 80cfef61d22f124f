"""Gemma 3: a window in five layers of six, norms around each block, and GELU."""

import math
from dataclasses import replace

from samebits.workers.models.families.base import (
    FULL,
    SLIDING,
    Family,
    every_nth_full,
)
from samebits.workers.models.settings import Settings
from samebits.workers.models.spec import ActivationSpec, ModelSpec, Multipliers

# Published files leave out whatever is at its default.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def with_gemma_blocks(config: Settings, spec: ModelSpec, attention_scale: float) -> ModelSpec:
    config.choice("hidden_activation", ["gelu_pytorch_tanh"], "gelu_pytorch_tanh")
    config.choice("use_bidirectional_attention", [False, "vision"], False)
    return replace(
        spec,
        activation=ActivationSpec("gelu"),
        norms="around",
        multipliers=Multipliers(embedding=math.sqrt(spec.hidden_size), attention=attention_scale),
        logit_cap=config.number("final_logit_softcapping", 0, zero=True),
    )


def _finish(config: Settings, spec: ModelSpec, types: list[str]) -> ModelSpec:
    scale = 1 / math.sqrt(config.number("query_pre_attn_scalar", 256))
    return replace(with_gemma_blocks(config, spec, scale), gain_offset=1.0)


FAMILY = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    wrappers={"gemma3": "Gemma3ForConditionalGeneration"},
    defaults=DEFAULTS | {"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096},
    rope_theta=1e6,
    head_norms=True,
    extra_keys=("final_logit_softcapping", "hidden_act"),
    layer_types=(FULL, SLIDING),
    read_layer_types=lambda config, layers: every_nth_full(
        config.integer("sliding_window_pattern", 6), layers
    ),
    read_window_theta=lambda config, theta: config.number("rope_local_base_freq", 1e4),
    finish=_finish,
)
