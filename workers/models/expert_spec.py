"""The mixture of experts that a configuration asks for."""

from dataclasses import dataclass, replace
from typing import Literal

from samebits.workers.models.settings import Settings


@dataclass(frozen=True, kw_only=True)
class ExpertSpec:
    layers: tuple[int, ...]  # the others have a dense MLP
    count: int
    width: int
    shared_width: int = 0  # of all shared experts, side by side
    router_bias: bool = False
    # The rest are the fields of kernels.interface.Routing, which cannot be imported without torch.
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_leaders: Literal[1, 2] = 1


def read_experts(config: Settings, family: str, layers: int) -> ExpertSpec | None:
    match family:
        case "mixtral" | "granitemoe":
            experts = ExpertSpec(
                layers=tuple(range(layers)),
                count=config.integer("num_local_experts"),
                width=config.integer("intermediate_size"),
                top_k=config.integer("num_experts_per_tok"),
                normalize=True,
            )
        case "qwen3_moe":
            step, dense = config.integer("decoder_sparse_step", 1), config.indices("mlp_only_layers")
            experts = ExpertSpec(
                layers=tuple(layer for layer in range(step - 1, layers, step) if layer not in dense),
                count=config.integer(config.key_in_use("num_experts", "num_local_experts")),
                width=config.integer("moe_intermediate_size"),
                top_k=config.integer("num_experts_per_tok"),
                normalize=config.flag("norm_topk_prob"),
            )
        case "deepseek_v2":
            experts = _read_deepseek_v2(config, layers)
        case "deepseek_v3":
            experts = _read_deepseek_v3(config, layers)
        case _:
            return None
    eligible = experts.count // experts.groups * experts.top_groups
    if experts.top_k > eligible:
        config.invalid("num_experts_per_tok", f"at most the {eligible} experts that a token can choose from")
    return experts if experts.layers else None


def _read_deepseek_v2(config: Settings, layers: int) -> ExpertSpec:
    config.choice("scoring_func", ["softmax"], "softmax")
    # No published V2 sets this, and DeepSeek's code and transformers disagree on what it would do.
    config.choice("norm_topk_prob", [False], False)
    experts = _read_deepseek(config, layers)
    if config.choice("topk_method", ["greedy", "group_limited_greedy"], "greedy") == "greedy":
        return experts
    return _with_groups(experts, config, leaders=1)


def _read_deepseek_v3(config: Settings, layers: int) -> ExpertSpec:
    config.choice("scoring_func", ["sigmoid"], "sigmoid")
    config.choice("topk_method", ["noaux_tc"], "noaux_tc")
    experts = replace(_read_deepseek(config, layers), scoring="sigmoid", router_bias=True)
    return _with_groups(experts, config, leaders=2)


def _read_deepseek(config: Settings, layers: int) -> ExpertSpec:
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


def _with_groups(experts: ExpertSpec, config: Settings, leaders: Literal[1, 2]) -> ExpertSpec:
    groups, top_groups = config.integer("n_group"), config.integer("topk_group")
    if top_groups > groups:
        config.invalid("topk_group", "at most n_group")
    if top_groups == groups:
        return experts
    if experts.count % groups or experts.count // groups < leaders:
        config.invalid("n_group", f"a divisor of n_routed_experts that leaves {leaders} or more in a group")
    return replace(experts, groups=groups, top_groups=top_groups, group_leaders=leaders)
