"""Qwen3's mixture of experts, which may have dense layers among the others."""

from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.families.base import FULL, SLIDING, Family, all_sliding
from samebits.workers.models.settings import Settings


def read_experts(config: Settings, layers: int) -> ExpertSpec:
    step, dense = config.integer("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    return ExpertSpec(
        layers=tuple(layer for layer in range(step - 1, layers, step) if layer not in dense),
        count=config.integer(config.key_in_use("num_experts", "num_local_experts")),
        width=config.integer("moe_intermediate_size"),
        top_k=config.integer("num_experts_per_tok"),
        normalize=config.flag("norm_topk_prob"),
    )


FAMILY = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    defaults={"use_sliding_window": False, "sliding_window": 4096},
    head_norms=True,
    layer_types=(FULL, SLIDING),
    read_layer_types=all_sliding,
    read_experts=read_experts,
)
