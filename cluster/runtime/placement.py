"""Room on the Ray cluster: a placement group for each replica, with a bundle for each of its ranks."""

import asyncio
import logging
import math
import os
import time
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from samebits.cluster.runtime.connection import ray_failure
from samebits.cluster.runtime.embedded_ray import is_embedded
from samebits.cluster.runtime.resources import Nodes, resources_for
from samebits.errors import StartupError
from samebits.workers.config import EngineConfig
from samebits.workers.progress import progress

logger = logging.getLogger(__name__)

# Ray's figures lag and change, so the strategy of a request that stays pending is chosen again.
_RECONSIDER_SECONDS = 5
_BUSY_SECONDS = 60  # how long a first start waits for devices that others hold


class Placement:
    def __init__(self, config: EngineConfig, share_gpu: bool) -> None:
        _check_ray()
        can_grow = not is_embedded()
        self.resources = resources_for(config, share_gpu, list(_total().values()), _free(), can_grow=can_grow)
        if can_grow and config.device is None and self.resources.resource == "CPU":
            logger.info("Ray has no GPU, so the model runs on CPUs. To wait for GPUs, give --device cuda.")
        self._size, self._replicas = config.tensor_parallel_size, range(config.data_parallel_size)
        self._held: dict[int, PlacementGroup] = {}  # by DP rank
        self._nodes: dict[int, list[str]] = {}  # kept while a replica restarts, since it will be back

    async def reserve_all(self) -> None:
        """For the first start. Nodes that have yet to join are waited for without a limit."""
        if sum(self.resources.room(list(_total().values()))) >= self._size * len(self._replicas):
            for replica in self._replicas:
                await self.reserve(replica, _BUSY_SECONDS)
            return
        progress.begin("Ray has too few GPUs. Waiting for its autoscaler, or for you, to add nodes")
        # All at once, so that an autoscaler sees the whole demand.
        requests = [asyncio.create_task(self.reserve(replica, math.inf)) for replica in self._replicas]
        try:
            await asyncio.gather(*requests)
        finally:
            for request in requests:
                request.cancel()

    async def reserve(self, replica: int, patience: float) -> None:
        """On one node if any has the room."""
        bundles: list[dict[str, float]] = [{self.resources.resource: self.resources.amount}] * self._size
        began, strategy, announced = time.monotonic(), None, False
        while True:
            _check_ray()
            fits = max(self.resources.room(_free()), default=0) >= self._size
            if strategy != (strategy := "STRICT_PACK" if fits else "PACK"):
                self.release(replica)
                self._held[replica] = ray.util.placement_group(bundles, strategy)
            if nodes := await _granted(self._held[replica]):
                self._nodes[replica] = nodes
                return
            amount = self._size * self.resources.amount
            need = f"Replica {replica} needs {amount:g} free {self.resources.resource}s"
            if time.monotonic() - began > patience:
                raise StartupError(
                    f"{need}, and Ray has not found them in {patience:g} s. Stop what holds them (see "
                    "`ray status`), or add nodes."
                )
            if not announced:
                progress.begin(f"{need}, and waits for Ray to find them")
                announced = True

    def release(self, replica: int) -> None:
        if (held := self._held.pop(replica, None)) is not None and not ray_failure():
            ray.util.remove_placement_group(held)

    def start_actors(self, replica: int, actor_class: type) -> list[Any]:
        gpus = self.resources.amount if self.resources.resource == "GPU" else 0
        actor: Any = ray.remote(actor_class)
        held = self._held[replica]
        return [
            actor.options(
                num_cpus=0 if gpus else self.resources.amount,
                num_gpus=gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(held, bundle),
            ).remote()
            for bundle in range(self._size)
        ]

    def threads(self, node_id: str, usable_cores: int) -> int:
        """A node's cores are divided between its ranks."""
        # In a process that Ray started, this variable is Ray's own choice and not the user's.
        if (given := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and "RAY_RAYLET_PID" not in os.environ:
            return max(1, int(given))
        cores = min(usable_cores, int(_total().get(node_id, {}).get("CPU", 0)) or usable_cores)
        return max(1, cores // sum(nodes.count(node_id) for nodes in self._nodes.values()))


def _check_ray() -> None:
    if failure := ray_failure():
        raise StartupError(failure)
    if ray.get_runtime_context().get_node_id() not in _total():
        raise StartupError("Ray has lost the node that the front runs on. Start both again.")


async def _granted(request: PlacementGroup) -> list[str] | None:
    """Each bundle's node."""
    deadline = time.monotonic() + _RECONSIDER_SECONDS
    while time.monotonic() < deadline and not ray_failure():
        if (entry := ray.util.placement_group_table(request))["state"] == "CREATED":
            return list(entry["bundles_to_node_id"].values())
        await asyncio.sleep(0.05)
    return None


def _total() -> dict[str, dict[str, float]]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}


def _free() -> Nodes:
    return list(available_resources_per_node().values())  # type: ignore[no-untyped-call]
