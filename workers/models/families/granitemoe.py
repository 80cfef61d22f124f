"""Granite's mixture of experts: Mixtral's, with four constant multipliers."""

from samebits.workers.checkpoints.expert_names import ExpertNames
from samebits.workers.models.families import mixtral
from samebits.workers.models.families.base import Family
from samebits.workers.models.settings import Settings
from samebits.workers.models.spec import Multipliers


def _read_multipliers(config: Settings) -> Multipliers:
    return Multipliers(
        embedding=config.number("embedding_multiplier", 1),
        attention=config.number("attention_multiplier", 1),
        residual=config.number("residual_multiplier", 1),
        logits=1 / config.number("logits_scaling", 1),
    )


FAMILY = Family(
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    read_experts=mixtral.read_experts,
    read_multipliers=_read_multipliers,
    published_experts=ExpertNames(
        router="block_sparse_moe.router.layer.weight",
        gate="block_sparse_moe.input_linear.weight",
        up="block_sparse_moe.input_linear.weight",
        down="block_sparse_moe.output_linear.weight",
    ),
    in_memory_experts=ExpertNames(
        router="block_sparse_moe.router.weight",
        gate="block_sparse_moe.experts.gate_up_proj",
        up="block_sparse_moe.experts.gate_up_proj",
        down="block_sparse_moe.experts.down_proj",
    ),
)
