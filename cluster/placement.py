"""Asking Ray for the actors of one replica."""

import os
from typing import Any

import ray

from samebits.cluster.actor import RankActor
from samebits.cluster.wire import Addresses
from samebits.workers.config import EngineConfig


def place_ranks(config: EngineConfig, addresses: Addresses) -> list[Any]:
    """The handle of each rank's actor. The first one talks to the front."""
    resources = ray.cluster_resources()
    cores = min(int(resources["CPU"]), len(os.sched_getaffinity(0)))
    # Ray would give an actor one thread.
    threads = os.environ.get("OMP_NUM_THREADS", str(cores))
    actor = ray.remote(RankActor).options(
        num_cpus=0,
        num_gpus=int(config.device != "cpu" and "GPU" in resources),
        runtime_env={"env_vars": {"OMP_NUM_THREADS": threads}},
    )
    return [actor.remote(addresses)]
