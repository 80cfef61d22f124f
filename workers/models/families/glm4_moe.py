"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with ordinary heads of which half turns."""

from dataclasses import replace

from samebits.workers.models.families import deepseek_v3
from samebits.workers.models.families.base import Biases, Family

FAMILY = Family(
    model_type="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    defaults={
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
        "n_group": 1,
        "topk_group": 1,
        "num_mtp_layers": 1,
    },
    extra_keys=("partial_rotary_factor",),
    read_biases=lambda config: Biases(qkv=config.flag("attention_bias"), output=False),
    read_experts=deepseek_v3.read_experts,
    finish=lambda config, spec, types: replace(spec, head_norms=config.flag("use_qk_norm")),
)
