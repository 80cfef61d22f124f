"""One life of the ranks that share collectives: a replica, or with EP all of them."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from samebits.cluster.fleet.actor import Launch, RankActor, WorkerLocation, node_address
from samebits.cluster.fleet.environment import for_workers
from samebits.cluster.fleet.sockets import FrontSockets
from samebits.cluster.fleet.watchdog import Watchdog
from samebits.cluster.options.fleet import FleetOptions
from samebits.cluster.routing import wire
from samebits.cluster.routing.replica import Replica, Worker
from samebits.cluster.runtime.connection import ray_failure
from samebits.cluster.runtime.placement import Placement
from samebits.errors import StartupError
from samebits.workers.config import EngineConfig
from samebits.workers.messages import Checkpoint, EngineInfo
from samebits.workers.models.description import ModelDescription
from samebits.workers.orders import Order, WeightOrder
from samebits.workers.parallel.rank_info import RankInfo
from samebits.workers.progress import progress

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class FleetContext:
    """What all the groups of a cluster share."""

    config: EngineConfig
    description: "ray.ObjectRef[ModelDescription]"  # one copy for all ranks, since a tokenizer is large
    options: FleetOptions
    placement: Placement
    updates: tuple[Checkpoint, ...] = ()  # what leads from the model's weights to the ones served
    after_steps: Callable[[], None] = lambda: None
    said: set[str] = field(default_factory=set)  # ranks all say the same as they start; it is logged once


class WorkerGroup:
    """Ray starts and watches the actors. No Ray call is on the path of a token."""

    def __init__(self, context: FleetContext, replicas: list[Replica]) -> None:
        self.replicas = replicas
        self.locations: list[WorkerLocation] = []
        self.updates = context.updates  # those that it starts with
        self.dismissed = False  # the front ended it, so no request is to blame
        self._context = context
        self._replica_size = context.config.tensor_parallel_size
        self._size = len(replicas) * self._replica_size
        self._on_cpu = context.placement.resources.resource == "CPU"
        self._watchdog = Watchdog(self._size, context.options.hang_timeout, on_cpu=self._on_cpu)
        self._sockets = FrontSockets(node_address())
        self._actors: list[Any] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._threads: list[int] = []
        self._infos: dict[int, EngineInfo] = {}
        self._first_steps: dict[int, wire.Step] = {}
        self._serving = False
        self._messages = 0
        # None marks the end.
        self._weights_reports: asyncio.Queue[wire.WeightsReport | None] = asyncio.Queue()
        self._asking = False
        self._settled, self._ended, self._explained = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._cause = ""
        self._traceback: str | None = None

    async def start(self, predecessors: list[WorkerLocation]) -> list[EngineInfo]:
        """Each rank's facts, once it has loaded the model and passed its self-test."""
        for work in (self._sockets.welcome(self._size), self._listen(), self._guard()):
            self._spawn(work)
        self._spawn(self._launch(predecessors))
        await self._settled.wait()
        if self._ended.is_set():
            raise StartupError(await self.cause())
        return [self._infos[rank] for rank in range(self._size)]

    def admit(self) -> None:
        self._serving = True
        for index, replica in enumerate(self.replicas):
            leader = index * self._replica_size
            workers = [self._worker(rank) for rank in range(leader, leader + self._replica_size)]
            replica.open(partial(self._send, leader), workers, self._infos[leader].cache_blocks)
            replica.absorb(self._first_steps[leader])

    @property
    def serving(self) -> bool:
        return self._serving and not self._ended.is_set()

    def broadcast(self, order: Order) -> None:
        """To every replica."""
        number = None
        if len(self.replicas) > 1:
            self._messages = number = self._messages + 1
        for leader in range(0, self._size, self._replica_size):
            self._sockets.send(leader, wire.Message([order], number))

    async def ask(self, order: WeightOrder) -> list[wire.WeightsReport] | None:
        """Each replica's report, or None if the group has ended. It may take as long as it makes progress."""
        self.broadcast(order)
        self._asking = True
        reports: list[wire.WeightsReport] = []
        while not self._ended.is_set() and len(reports) < len(self.replicas):
            if report := await self._weights_reports.get():
                reports.append(report)
        self._asking = False
        return reports if len(reports) == len(self.replicas) else None

    def dismiss(self, cause: str) -> None:
        """Nothing that it says from now on reaches an answer."""
        if self.serving:
            self.dismissed = True
            self._end(cause)

    async def ended(self) -> str:
        """The first sign of the end. `cause` may know better."""
        await self._ended.wait()
        return self._cause

    async def cause(self) -> str:
        """When a rank dies, its peers' collectives fail before Ray says so. The death is the cause."""
        if self._traceback is not None and self._size > 1:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._explained.wait(), 1)
        if self._traceback is not None:
            logger.error("%s", self._traceback.rstrip())
        return self._cause

    def close(self) -> None:
        self._serving = False
        self._ended.set()
        self._weights_reports.put_nowait(None)
        for task in self._tasks:
            task.cancel()
        self._sockets.close()
        for actor in [] if ray_failure() else self._actors:
            ray.kill(actor)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(self._check)

    def _check(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            logger.error("The front failed at a worker's message.", exc_info=error)
            self._end(f"The front lost track of replica {self.replicas[0].rank}.")

    def _end(self, cause: str, traceback: str | None = None) -> None:
        if not self._ended.is_set() or (self._traceback is not None and traceback is None):
            self._cause, self._traceback = cause, traceback
        if traceback is None:
            self._explained.set()
        self._serving = False
        self._ended.set()
        self._settled.set()
        self._weights_reports.put_nowait(None)

    async def _launch(self, predecessors: list[WorkerLocation]) -> None:
        placement = self._context.placement
        for replica in self.replicas:
            self._actors += placement.start_actors(replica.rank, RankActor)
        credentials, variables = self._sockets.credentials, for_workers()
        joining = [actor.join.remote(credentials, rank, variables) for rank, actor in enumerate(self._actors)]
        self.locations = await asyncio.gather(*map(self._outcome, range(self._size), joining))
        self._threads = [placement.threads(where.node_id, where.cores) for where in self.locations]
        for rank, actor in enumerate(self._actors):
            running = actor.run.remote(self._launch_of(rank, predecessors), self._context.description)
            self._spawn(self._outcome(rank, running))

    async def _outcome(self, rank: int, call: Any) -> Any:
        """A call that fails ends the group, and never returns."""
        try:
            if not isinstance(result := await call, str):
                return result
            self._end(result)
        except RayError as error:
            if failure := ray_failure():
                self._end(failure)
            elif rank < len(self.locations):
                self._end(f"{self._name(rank)} died. It crashed, was killed or ran out of memory.")
            else:
                self._end(f"Ray could not start a worker. Is samebits installed on every node? {error}")
        raise asyncio.CancelledError

    def _launch_of(self, rank: int, predecessors: list[WorkerLocation]) -> Launch:
        context, here, first = self._context, self.locations[rank], self.locations[0]
        environment = {"OMP_NUM_THREADS": str(self._threads[rank])}
        index, tp_rank = divmod(rank, self._replica_size)
        rank_info = RankInfo(self.replicas[index].rank, tp_rank, first.host, first.port)
        if here.gpu is not None:
            # Ray shows an actor its own GPU alone, and ranks must see each other's to map their memory.
            neighbours = (other.gpu for other in self.locations if other.node_id == here.node_id)
            gpus = list(dict.fromkeys(filter(None, neighbours)))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            rank_info = replace(
                rank_info, gpu=gpus.index(here.gpu), shares_gpu=context.options.share_gpu, gpu_reserved=True
            )
        config = replace(context.config, device="cpu") if self._on_cpu else context.config
        local = [earlier for earlier in predecessors if earlier.node_id == here.node_id]
        return Launch(config, rank_info, environment, local, self.updates, context.options.cross_check > 0)

    def _send(self, leader: int, orders: Sequence[Order]) -> None:
        if len(self.replicas) == 1:
            self._sockets.send(leader, wire.Message(orders))
            return
        # Replicas that share their experts step together, so a message to one must wake them all.
        number = self._messages + 1
        self._sockets.send(leader, wire.Message(orders, number))
        self._messages = number
        for other in range(0, self._size, self._replica_size):
            if other != leader:
                self._sockets.send(other, wire.Message([], number))

    async def _listen(self) -> None:
        while True:
            for report in await self._sockets.receive():
                self._watchdog.heard(report.rank)
                self._hear(report)
            self._context.after_steps()
            await asyncio.sleep(0)  # `receive` does not yield while there is a backlog

    def _hear(self, report: wire.Report) -> None:
        match report:
            case wire.Step(rank) if self._serving:
                self._watchdog.stepped()
                self.replicas[rank // self._replica_size].absorb(report)
            case wire.Step(rank):
                self._first_steps[rank] = report
            case wire.WeightsReport():
                self._weights_reports.put_nowait(report)
            case wire.Heartbeat():
                self._hear_heartbeat(report)
            case wire.LogLine(rank, level, text):
                self._log(rank, level, text)
            case wire.Ready(rank, info):
                self._infos[rank] = info
            case wire.Failed(rank, reason, traceback):
                self._end(f"{self._name(rank)} stopped. {reason}" if self._serving else reason, traceback)
        if len(self._infos) == self._size and len(self._first_steps) == len(self.replicas):
            self._settled.set()

    def _hear_heartbeat(self, heartbeat: wire.Heartbeat) -> None:
        if heartbeat.computing:
            self._watchdog.computed()
        progressed = self._watchdog.progressed(advanced=heartbeat.advanced, computing=heartbeat.computing)
        if progressed and not self._serving and not self._ended.is_set():
            progress.stage = heartbeat.stage
            for replica in self.replicas:
                replica.progressed(heartbeat.stage)

    def _log(self, rank: int, level: int, text: str) -> None:
        if rank not in self._infos:
            if text not in self._context.said:
                self._context.said.add(text)
                logger.log(level, "%s", text)
        elif rank % self._replica_size == 0:  # a replica's other ranks repeat their leader
            logger.log(level, "Replica %d: %s", self.replicas[rank // self._replica_size].rank, text)

    async def _guard(self) -> None:
        remedy = "It is taken to hang (see --hang-timeout)."
        while not self._ended.is_set():
            await asyncio.sleep(wire.HEARTBEAT_SECONDS)
            self._watchdog.tick()
            if failure := ray_failure():
                self._end(failure)
            elif (rank := self._watchdog.silent_rank(loading=not self._settled.is_set())) is not None:
                self._end(f"{self._name(rank)} has fallen silent. {remedy}")
            elif self._watchdog.update_stuck(updating=self._asking):
                self._end(f"A weight update of replica {self.replicas[0].rank} makes no progress. {remedy}")
            elif self._watchdog.stuck(owing=any(replica.load or replica.jobs for replica in self.replicas)):
                self._end(f"A step of replica {self.replicas[0].rank} makes no progress. {remedy}")

    def _name(self, rank: int) -> str:
        name = f"A worker of replica {self.replicas[rank // self._replica_size].rank}"
        if rank < len(self.locations):
            name += f" (pid {self.locations[rank].pid} on {self.locations[rank].host})"
        return name

    def _worker(self, rank: int) -> Worker:
        where, info = self.locations[rank], self._infos[rank]
        return Worker(
            pid=where.pid,
            node=where.host,
            device=info.device,
            all_reduce=info.all_reduce,
            gpu=where.gpu,
            threads=self._threads[rank],
            weight_bytes=info.weight_bytes,
        )
