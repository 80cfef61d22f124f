"""GLM-4.7-Flash: DeepSeek-V3's model, with its dense layers named one by one."""

from dataclasses import replace

from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.families import deepseek_v2, deepseek_v3
from samebits.workers.models.families.base import Family
from samebits.workers.models.settings import Settings


def _read_experts(config: Settings, layers: int) -> ExpertSpec:
    kinds = config.for_each_layer(
        "mlp_layer_types", ["dense", "sparse"], ["dense"] + ["sparse"] * (layers - 1)
    )
    sparse = tuple(layer for layer, kind in enumerate(kinds) if kind == "sparse")
    return replace(deepseek_v3.read_experts(config, layers), layers=sparse)


FAMILY = Family(
    model_type="glm4_moe_lite",
    architecture="Glm4MoeLiteForCausalLM",
    defaults={
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.8,
        "n_group": 1,
        "topk_group": 1,
        "num_mtp_layers": 1,
    },
    read_latent=deepseek_v2.read_latent,
    read_experts=_read_experts,
)
