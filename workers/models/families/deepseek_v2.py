"""DeepSeek-V2: multi-head latent attention, shared experts, and routing within groups of experts."""

from dataclasses import replace
from typing import Literal

from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.families.base import Family
from samebits.workers.models.settings import Settings
from samebits.workers.models.spec import LatentSpec


def read_latent(config: Settings) -> LatentSpec:
    config.choice("attention_bias", [False], False)
    return LatentSpec(
        query_rank=config.integer("q_lora_rank", 0, least=0),
        size=config.integer("kv_lora_rank"),
        plain_size=config.integer("qk_nope_head_dim"),
        value_size=config.integer("v_head_dim"),
        interleaved=config.flag("rope_interleave", True),
    )


def _read_experts(config: Settings, layers: int) -> ExpertSpec:
    config.choice("scoring_func", ["softmax"], "softmax")
    # No published V2 sets this, and DeepSeek's code and transformers disagree on what it would do.
    config.choice("norm_topk_prob", [False], False)
    experts = read_ungrouped_experts(config, layers)
    if config.choice("topk_method", ["greedy", "group_limited_greedy"], "greedy") == "greedy":
        return experts
    return with_groups(experts, config, leaders=1)


def read_ungrouped_experts(config: Settings, layers: int) -> ExpertSpec:
    config.choice("moe_layer_freq", [1], 1)
    width = config.integer("moe_intermediate_size")
    return ExpertSpec(
        layers=tuple(range(config.integer("first_k_dense_replace", 0, least=0), layers)),
        count=config.integer("n_routed_experts"),
        width=width,
        shared_width=width * config.integer("n_shared_experts", 0, least=0),
        top_k=config.integer("num_experts_per_tok"),
        normalize=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", 1),
    )


def with_groups(experts: ExpertSpec, config: Settings, leaders: Literal[1, 2]) -> ExpertSpec:
    groups, top_groups = config.integer("n_group"), config.integer("topk_group")
    if top_groups > groups:
        config.invalid("topk_group", "at most n_group")
    if top_groups == groups:
        return experts
    if experts.count % groups or experts.count // groups < leaders:
        config.invalid("n_group", f"a divisor of n_routed_experts that leaves {leaders} or more in a group")
    return replace(experts, groups=groups, top_groups=top_groups, group_leaders=leaders)


FAMILY = Family(
    model_type="deepseek_v2",
    architecture="DeepseekV2ForCausalLM",
    defaults={"q_lora_rank": 1536, "n_shared_experts": 2},
    read_latent=read_latent,
    read_experts=_read_experts,
)
