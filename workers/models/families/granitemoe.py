"""Granite's mixture of experts: Mixtral's, with Granite's multipliers."""

from samebits.workers.checkpoints.expert_names import ExpertNames
from samebits.workers.models.families import granite, mixtral
from samebits.workers.models.families.base import Family

FAMILY = Family(
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    read_experts=mixtral.read_experts,
    read_multipliers=granite.read_multipliers,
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
