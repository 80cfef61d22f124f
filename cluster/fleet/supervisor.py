"""Starting the groups of a cluster, and starting each again when it ends."""

import asyncio
import logging
import math
import time
from collections.abc import Collection
from dataclasses import replace
from typing import Protocol

import ray

from samebits.cluster.fleet.actor import WorkerLocation
from samebits.cluster.fleet.weight_update import release, update_weights
from samebits.cluster.fleet.worker_group import FleetContext, WorkerGroup
from samebits.cluster.options.fleet import FleetOptions
from samebits.cluster.requests.handle import RequestHandle
from samebits.cluster.routing.replica import Replica, State
from samebits.cluster.runtime.connection import ray_failure
from samebits.cluster.runtime.placement import Placement
from samebits.errors import StartupError
from samebits.workers.config import EngineConfig
from samebits.workers.messages import Checkpoint, EngineInfo
from samebits.workers.models.description import ModelDescription
from samebits.workers.orders import ResetCache
from samebits.workers.progress import progress
from samebits.workers.sleep_levels import Part

logger = logging.getLogger(__name__)

_ATTEMPTS = 3  # restarts that fail in a row, before a group is given up
_HEALTHY_SECONDS = 60  # a group that served this long restarts without a pause


class Dispatcher(Protocol):
    def dispatch(self) -> None:
        """A replica has become ready, or has taken steps."""

    def take_over(self, orphans: list[RequestHandle], *, crashed: bool) -> None:
        """A group has ended, or has been given up."""


