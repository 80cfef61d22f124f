"""What each rank reserves. This is arithmetic on a cluster's resources, and does not import Ray."""

import math
from dataclasses import dataclass
from typing import Literal

from samebits.errors import StartupError
from samebits.workers.config import EngineConfig

Nodes = list[dict[str, float]]  # each node's resources

_LEAST_SHARE = 1 / 16  # Ray counts in ten-thousandths, so it holds this one exactly


@dataclass(frozen=True)
class RankResources:
    resource: Literal["CPU", "GPU"]
    amount: float

    def room(self, nodes: Nodes) -> list[int]:
        """How many ranks each node can hold."""
        return [math.floor(node.get(self.resource, 0) / self.amount + 1e-6) for node in nodes]


def resources_for(
    config: EngineConfig, share_gpu: bool, total: Nodes, free: Nodes, *, can_grow: bool = False
) -> RankResources:
    """Raises if the cluster is too small even when idle. GPUs that are only busy are worth waiting for.

    So are those that a cluster which `can_grow` has yet to get, if the user has asked for GPUs.
    """
    ranks = config.tensor_parallel_size * config.data_parallel_size
    gpus = int(sum(node.get("GPU", 0) for node in total))
    if config.device == "cpu" or (config.device is None and not gpus):
        return _cpu_resources(ranks, total, free)
    waits = can_grow and config.device == "cuda"
    if not gpus and not waits:
        raise StartupError(
            "--device cuda cannot be used: Ray sees no GPU. Use --device cpu, or leave it out."
        )
    if share_gpu:
        return RankResources("GPU", math.floor(10_000 / ranks) / 10_000)
    if gpus < ranks and not waits:
        add = "add nodes (with --device cuda, samebits waits for them)" if can_grow else "add nodes"
        raise StartupError(
            f"--tensor-parallel-size {config.tensor_parallel_size} times --data-parallel-size "
            f"{config.data_parallel_size} needs {ranks} GPUs, and Ray has {gpus}. Keep that product at "
            f"{gpus} or less, {add}, use --device cpu, or for a test add --share-gpu."
        )
    return RankResources("GPU", 1)


def _cpu_resources(ranks: int, total: Nodes, free: Nodes) -> RankResources:
    """A core for each rank, which spreads them over the nodes. Where there are too few, ranks share them."""
    for nodes in (free, total):
        # On a single node there is nothing to choose, and a whole core would only keep a second model out.
        resources = RankResources("CPU", 1 if len(total) > 1 else _LEAST_SHARE)
        while resources.amount >= _LEAST_SHARE:
            if sum(resources.room(nodes)) >= ranks:
                return resources
            resources = RankResources("CPU", resources.amount / 2)
    cores = sum(node.get("CPU", 0) for node in total)
    raise StartupError(f"Ray has {cores:g} CPUs, too few for {ranks} ranks. Add CPUs, or use fewer ranks.")
