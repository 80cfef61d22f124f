"""Gemma 4 12B: Gemma 4 without experts or embeddings for each layer."""

from dataclasses import replace

from samebits.workers.models.families import gemma4_text

FAMILY = replace(
    gemma4_text.FAMILY,
    model_type="gemma4_unified_text",
    architecture="Gemma4UnifiedForCausalLM",
    wrappers={"gemma4_unified": "Gemma4UnifiedForConditionalGeneration"},
    defaults={
        **gemma4_text.FAMILY.defaults,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
    },
    read_experts=None,
)
