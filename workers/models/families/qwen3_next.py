"""Qwen3-Next: Qwen3.5's forerunner, whose checkpoints join the projections of Gated DeltaNet."""

from dataclasses import replace

from samebits.workers.models.families import qwen2_moe, qwen3_5_text

FAMILY = replace(
    qwen3_5_text.FAMILY,
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    wrappers={},
    defaults={**qwen3_5_text.FAMILY.defaults, "num_key_value_heads": 2, "norm_topk_prob": True},
    read_experts=qwen2_moe.read_experts,
    finish=lambda config, spec, types: qwen3_5_text.finish(config, spec, types, by_key_head=True),
)
