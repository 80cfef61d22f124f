"""Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others."""

from dataclasses import replace

from samebits.workers.models.families.base import (
    FULL,
    LINEAR,
    Family,
    every_nth_full,
)
from samebits.workers.models.settings import Settings
from samebits.workers.models.spec import DeltaSpec, ModelSpec

_HEAD_SIZES = (16, 32, 64, 128, 256)


def finish(config: Settings, spec: ModelSpec, types: list[str], *, by_key_head: bool = False) -> ModelSpec:
    delta = DeltaSpec(
        key_heads=config.integer("linear_num_key_heads", 16),
        value_heads=config.integer("linear_num_value_heads", 32),
        key_size=int(config.choice("linear_key_head_dim", _HEAD_SIZES, 128)),
        value_size=int(config.choice("linear_value_head_dim", _HEAD_SIZES, 128)),
        taps=int(config.choice("linear_conv_kernel_dim", range(2, 9), 4)),
        by_key_head=by_key_head,
    )
    if delta.value_heads % delta.key_heads:
        config.invalid(
            "linear_num_key_heads", f"a divisor of linear_num_value_heads, which is {delta.value_heads}"
        )
    if FULL not in types:
        config.refuse(
            config.key_in_use("layer_types", "full_attention_interval"), "Use a model with some attention."
        )
    config.choice("attn_output_gate", [True], True)
    config.choice("output_gate_type", ["silu", "swish"], "silu")
    return replace(spec, delta=delta if LINEAR in types else None, gain_offset=1.0, output_gate=True)


FAMILY = Family(
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    wrappers={"qwen3_5": "Qwen3_5ForConditionalGeneration"},
    defaults={"head_dim": 256, "num_key_value_heads": 4, "partial_rotary_factor": 0.25},
    head_norms=True,
    # For text, the three axes of the multimodal rope have the same position.
    extra_keys=("partial_rotary_factor", "mrope_section", "mrope_interleaved"),
    layer_types=(FULL, LINEAR),
    read_layer_types=lambda config, layers: every_nth_full(
        config.integer("full_attention_interval", 4), layers, LINEAR
    ),
    finish=finish,
)
