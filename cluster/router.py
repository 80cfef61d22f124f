"""Which replica gets a request, and where it goes on when that one is lost."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

from samebits.cluster.fleet.balance import Affinity, least_loaded
from samebits.cluster.fleet.replica import Replica
from samebits.cluster.fleet_options import FleetOptions
from samebits.cluster.text.answer import Answer
from samebits.cluster.ticket import Ticket, UnavailableError
from samebits.kernels.errors import RequestError
from samebits.workers.messages import EngineInfo, EngineStats, Update

logger = logging.getLogger(__name__)

_SHUTTING_DOWN = "The server is shutting down."
_ABORTED = "A pause aborted this request before its prompt was scored. Send it again."
_POISON = "A worker died or hung twice at the same point of this request, so it is not tried again."


class Router:
    """It belongs to one event loop, and knows nothing of HTTP or Ray."""

    def __init__(
        self, replicas: list[Replica], info: EngineInfo, options: FleetOptions, caching: bool
    ) -> None:
        self.info = info
        self.failovers = 0
        self.paused = self.updating = False  # either holds back the tickets that are not begun
        self.hopeless: str | None = None  # why no replica will ever serve again
        self._replicas = replicas
        self._options = options
        self._affinity = Affinity(info.block_size) if caching and len(replicas) > 1 else None
        self._closing = False
        self._unreleased: set[Ticket] = set()
        self._waiting: dict[Ticket, asyncio.TimerHandle | None] = {}  # in order, each with its deadline
        self._on_trial: Ticket | None = None
        self._emptied, self._given_up = asyncio.Event(), asyncio.Event()

    def submit(self, answers: list[Answer], invariant: bool | None) -> Ticket:
        """Every ticket must be released. An `invariant` of None is the cluster's own mode."""
        if invariant and self.info.fingerprint is None:
            raise RequestError(
                "This server was started with --no-invariant, so it cannot promise the same bits. "
                "Leave `invariant` out, or start the server without that flag.",
                "invariant",
            )
        if self._closing or self.hopeless:
            raise UnavailableError(self.hopeless or _SHUTTING_DOWN)
        ticket = Ticket(answers, invariant=invariant is not False and self.info.fingerprint is not None)
        self._unreleased.add(ticket)
        self._waiting[ticket] = None
        self.dispatch()
        if ticket in self._waiting:
            self._set_deadline(ticket)
        return ticket

    def release(self, ticket: Ticket) -> None:
        """Aborts whatever the ticket is still owed."""
        if ticket not in self._unreleased:
            return
        self._unreleased.remove(ticket)
        self._stop_waiting(ticket)
        if ticket.unfinished():
            ticket.fail(UnavailableError("The request was aborted."))
            self._replicas[ticket.holder].abort(ticket)
            self.dispatch()
        if not self._unreleased:
            self._emptied.set()

    def check_health(self) -> None:
        """Raises unless a request can be served now."""
        if self._closing:
            raise UnavailableError(_SHUTTING_DOWN)
        if not self._ready():
            raise UnavailableError(self._replicas[0].failure)

    def describe(self) -> dict[str, Any]:
        return {
            "invariant_routing": self._options.invariant_routing,
            "failovers": self.failovers,
            "paused": self.paused,
            "system_fingerprint": self.info.fingerprint,
            "replicas": [replica.describe() for replica in self._replicas],
        }

    def stats(self) -> dict[int, EngineStats]:
        return {replica.rank: replica.stats for replica in self._replicas if replica.stats is not None}

    @property
    def restarts(self) -> int:
        return sum(replica.restarts for replica in self._replicas)

    @property
    def quiet(self) -> bool:
        """Whether no answer is begun and unfinished. One that waits for a failover counts."""
        return not any(each.load for each in self._replicas) and not any(t.begun for t in self._waiting)

    def abort_begun(self) -> None:
        """Their answers end with the tokens that they have."""
        for ticket in [ticket for ticket in self._unreleased if ticket.begun]:
            self._stop_waiting(ticket)
            self._replicas[ticket.holder].abort(ticket)
            for index, answer in ticket.unfinished():
                if answer.request.sampling.prompt_logprobs is not None and not answer.token_ids:
                    ticket.fail(UnavailableError(_ABORTED))
                ticket.absorb(index, Update(answer.request.id, finish_reason="abort"))

    def forget_prefixes(self) -> None:
        for replica in self._replicas:
            if self._affinity:
                self._affinity.forget(replica.rank)

    async def given_up(self) -> None:
        """Returns once the router is `hopeless`."""
        await self._given_up.wait()

    async def drain(self) -> None:
        """Refuses new requests, and waits for the open ones for up to `drain_timeout`."""
        self._closing, self.paused = True, False
        self.dispatch()
        if self._unreleased:
            limit = self._options.drain_timeout
            logger.info("Finishing %d open requests, for up to %g s.", len(self._unreleased), limit)
            self._emptied.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), limit)

    def close(self) -> None:
        self._closing = True
        for replica in self._replicas:
            replica.close("failed", _SHUTTING_DOWN)
        self._fail_all(_SHUTTING_DOWN)

    def dispatch(self) -> None:
        """Sends on the waiting tickets, in order, while there is a replica for the first."""
        while self._waiting and (ready := self._ready()) and not self._trial_runs():
            ticket = next(iter(self._waiting))
            if (self.paused or self.updating) and not ticket.begun:
                return
            replica = self._choose(ready, ticket)
            if ticket.suspect:
                # It starts alone, and others wait for its next token, so that a crash has one culprit.
                neighbours = (other for other in ready if other.group == replica.group)
                if any(held.unproven for other in neighbours for held in other.tickets):
                    return
                self._on_trial = ticket
            self._stop_waiting(ticket)
            for answer in ticket.answers:
                if answer.finish_reason is None and not answer.token_ids:
                    answer.fingerprint = self.info.fingerprint
            try:
                replica.submit(ticket)
            except (TypeError, ValueError, OverflowError) as error:
                ticket.fail(RequestError(f"The request holds a value that cannot be used: {error}"))

    def take_over(self, orphans: list[Ticket]) -> None:
        """The tickets of a group that has ended go on from their next tokens, ahead of all others."""
        self._blame(orphans)
        if self._on_trial in orphans:
            self._on_trial = None
        orphans = [ticket for ticket in orphans if not ticket.over]
        self.failovers += len(orphans)
        self._waiting = dict.fromkeys(orphans) | self._waiting
        for ticket in orphans:
            self._set_deadline(ticket)
        for replica in self._replicas:
            if self._affinity and replica.state != "ready":
                self._affinity.forget(replica.rank)
        if all(replica.state == "failed" for replica in self._replicas):
            self.hopeless = self._replicas[0].failure
            self._fail_all(self.hopeless)
            self._given_up.set()
        self.dispatch()

    def _blame(self, orphans: list[Ticket]) -> None:
        """An answer is the same every time, so a request that crashes a group does so at the same token."""
        unproven = [ticket for ticket in orphans if ticket.unproven]
        for ticket in unproven if len(unproven) == 1 else []:
            # A holder that has not worked since the last crash may have been lost in the same event.
            if ticket.crashes and self._replicas[ticket.holder].worked_at > ticket.crashed_at:
                logger.error("A request has brought down its replica twice, and is failed.")
                for index, answer in ticket.unfinished():
                    ticket.absorb(index, Update(answer.request.id, finish_reason="error", error=_POISON))
        for ticket in orphans:
            ticket.crashes, ticket.crashed_at = ticket.crashes + 1, time.monotonic()

    def _ready(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.state == "ready"]

    def _choose(self, ready: list[Replica], ticket: Ticket) -> Replica:
        if ticket.invariant and self._options.invariant_routing == "rank0":
            return ready[0]
        if ticket.invariant and self._affinity:
            return self._affinity.choose(ready, ticket)
        return least_loaded(ready)

    def _trial_runs(self) -> bool:
        if self._on_trial is not None and (self._on_trial.over or not self._on_trial.unproven):
            self._on_trial = None
        return self._on_trial is not None

    def _set_deadline(self, ticket: Ticket) -> None:
        loop = asyncio.get_running_loop()
        self._waiting[ticket] = loop.call_later(self._options.replica_wait, self._expire, ticket)

    def _expire(self, ticket: Ticket) -> None:
        """Only time without any replica counts, and not a wait for its turn or for the end of a pause."""
        outage = time.monotonic() - max(replica.lost_at for replica in self._replicas)
        if (left := 1 if self._ready() else self._options.replica_wait - outage) > 0:
            self._waiting[ticket] = asyncio.get_running_loop().call_later(left, self._expire, ticket)
            return
        self._stop_waiting(ticket)
        waited = f"No replica came back within {self._options.replica_wait:g} s. Try again later."
        ticket.fail(UnavailableError(f"{self._replicas[0].failure} {waited}"))

    def _stop_waiting(self, ticket: Ticket) -> None:
        if (deadline := self._waiting.pop(ticket, None)) is not None:
            deadline.cancel()

    def _fail_all(self, reason: str) -> None:
        for ticket in self._unreleased:
            self._stop_waiting(ticket)
            if not ticket.over:
                ticket.fail(UnavailableError(reason))
