"""Which replica gets a request, and where it goes on when that one is lost."""

import asyncio
import itertools
import logging
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from samebits.cluster.options.fleet import FleetOptions
from samebits.cluster.requests.answer import Answer
from samebits.cluster.requests.handle import RequestHandle, UnavailableError
from samebits.cluster.routing.balance import Affinity, least_loaded
from samebits.cluster.routing.replica import Listener, Replica
from samebits.errors import RequestError
from samebits.workers.messages import EngineInfo, EngineStats, Update

logger = logging.getLogger(__name__)

_SHUTTING_DOWN = "The server is shutting down."
_ABORTED = "A pause aborted this request before its prompt was scored. Send it again."
_POISON = "A worker died or hung twice at the same point of this request, so it is not tried again."


class Observer(Protocol):
    def placing(self, handle: RequestHandle, replica: Replica) -> dict[int, Listener]:
        """The handle is about to be sent there. Returns a listener for any of its requests' ids."""

    def dispatched(self) -> None:
        """Anything may have changed: a replica's state or load, the weights, or what is held back."""


class Router:
    """It belongs to one event loop, and knows nothing of HTTP or Ray."""

    def __init__(
        self, replicas: list[Replica], info: EngineInfo, options: FleetOptions, caching: bool
    ) -> None:
        self.info = info
        self.failovers = 0
        self.paused = self.updating = self.asleep = False  # each holds back the handles that are not begun
        self.fatal_error: str | None = None  # why no replica will ever serve again
        self.observer: Observer | None = None
        self.replicas = replicas
        self._options = options
        self._affinity = Affinity(info.block_size) if caching and len(replicas) > 1 else None
        self.closing = False
        self._keeping = False  # the begun handles are held back too, until none of those three holds
        self._woken_at = 0.0
        self._spare_ids = itertools.count(-1, -1)
        self._unreleased: set[RequestHandle] = set()
        # In order, each with its deadline.
        self._waiting: dict[RequestHandle, asyncio.TimerHandle | None] = {}
        self._isolated: RequestHandle | None = None
        self._emptied, self._given_up = asyncio.Event(), asyncio.Event()

    def submit(
        self, answers: list[Answer], invariant: bool | None, request_id: str | None = None
    ) -> RequestHandle:
        """Every handle must be released. An `invariant` of None is the cluster's own mode."""
        if invariant and self.info.fingerprint is None:
            raise RequestError(
                "This server was started with --no-invariant, so it cannot promise the same bits. "
                "Leave `invariant` out, or start the server without that flag.",
                "invariant",
            )
        if self.closing or self.fatal_error:
            raise UnavailableError(self.fatal_error or _SHUTTING_DOWN)
        handle = RequestHandle(
            answers,
            invariant=invariant is not False and self.info.fingerprint is not None,
            request_id=request_id or str(answers[0].request.id),
        )
        self._unreleased.add(handle)
        self._waiting[handle] = None
        self.dispatch()
        if handle in self._waiting:
            self._set_deadline(handle)
        return handle

    def release(self, handle: RequestHandle) -> None:
        """Aborts whatever the handle is still owed."""
        if handle not in self._unreleased:
            return
        self._unreleased.remove(handle)
        self._stop_waiting(handle)
        if handle.unfinished():
            handle.fail(UnavailableError("The request was aborted."))
            self.replicas[handle.holder].abort(handle)
            self.dispatch()
        if not self._unreleased:
            self._emptied.set()

    def check_health(self) -> None:
        """Raises unless a request can be served now."""
        if self.closing:
            raise UnavailableError(_SHUTTING_DOWN)
        if not self.ready():
            first = self.replicas[0]
            raise UnavailableError(f"{first.failure} {first.stage}".rstrip())

    def describe(self) -> dict[str, Any]:
        return {
            "invariant_routing": self._options.invariant_routing,
            "failovers": self.failovers,
            "paused": self.paused,
            "system_fingerprint": self.info.fingerprint,
            "replicas": [replica.describe() for replica in self.replicas],
        }

    def stats(self) -> dict[int, EngineStats]:
        return {replica.rank: replica.stats for replica in self.replicas if replica.stats is not None}

    def ready(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.state == "ready"]

    def spare_id(self) -> int:
        """One that no other request has."""
        return next(self._spare_ids)

    @property
    def holding(self) -> bool:
        return self.paused or self.updating or self.asleep

    @property
    def restarts(self) -> int:
        return sum(replica.restarts for replica in self.replicas)

    @property
    def recovering(self) -> bool:
        """Whether no replica is up, and one is still to come."""
        return not (self.ready() or self.fatal_error or self.closing)

    @property
    def quiet(self) -> bool:
        """Whether no answer is begun and unfinished, unless it is kept. One in a failover counts."""
        failing_over = not self._keeping and any(handle.begun for handle in self._waiting)
        return not failing_over and not any(each.load for each in self.replicas)

    def keep_begun(self) -> None:
        """During a pause. They leave their replicas, and later go on as they would after a failover."""
        self._keeping, self._isolated = True, None
        running = [handle for replica in self.replicas for handle in replica.handles]
        for handle in running:
            self.replicas[handle.holder].abort(handle)
            for _, answer in handle.unfinished():
                # Updates under the old id may still be on their way, and must not be taken for later tokens.
                answer.request = replace(answer.request, id=self.spare_id())
        kept = [handle for handle in running if not handle.over]
        self._waiting = dict.fromkeys(kept) | self._waiting
        for handle in kept:
            self._set_deadline(handle)

    def weights_updated(self, info: EngineInfo) -> None:
        self.info = info
        self.forget_prefixes()
        for handle in self._waiting:
            for _, answer in handle.unfinished() if handle.begun else ():
                answer.go_on_with(info.fingerprint)

    def wake(self) -> None:
        self.asleep, self._woken_at = False, time.monotonic()
        self.dispatch()

    def abort_begun(self) -> None:
        """Their answers end with the tokens that they have."""
        for handle in [handle for handle in self._unreleased if handle.begun]:
            self._stop_waiting(handle)
            self.replicas[handle.holder].abort(handle)
            for index, answer in handle.unfinished():
                if answer.request.sampling.prompt_logprobs is not None and not answer.token_ids:
                    handle.fail(UnavailableError(_ABORTED))
                handle.absorb(index, Update(answer.request.id, finish_reason="abort"))

    def forget_prefixes(self) -> None:
        for replica in self.replicas:
            if self._affinity:
                self._affinity.forget(replica.rank)

    async def given_up(self) -> None:
        """Returns once the router has a `fatal_error`."""
        await self._given_up.wait()

    async def drain(self) -> None:
        """Refuses new requests, and waits for the open ones for up to `drain_timeout`."""
        self.closing, self.paused = True, False
        if self.asleep and self.quiet:  # the trainer has the memory that an answer would need
            self._fail_all(_SHUTTING_DOWN)
        self.dispatch()
        if self._unreleased:
            limit = self._options.drain_timeout
            logger.info("Finishing %d open requests, for up to %g s.", len(self._unreleased), limit)
            self._emptied.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), limit)

    def close(self) -> None:
        self.closing = True
        for replica in self.replicas:
            replica.close("failed", _SHUTTING_DOWN)
        self._fail_all(_SHUTTING_DOWN)

    def dispatch(self) -> None:
        """Sends on the waiting handles, in order, while there is a replica for the first."""
        self._send_waiting()
        if self.observer:
            self.observer.dispatched()

    def _send_waiting(self) -> None:
        holding = self.holding
        self._keeping &= holding
        while self._waiting and (ready := self.ready()) and not self._isolating():
            handle = next(iter(self._waiting))
            if holding and (self._keeping or not handle.begun):
                return
            replica = self._choose(ready, handle)
            if handle.suspect:
                # It starts alone, and others wait for its next token, so that a crash has one culprit.
                neighbours = (other for other in ready if other.group == replica.group)
                if any(held.unproven for other in neighbours for held in other.handles):
                    return
                self._isolated = handle
            self._stop_waiting(handle)
            for answer in handle.answers:
                if answer.finish_reason is None and not answer.token_ids:
                    answer.fingerprint = self.info.fingerprint
            try:
                replica.submit(handle, self.observer.placing(handle, replica) if self.observer else None)
            except (TypeError, ValueError, OverflowError) as error:
                handle.fail(RequestError(f"The request holds a value that cannot be used: {error}"))

    def take_over(self, orphans: list[RequestHandle], *, crashed: bool = True) -> None:
        """The handles of a group that has ended go on from their next tokens, ahead of all others."""
        if crashed:
            self._blame(orphans)
        if self._isolated in orphans:
            self._isolated = None
        orphans = [handle for handle in orphans if not handle.over]
        self.failovers += len(orphans)
        self._waiting = dict.fromkeys(orphans) | self._waiting
        for handle in orphans:
            self._set_deadline(handle)
        for replica in self.replicas:
            if self._affinity and replica.state != "ready":
                self._affinity.forget(replica.rank)
        if all(replica.state == "failed" for replica in self.replicas):
            self.fatal_error = self.replicas[0].failure
            self._fail_all(self.fatal_error)
            self._given_up.set()
        self.dispatch()

    def _blame(self, orphans: list[RequestHandle]) -> None:
        """An answer is the same every time, so a request that crashes a group does so at the same token."""
        unproven = [handle for handle in orphans if handle.unproven]
        for handle in unproven if len(unproven) == 1 else []:
            # A holder that has not worked since the last crash may have been lost in the same event.
            if handle.crashes and self.replicas[handle.holder].worked_at > handle.crashed_at:
                logger.error("A request has brought down its replica twice, and is failed.")
                for index, answer in handle.unfinished():
                    handle.absorb(index, Update(answer.request.id, finish_reason="error", error=_POISON))
        for handle in orphans:
            handle.crashes, handle.crashed_at = handle.crashes + 1, time.monotonic()

    def _choose(self, ready: list[Replica], handle: RequestHandle) -> Replica:
        if handle.invariant and self._options.invariant_routing == "rank0":
            return ready[0]
        if handle.invariant and self._affinity:
            return self._affinity.choose(ready, handle)
        return least_loaded(ready)

    def _isolating(self) -> bool:
        if self._isolated is not None and (self._isolated.over or not self._isolated.unproven):
            self._isolated = None
        return self._isolated is not None

    def _set_deadline(self, handle: RequestHandle) -> None:
        loop = asyncio.get_running_loop()
        self._waiting[handle] = loop.call_later(self._options.replica_wait, self._expire, handle)

    def _expire(self, handle: RequestHandle) -> None:
        """Only time awake counts in which no replica is up, and none comes further in loading."""
        since = max(self._woken_at, *(max(each.lost_at, each.progressed_at) for each in self.replicas))
        outage = time.monotonic() - since
        if (left := 1 if self.ready() or self.asleep else self._options.replica_wait - outage) > 0:
            self._waiting[handle] = asyncio.get_running_loop().call_later(left, self._expire, handle)
            return
        self._stop_waiting(handle)
        waited = f"No replica came back or made progress within {self._options.replica_wait:g} s."
        handle.fail(UnavailableError(f"{self.replicas[0].failure} {waited} Try again later."))

    def _stop_waiting(self, handle: RequestHandle) -> None:
        if (deadline := self._waiting.pop(handle, None)) is not None:
            deadline.cancel()

    def _fail_all(self, reason: str) -> None:
        for handle in self._unreleased:
            self._stop_waiting(handle)
            if not handle.over:
                handle.fail(UnavailableError(reason))
