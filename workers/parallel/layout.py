"""A rank's place in a parallel layout. This does not import torch."""

from samebits.workers.config import EngineConfig
from samebits.workers.parallel.rank_info import RankInfo
from samebits.workers.parallel.shard import UNCUT, WHOLE, Shard, Share


def group_size(config: EngineConfig) -> int:
    """How many consecutive ranks share collectives. A rank's number is dp_rank * TP + tp_rank."""
    return config.tensor_parallel_size * (config.data_parallel_size if config.enable_expert_parallel else 1)


def rank_in_group(config: EngineConfig, rank_info: RankInfo) -> int:
    return (rank_info.dp_rank * config.tensor_parallel_size + rank_info.tp_rank) % group_size(config)


def shard_of(config: EngineConfig, rank_info: RankInfo | None) -> Shard:
    if rank_info is None:
        return UNCUT
    spread = config.enable_expert_parallel
    return Shard(
        tensor=Share(rank_info.tp_rank, config.tensor_parallel_size),
        partial_sums=not config.invariant and config.tensor_parallel_size > 1,
        experts=Share(rank_in_group(config, rank_info), group_size(config)) if spread else WHOLE,
        round_robin=config.expert_placement_strategy == "round_robin",
    )
