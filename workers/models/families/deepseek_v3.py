"""DeepSeek-V3 and R1: V2 with sigmoid routing and a bias on the router."""

from dataclasses import replace

from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.families import deepseek_v2
from samebits.workers.models.families.base import Family
from samebits.workers.models.settings import Settings


def read_experts(config: Settings, layers: int) -> ExpertSpec:
    config.choice("scoring_func", ["sigmoid"], "sigmoid")
    config.choice("topk_method", ["noaux_tc"], "noaux_tc")
    experts = replace(deepseek_v2.read_ungrouped_experts(config, layers), scoring="sigmoid", router_bias=True)
    return deepseek_v2.with_groups(experts, config, leaders=2)


FAMILY = Family(
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    defaults={
        "q_lora_rank": 1536,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_mtp_layers": 1,
    },
    read_latent=deepseek_v2.read_latent,
    read_experts=read_experts,
)
