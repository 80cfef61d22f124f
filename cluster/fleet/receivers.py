"""The processes that join a trainer's NCCL group, one on each node that has ranks.

They are not the ranks. So answers go on during a push, a rank can restart without breaking the group, and a
broadcast that never completes is ended by ending its receiver.
"""

import asyncio
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from samebits.cluster.fleet.actor import WorkerLocation
from samebits.cluster.fleet.environment import for_workers, inherit
from samebits.cluster.runtime.connection import ray_failure
from samebits.errors import RequestError
from samebits.workers.pushes.protocol import PushedTensor, TrainerGroup


class ReceiverActor:
    def start(self, variables: dict[str, str], gpu: str | None) -> None:
        inherit(variables)
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu or ""
        # torch reads the environment, and the front never loads it.
        from samebits.workers.pushes.nccl import Nccl
        from samebits.workers.pushes.receiver import Receiver

        self._connect = partial(Receiver, Nccl())

    def join(self, group: TrainerGroup, rank: int, seconds: float) -> None:
        self._receiver = self._connect(group, rank, seconds)

    def call(self, method: str, *arguments: object) -> Any:
        return getattr(self._receiver, method)(*arguments)


class Receivers:
    """A call that fails or takes `seconds` closes them all, since they have lost step with the trainer."""

    def __init__(self, nodes: Sequence[WorkerLocation], seconds: float) -> None:
        self.closed = False
        self._nodes, self._seconds = nodes, seconds
        actor: Any = ray.remote(ReceiverActor)
        self._actors = [actor.options(**_on(node.node_id)).remote() for node in nodes]

    async def join(self, group: TrainerGroup) -> None:
        variables, placed = for_workers(), zip(self._actors, self._nodes, strict=True)
        # Without a limit, since importing torch says nothing about the trainer.
        await self._wait([actor.start.remote(variables, node.gpu) for actor, node in placed], None)
        ranks = enumerate(self._actors, group.rank_offset)
        await self._wait(
            [actor.join.remote(group, rank, self._seconds) for rank, actor in ranks], self._seconds
        )

    async def receive(self, path: Path, tensors: Sequence[PushedTensor], source: int) -> str | None:
        """Returns why a node could not write them. The time limit is for each broadcast."""
        await self._call("expect", path, tensors)
        while all(await self._call("receive", source)):
            pass
        return next(filter(None, await self._call("finish_file")), None)

    async def finish_folder(self, folder: Path, files: Mapping[str, str]) -> None:
        await self._call("finish_folder", folder, files)

    def close(self) -> None:
        for actor in [] if self.closed or ray_failure() else self._actors:
            ray.kill(actor)
        self.closed = True

    async def _call(self, method: str, *arguments: object) -> list[Any]:
        return await self._wait(
            [each.call.remote(method, *arguments) for each in self._actors], self._seconds
        )

    async def _wait(self, calls: list[Any], seconds: float | None) -> list[Any]:
        try:
            return await asyncio.wait_for(asyncio.gather(*calls), seconds)
        except RayError as error:
            cause = getattr(error, "cause", None)
            fault = str(cause) if isinstance(cause, Exception) else "A receiver has ended."
        except TimeoutError:
            fault = f"Nothing came from the trainer for {seconds:g} s (see --weight-push-timeout)."
        except asyncio.CancelledError:
            self.close()
            raise
        self.close()
        raise RequestError(f"{fault} The server has left the trainer's group.")


def remove_folder(folder: str, node_ids: Collection[str]) -> "asyncio.Future[Any]":
    """It goes on whether or not anybody waits. A node that is lost is passed over."""
    task: Any = ray.remote(_remove)
    removals = [task.options(**_on(node_id)).remote(folder) for node_id in node_ids]
    return asyncio.gather(*removals, return_exceptions=True)


def _remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _on(node_id: str) -> dict[str, Any]:
    """The ranks may hold all that the node has."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}
