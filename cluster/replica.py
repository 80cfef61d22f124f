"""The front's end of one replica: its actors, its sockets and the answers that it owes."""

import asyncio
import logging
from typing import Any, Literal

import ray
import zmq.asyncio
from ray.exceptions import RayError

from samebits.cluster import wire
from samebits.cluster.placement import place_ranks
from samebits.cluster.ticket import Ticket, UnavailableError
from samebits.kernels.errors import StartupError
from samebits.workers.config import EngineConfig
from samebits.workers.messages import EngineInfo, Update

logger = logging.getLogger(__name__)


class Replica:
    """Ray starts and watches the actors. No Ray call is on the path of a token."""

    def __init__(self, rank: int, config: EngineConfig, socket_directory: str) -> None:
        self.rank = rank
        self.state: Literal["starting", "ready", "dead"] = "starting"
        self.failure = ""
        self._owed: dict[int, tuple[Ticket, int]] = {}  # by request id: a ticket, and which of its answers
        self._started: asyncio.Future[EngineInfo] = asyncio.get_running_loop().create_future()
        stem = f"ipc://{socket_directory}/{rank}"
        addresses = wire.Addresses(orders=f"{stem}-orders", reports=f"{stem}-reports")
        self._inbox = wire.bind_inbox(zmq.asyncio.Context.instance(), addresses.reports)
        self._outbox = wire.Outbox(addresses.orders)
        self._actors = place_ranks(config, addresses)
        self._tasks = [asyncio.create_task(self._watch(actor.run.remote(config))) for actor in self._actors]
        self._tasks.append(asyncio.create_task(self._listen()))

    async def started(self) -> EngineInfo:
        return await self._started

    def submit(self, ticket: Ticket) -> None:
        self._outbox.send(wire.Orders(add=[answer.request for answer in ticket.answers]))
        for index, answer in enumerate(ticket.answers):
            self._owed[answer.request.id] = ticket, index

    def abort(self, ticket: Ticket) -> None:
        ids = [answer.request.id for answer in ticket.answers if self._owed.pop(answer.request.id, None)]
        if ids:
            self._outbox.send(wire.Orders(abort=ids))
            ticket.fail(UnavailableError("The request was aborted."))

    def stop(self, reason: str) -> None:
        """Everyone who is waiting is told `reason`."""
        if self.state == "dead":
            return
        self.state, self.failure = "dead", reason
        if not self._started.done():
            self._started.set_exception(StartupError(reason))
        for ticket, _ in self._owed.values():
            ticket.fail(UnavailableError(reason))
        self._owed.clear()
        for task in self._tasks:
            task.cancel()
        for actor in self._actors:
            ray.kill(actor)
        self._inbox.close(linger=0)
        self._outbox.close()

    def _lose(self, reason: str) -> None:
        if self.state == "ready":
            logger.error("%s Restart the server.", reason)
        self.stop(reason)

    async def _watch(self, run: Any) -> None:
        try:
            await run
        except RayError as error:
            logger.error("Ray reports: %s", error)
            self._lose(f"A worker of replica {self.rank} died. It crashed, was killed or ran out of memory.")

    async def _listen(self) -> None:
        try:
            while self.state != "dead":
                self._hear(wire.decode_report(await self._inbox.recv()))
                await asyncio.sleep(0)  # `recv` does not yield while there is a backlog
        except Exception:
            logger.exception("A message from replica %d could not be handled.", self.rank)
            self._lose(f"The front lost track of replica {self.rank}.")

    def _hear(self, report: wire.Report) -> None:
        match report:
            case wire.Step(updates):
                self._absorb(updates)
            case wire.LogLine(level, text):
                logger.log(level, "%s", text)
            case wire.Ready(info):
                self.state = "ready"
                self._started.set_result(info)
            case wire.Failed(reason):
                self._lose(reason)

    def _absorb(self, updates: list[Update]) -> None:
        stopped_here = []
        for update in updates:
            if (owed := self._owed.get(update.id)) is None:
                continue  # it crossed with an abort
            ticket, index = owed
            if ticket.absorb(index, update):
                del self._owed[update.id]
                if update.finish_reason is None:
                    stopped_here.append(update.id)
        if stopped_here:
            self._outbox.send(wire.Orders(abort=stopped_here))
