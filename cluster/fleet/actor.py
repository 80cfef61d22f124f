"""What runs inside a Ray actor: one rank's engine, and the loop that feeds it from the wire."""

import gc
import logging
import os
import socket
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

import psutil
import ray

from samebits.cluster.fleet.environment import inherit
from samebits.cluster.fleet.sockets import RankSockets, WireCredentials
from samebits.cluster.routing import wire
from samebits.errors import RequestError, SamebitsError
from samebits.workers.config import EngineConfig
from samebits.workers.garbage import rare_collections
from samebits.workers.messages import Checkpoint, Update
from samebits.workers.orders import Add, Refusable, WeightOrder
from samebits.workers.parallel.rank_info import RankInfo
from samebits.workers.progress import progress

if TYPE_CHECKING:
    from samebits.workers.engine import Engine
    from samebits.workers.models.description import ModelDescription  # it imports the Hub's client

# Seconds of processor time in a heartbeat that count as work. A thread that waits uses none.
_COMPUTING = 0.005


@dataclass(frozen=True)
class WorkerLocation:
    node_id: str
    host: str
    port: int  # kept free, in case the group meets here
    pid: int
    born: float  # tells the process from a later one with its pid
    cores: int
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it


@dataclass(frozen=True)
class Launch:
    config: EngineConfig
    rank_info: RankInfo
    environment: dict[str, str]
    predecessors: list[WorkerLocation]  # on this node
    updates: tuple[Checkpoint, ...] = ()  # of the model's weights, in order
    self_checks: bool = False


class RankActor:
    def join(
        self, credentials: WireCredentials, rank: int, variables: dict[str, str]
    ) -> WorkerLocation | str:
        """Text says why it cannot."""
        inherit(variables)
        try:
            self._line = RankSockets(credentials, rank)
        except SamebitsError as error:
            return str(error)
        step_clock = time.pthread_getcpuclockid(threading.get_ident())
        threading.Thread(target=self._send_heartbeats, args=[step_clock], daemon=True).start()
        threading.Thread(target=self._exit_with_the_front, daemon=True).start()
        package_logger = logging.getLogger("samebits")
        package_logger.handlers = [_LogToFront(self._line)]
        package_logger.setLevel(logging.INFO)
        package_logger.propagate = False

        host, context = node_address(), ray.get_runtime_context()
        # Bound but not listening, the port is given to nobody else, and the engine can still listen on it.
        self._placeholder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._placeholder.bind((host, 0))
        return WorkerLocation(
            node_id=context.get_node_id(),
            host=host,
            port=self._placeholder.getsockname()[1],
            pid=os.getpid(),
            born=psutil.Process().create_time(),
            cores=len(os.sched_getaffinity(0)),
            gpu=next(iter(context.get_accelerator_ids().get("GPU", [])), None),
        )

    def run(self, launch: Launch, description: "ModelDescription") -> None:
        """Returns only after a failure. That goes over the wire, so that it follows the last log line."""
        rank = self._line.rank
        try:
            engine = _start(launch, description)
            self._line.send(wire.Ready(rank, engine.info))
            with rare_collections():
                if launch.rank_info.tp_rank == 0:
                    self._lead(engine)
                engine.follow()
        except SamebitsError as error:
            self._line.send(wire.Failed(rank, str(error)))
        except Exception as error:
            reason = f"The engine failed with {type(error).__name__}: {error}"
            self._line.send(wire.Failed(rank, reason, traceback.format_exc()))

    def _lead(self, engine: "Engine") -> NoReturn:
        line = self._line
        while True:
            line.send(wire.Step(line.rank, engine.step() if engine.busy else [], engine.stats))
            if not engine.busy:
                self._obey(engine, line.receive())  # an idle replica sleeps here
            while line.has_orders:
                self._obey(engine, line.receive())

    def _obey(self, engine: "Engine", message: wire.Message) -> None:
        line = self._line
        if message.number is not None:
            engine.heard(message.number)
        for order in message.orders:
            try:
                fingerprint = engine.execute(order)
            except RequestError as error:
                if isinstance(order, Add):
                    refusal = Update(order.request.id, finish_reason="error", error=str(error))
                    line.send(wire.Step(line.rank, [refusal], engine.stats))
                elif isinstance(order, Refusable):
                    line.send(wire.WeightsReport(line.rank, None, str(error)))
                else:
                    raise
            else:
                if isinstance(order, WeightOrder):
                    line.send(wire.WeightsReport(line.rank, fingerprint))

    def _send_heartbeats(self, step_clock: int) -> NoReturn:
        used, advances = 0.0, 0
        while True:
            time.sleep(wire.HEARTBEAT_SECONDS)
            before, used = used, time.clock_gettime(step_clock)
            reported, advances = advances, progress.advances
            computing = used - before > _COMPUTING
            self._line.send(wire.Heartbeat(self._line.rank, computing, advances > reported, progress.stage))

    def _exit_with_the_front(self) -> NoReturn:
        self._line.wait_until_broken()
        time.sleep(2)  # in an orderly stop Ray ends this process first, and then reports no crash
        os._exit(1)


def node_address() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def _start(launch: Launch, description: "ModelDescription") -> "Engine":
    for earlier in launch.predecessors:  # one that hangs may still hold the memory that this rank needs
        with suppress(psutil.Error):
            if (process := psutil.Process(earlier.pid)).create_time() == earlier.born:
                process.kill()
                process.wait(30)
    os.environ.update(launch.environment)
    progress.begin("Importing torch")
    from samebits.workers.engine import Engine  # torch reads the environment, and the front never loads it

    engine = Engine(
        launch.config, launch.rank_info, launch.updates, description, self_checks=launch.self_checks
    )
    if engine.info.device == "cuda":
        # A full collection would walk all of torch's objects, and stall the GPU for dozens of steps.
        gc.collect()
        gc.freeze()
    return engine


class _LogToFront(logging.Handler):
    def __init__(self, line: RankSockets) -> None:
        super().__init__()
        self._line = line

    def emit(self, record: logging.LogRecord) -> None:
        self._line.send(wire.LogLine(self._line.rank, record.levelno, self.format(record)))
