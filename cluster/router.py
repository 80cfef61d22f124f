"""The replicas of one model, and which of them gets a request."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from samebits.cluster.embedded_ray import private_directory
from samebits.cluster.replica import Replica
from samebits.cluster.text.answer import Answer
from samebits.cluster.ticket import Ticket, UnavailableError
from samebits.kernels.errors import RequestError
from samebits.workers.config import EngineConfig
from samebits.workers.messages import EngineInfo


class Router:
    """It belongs to one event loop, and knows nothing of HTTP."""

    def __init__(self, replicas: list[Replica], info: EngineInfo) -> None:
        self._replicas = replicas
        self.info = info

    def submit(self, answers: list[Answer], invariant: bool | None) -> Ticket:
        """Every ticket must be released. An `invariant` of None is the cluster's own mode."""
        if invariant and self.info.fingerprint is None:
            raise RequestError(
                "This server was started with --no-invariant, so it cannot promise the same bits. "
                "Leave `invariant` out, or start the server without that flag.",
                "invariant",
            )
        replica = self.first_ready()
        ticket = Ticket(answers, replica.rank)
        replica.submit(ticket)
        return ticket

    def release(self, ticket: Ticket) -> None:
        """Aborts whatever the ticket is still owed."""
        self._replicas[ticket.rank].abort(ticket)

    def first_ready(self) -> Replica:
        for replica in self._replicas:
            if replica.state == "ready":
                return replica
        raise UnavailableError(self._replicas[0].failure)


@asynccontextmanager
async def start_router(config: EngineConfig) -> AsyncIterator[Router]:
    """Starts the replicas on the Ray that this process is connected to, and stops them on leaving."""
    with private_directory() as socket_directory:
        replicas = [Replica(0, config, socket_directory)]
        try:
            infos = await asyncio.gather(*(replica.started() for replica in replicas))
            yield Router(replicas, infos[0])
        finally:
            for replica in replicas:
                replica.stop("The server is shutting down.")
