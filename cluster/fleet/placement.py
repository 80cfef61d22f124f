"""Room on the Ray cluster: a placement group for each replica, with a bundle for each of its ranks."""

import asyncio
import os
import time
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from samebits.cluster.fleet.actor import RankActor, Whereabouts
from samebits.cluster.fleet.plan import Nodes, claim_for
from samebits.kernels.errors import StartupError
from samebits.workers.config import EngineConfig

# Ray's figures lag, so a request that stays pending is made again, perhaps with the other strategy.
_ASK_AGAIN_SECONDS = 5


class Placement:
    def __init__(self, config: EngineConfig, share_gpu: bool) -> None:
        self.claim = claim_for(config, share_gpu, list(_total().values()), _free())
        self._size = config.tensor_parallel_size
        self._held: dict[int, PlacementGroup] = {}  # by DP rank
        self._nodes: dict[int, list[str]] = {}  # kept while a replica restarts, since it will be back

    async def reserve(self, replica: int, patience: float) -> None:
        """On one node if any has the room."""
        deadline = time.monotonic() + patience
        bundles: list[dict[str, float]] = [{self.claim.resource: self.claim.amount}] * self._size
        while True:
            if not ray.is_initialized():  # Ray would start a new cluster, with its own defaults
                raise StartupError("Ray was shut down while samebits was using it.")
            fits = max(self.claim.room(_free()), default=0) >= self._size
            self._held[replica] = ray.util.placement_group(bundles, "STRICT_PACK" if fits else "PACK")
            if nodes := await _granted(self._held[replica]):
                self._nodes[replica] = nodes
                return
            self.release(replica)
            if time.monotonic() > deadline:
                resource, free = self.claim.resource, ray.available_resources()
                raise StartupError(
                    f"Replica {replica} needs {self._size * self.claim.amount:g} {resource}s, and after "
                    f"{patience:g} s Ray has {free.get(resource, 0):g} free. Stop what holds the others "
                    "(see `ray status`), or add nodes."
                )

    def release(self, replica: int) -> None:
        if (held := self._held.pop(replica, None)) is not None and ray.is_initialized():
            ray.util.remove_placement_group(held)

    def start_actors(self, replica: int) -> list[Any]:
        gpus = self.claim.amount if self.claim.resource == "GPU" else 0
        actor, held = ray.remote(RankActor), self._held[replica]
        return [
            actor.options(
                num_cpus=0 if gpus else self.claim.amount,
                num_gpus=gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(held, bundle),
            ).remote()
            for bundle in range(self._size)
        ]

    def threads(self, rank: Whereabouts) -> int:
        """A node's cores are divided between its ranks."""
        # In a process that Ray started, this variable is Ray's own choice and not the user's.
        if (given := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and "RAY_RAYLET_PID" not in os.environ:
            return max(1, int(given))
        cores = min(rank.cores, int(_total().get(rank.node_id, {}).get("CPU", 0)) or rank.cores)
        return max(1, cores // sum(nodes.count(rank.node_id) for nodes in self._nodes.values()))


async def _granted(request: PlacementGroup) -> list[str] | None:
    """Each bundle's node."""
    deadline = time.monotonic() + _ASK_AGAIN_SECONDS
    while time.monotonic() < deadline:
        if (entry := ray.util.placement_group_table(request))["state"] == "CREATED":
            return list(entry["bundles_to_node_id"].values())
        await asyncio.sleep(0.05)
    return None


def _total() -> dict[str, dict[str, float]]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}


def _free() -> Nodes:
    return list(available_resources_per_node().values())  # type: ignore[no-untyped-call]
