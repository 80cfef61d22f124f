"""Mixtral: experts in every layer."""

from samebits.workers.checkpoints.expert_names import ExpertNames
from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.families.base import FULL, SLIDING, Family, all_sliding
from samebits.workers.models.settings import Settings


def read_experts(config: Settings, layers: int) -> ExpertSpec:
    return ExpertSpec(
        layers=tuple(range(layers)),
        count=config.integer("num_local_experts"),
        width=config.integer("intermediate_size"),
        top_k=config.integer("num_experts_per_tok"),
        normalize=True,
    )


FAMILY = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    defaults={"rms_norm_eps": 1e-5},
    rope_theta=1e6,
    layer_types=(FULL, SLIDING),
    read_layer_types=all_sliding,
    read_experts=read_experts,
    published_experts=ExpertNames(
        router="block_sparse_moe.gate.weight",
        gate="block_sparse_moe.experts.{}.w1.weight",
        up="block_sparse_moe.experts.{}.w3.weight",
        down="block_sparse_moe.experts.{}.w2.weight",
    ),
)
