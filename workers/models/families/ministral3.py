"""Ministral 3: Mistral with queries that grow with their position."""

from dataclasses import replace

from samebits.workers.models.families import mistral

_ROPE = {
    "rope_type": "yarn",
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}

FAMILY = replace(
    mistral.FAMILY,
    model_type="ministral3",
    architecture="Ministral3ForCausalLM",
    defaults={"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_parameters": _ROPE},
    rope_theta=1e6,
    extra_keys=("llama_4_scaling_beta", "max_position_embeddings"),
)