class Supervisor:
    def __init__(self, config: EngineConfig, description: ModelDescription, options: FleetOptions) -> None:
        placement = Placement(config, options.share_gpu)
        self._context = FleetContext(
            config=config, description=ray.put(description), options=options, placement=placement
        )
        together = config.enable_expert_parallel
        self.replicas = [Replica(rank, 0 if together else rank) for rank in range(config.data_parallel_size)]
        self._groups: dict[int, WorkerGroup] = {}
        self._locations: dict[int, list[WorkerLocation]] = {}  # by group
        self._keepers: list[asyncio.Task[None]] = []
        self._updating = asyncio.Lock()  # no group is admitted during an update
        self._released: tuple[Part, ...] = ()
        self._may_load = asyncio.Event()  # not while a trainer has the memory that the weights would take
        self._may_load.set()

    async def start(self) -> EngineInfo:
        """A failure here is final: what cannot load once is not tried again."""
        await self._context.placement.reserve_all()
        progress.begin("Starting the workers")
        numbers = sorted({replica.group for replica in self.replicas})
        starts = [asyncio.create_task(self._new_group(number).start([])) for number in numbers]
        try:
            infos = await asyncio.gather(*starts)
        finally:
            for task in starts:
                task.cancel()
        self._info = min((info for of_group in infos for info in of_group), key=lambda i: i.max_model_len)
        for group, of_group in zip(self._groups.values(), infos, strict=True):
            self._admit(group, of_group)
        return self._info

    def keep(self, dispatcher: Dispatcher) -> None:
        self._context.after_steps = dispatcher.dispatch
        self._keepers = [asyncio.create_task(self._keep(number, dispatcher)) for number in self._groups]

    @property
    def config(self) -> EngineConfig:
        return self._context.config

    @property
    def locations(self) -> list[WorkerLocation]:
        """Of each replica's latest ranks, since one that restarts mostly comes back to the same node."""
        return [where for locations in self._locations.values() for where in locations]

    @property
    def updates(self) -> tuple[Checkpoint, ...]:
        """What a restart would read."""
        return self._context.updates

    async def update_weights(self, checkpoint: Checkpoint, obsolete: Collection[Checkpoint]) -> EngineInfo:
        """No replica may owe an answer. A group that is down gets the new weights before it is admitted."""
        async with self._updating:
            checkpoint = checkpoint.under(self.config.hf_overrides).after(self.updates)
            fingerprint = await update_weights(self._serving(), checkpoint)
            kept = [each for each in self.updates if checkpoint.partial and each not in obsolete]
            self._context.updates = (*kept, checkpoint)
            self._info = replace(self._info, fingerprint=fingerprint)
            return self._info

    async def release(self, parts: tuple[Part, ...]) -> None:
        """No replica may owe an answer. A group that is down gets the order before it is admitted."""
        async with self._updating:
            await release(self._serving(), parts, self._released)
            self._released = parts
            if "weights" in parts:
                self._may_load.clear()
            else:
                self._may_load.set()

    def reset_prefix_caches(self) -> None:
        for group in self._serving():
            group.broadcast(ResetCache())

    def restart(self, rank: int, cause: str) -> None:
        """A ready replica's group ends, and its requests go on elsewhere."""
        self._groups[self.replicas[rank].group].dismiss(cause)

    def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        for number in {replica.group for replica in self.replicas}:
            self._retire(number)

    async def _keep(self, number: int, dispatcher: Dispatcher) -> None:
        def close_replicas(state: State, cause: str) -> None:
            orphans = [handle for replica in self._members(number) for handle in replica.close(state, cause)]
            dispatcher.take_over(orphans, crashed=not group.dismissed)

        troubles = 0
        while True:
            group, since = self._groups[number], time.monotonic()
            close_replicas("restarting", await group.ended())
            close_replicas("restarting", cause := await group.cause())
            if failure := ray_failure():  # nothing can be started again
                close_replicas("failed", failure)
                return
            logger.error("%s Restarting %s.", cause, self._name(number))
            troubles = troubles + 1 if time.monotonic() - since < _HEALTHY_SECONDS else 1
            if (failure := await self._restart(number, troubles, group.locations)) is not None:
                gave_up = f"Gave up on {self._name(number)} after {_ATTEMPTS} failed restarts. {failure}"
                failure = ray_failure() or gave_up
                logger.error("%s", failure)
                close_replicas("failed", failure)
                return
            logger.info("Restarted %s.", self._name(number))
            dispatcher.dispatch()

    async def _restart(self, number: int, troubles: int, predecessors: list[WorkerLocation]) -> str | None:
        """Returns the last failure, unless the group serves again."""
        failure, attempt = None, 0
        while attempt < _ATTEMPTS:
            updates = self.updates
            try:
                self._retire(number)
                await asyncio.sleep(pause(troubles + attempt, self._context.options.max_restart_delay))
                if not self._may_load.is_set():
                    logger.info("The restart of %s waits until the server is woken.", self._name(number))
                    await self._may_load.wait()
                self._context.said.clear()  # so that this start logs its stages too
                for replica in self._members(number):  # a lost node may take long to be replaced
                    await self._context.placement.reserve(replica.rank, math.inf)
                group = self._new_group(number)
                infos = await group.start(predecessors)
                async with self._updating:
                    self._admit(group, await self._catch_up(group, infos))
            except Exception as error:
                if failure := ray_failure():
                    break
                failure = str(error)
                logger.warning("A restart of %s failed: %s", self._name(number), failure)
                attempt += updates is self.updates  # otherwise a trainer may just have deleted its folder
            else:
                return None
        self._retire(number)
        return failure

    async def _catch_up(self, group: WorkerGroup, infos: list[EngineInfo]) -> list[EngineInfo]:
        """With the updates that came while it loaded. Two updates may name one folder."""
        for update in self.updates:
            if not any(update is loaded for loaded in group.updates):
                fingerprint = await update_weights([group], update)
                infos = [replace(info, fingerprint=fingerprint) for info in infos]
        if self._released:
            await release([group], self._released, ())
        return infos

    def _serving(self) -> list[WorkerGroup]:
        return [group for group in self._groups.values() if group.serving]

    def _admit(self, group: WorkerGroup, infos: list[EngineInfo]) -> None:
        for info, where in zip(infos, group.locations, strict=True):
            if info.fingerprint != self._info.fingerprint:
                raise StartupError(
                    f"A worker on {where.host} has the fingerprint {info.fingerprint}, and the cluster "
                    f"{self._info.fingerprint}, so they would give different answers. Give every node the "
                    "same weights and the same samebits, and leave out devices that fail the self-test."
                )
            if info.max_model_len < self._info.max_model_len:
                raise StartupError(
                    f"A worker on {where.host} has a cache for {info.max_model_len} tokens, and the cluster "
                    f"takes sequences of {self._info.max_model_len}. Free its memory."
                )
        self._locations[group.replicas[0].group] = group.locations
        group.admit()

    def _new_group(self, number: int) -> WorkerGroup:
        self._groups[number] = WorkerGroup(self._context, self._members(number))
        return self._groups[number]

    def _retire(self, number: int) -> None:
        if (group := self._groups.pop(number, None)) is not None:
            group.close()
        for replica in self._members(number):
            self._context.placement.release(replica.rank)

    def _members(self, number: int) -> list[Replica]:
        return [replica for replica in self.replicas if replica.group == number]

    def _name(self, number: int) -> str:
        return f"replica {number}" if len(self._members(number)) == 1 else "the replicas"


def pause(troubles: int, longest: float) -> float:
    """Seconds before a start that follows so many deaths and failed starts: 0, 1, 2, 4 and so on."""
    return 0 if troubles <= 1 else min(longest, 2 ** min(troubles - 2, 10))
