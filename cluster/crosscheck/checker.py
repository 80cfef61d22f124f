"""Choosing the answers to check, handing them to other replicas, and asking for the periodic digests."""

import asyncio
import hashlib
import secrets
from array import array
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from samebits.cluster.crosscheck.arbiter import Arbiter, Restart
from samebits.cluster.crosscheck.backlog import Backlog
from samebits.cluster.crosscheck.findings import Findings
from samebits.cluster.crosscheck.jobs import Jobs
from samebits.cluster.crosscheck.stretches import Run, Stretch, Transcript
from samebits.cluster.options.fleet import FleetOptions
from samebits.cluster.receipts.receipt import scored
from samebits.cluster.requests.handle import RequestHandle
from samebits.cluster.routing.replica import Listener, Replica
from samebits.cluster.routing.router import Router
from samebits.errors import StartupError
from samebits.workers.messages import Request, Update
from samebits.workers.ranges import INT64_MAX

CHECKS_AT_ONCE = 8  # on each replica
_SHARE_OF_MEMORY = 32  # the backlog may take one part in so many of --max-front-memory
_DRAW_BYTES = 16


@dataclass(slots=True)
class _Recording:
    transcript: Transcript
    end: Callable[[], None]

    def hear(self, update: Update) -> None:
        if update.error is None:  # the tokens before an error are checked
            self.transcript.hear(update)


class CrossChecker:
    """It watches a router from its creation until `close`, and belongs to that router's event loop."""

    def __init__(self, router: Router, options: FleetOptions, front_memory: int, restart: Restart) -> None:
        if router.info.decode_differs:
            raise StartupError(
                "--cross-check needs the same bits in prefill and decode, which the attention backend "
                f"{router.info.attention_backend} gives up. Use the default one."
            )
        self.findings = Findings(len(router.replicas))
        self.backlog = Backlog()
        # What open requests leave of the front's budget. They never wait for a check's memory.
        self.free_memory: Callable[[], int] = lambda: front_memory
        self._most_bytes = front_memory // _SHARE_OF_MEMORY
        self._router, self._options = router, options
        self._jobs = Jobs(router, self.findings)
        self._arbiter = Arbiter(router, self._jobs, self.findings, restart)
        self._key = secrets.token_bytes()
        self._checking: Counter[Replica] = Counter()
        self._tasks: set[asyncio.Task[None]] = set()
        for replica in router.replicas:
            self._spawn(self._digest_now_and_then(replica))
        router.observer = self

    def placing(self, handle: RequestHandle, replica: Replica) -> dict[int, Listener]:
        listeners: dict[int, Listener] = {}
        for index, answer in handle.unfinished():
            if (draw := self._draw(answer.request)) < self._options.cross_check * 256**_DRAW_BYTES:
                # A small error seldom changes a token, and nearly always a logprob.
                answer.request = replace(answer.request, sampling=scored(answer.request.sampling))
                listeners[answer.request.id] = self._record(handle, index, replica, draw)
        return listeners

    def dispatched(self) -> None:
        self._jobs.follow_router()
        if not self.backlog.count:
            return
        self._shrink()
        for queue in () if self._jobs.held else self.backlog.queues.values():
            while queue:
                if queue[0].fingerprint != self._router.info.fingerprint:
                    self.backlog.done(queue.popleft())
                    self.findings.outcomes["outdated"] += 1
                elif checker := self._checker_of(queue[0]):
                    self._checking[checker] += 1
                    self._spawn(self._check(queue.popleft(), Run.of(checker)))
                else:
                    break

    def describe(self) -> dict[str, Any]:
        return {
            "fraction": self._options.cross_check,
            "pending": self.backlog.count,
        } | self.findings.describe()

    def close(self) -> None:
        self._router.observer = None
        for task in self._tasks:
            task.cancel()

    def _draw(self, request: Request) -> int:
        """The same for a prompt's choices, which share one list, so that their checks share its rows too."""
        name = b"%d %d" % (request.id if request.parent is None else request.parent, id(request.prompt))
        return int.from_bytes(hashlib.blake2b(name, digest_size=_DRAW_BYTES, key=self._key).digest())

    def _record(self, handle: RequestHandle, index: int, replica: Replica, draw: int) -> _Recording:
        request, answered = handle.answers[index].request, handle.answers[index].token_ids[:]
        author, fingerprint, transcript = Run.of(replica), self._router.info.fingerprint, Transcript()

        def end() -> None:
            if transcript.token_ids or transcript.scored_prompt:
                stretch = Stretch(
                    request_id=handle.request_id,
                    index=index,
                    author=author,
                    fingerprint=fingerprint,
                    draw=draw,
                    prompt=array("I", request.prompt),
                    answered=answered,
                    sampling=request.sampling,
                    transcript=transcript,
                )
                self.backlog.add(stretch)
                self._shrink()

        return _Recording(transcript, end)

    def _shrink(self) -> None:
        self.findings.outcomes["dropped"] += self.backlog.shrink_to(min(self._most_bytes, self.free_memory()))

    def _checker_of(self, stretch: Stretch) -> Replica | None:
        """A prompt's choices go to the same one, unless it is full."""
        others = [each for each in self._router.ready() if each is not stretch.author.replica]
        first = stretch.draw % len(others) if others else 0
        in_turn = others[first:] + others[:first]
        return next((each for each in in_turn if self._checking[each] < CHECKS_AT_ONCE), None)

    async def _check(self, stretch: Stretch, checker: Run) -> None:
        outcomes = self.findings.outcomes
        try:
            # No client can know this salt, so the check shares no cached block with one.
            recomputed = await self._jobs.recompute(checker, stretch, f"{stretch.draw:x}", INT64_MAX)
            if recomputed is None:
                current = stretch.fingerprint == self._router.info.fingerprint
                outcomes["failed" if current else "outdated"] += 1
            elif recomputed.error and stretch.sampling.grammar is not None:
                outcomes["failed"] += 1  # llguidance's limits are no part of the promise
            elif recomputed.agrees_with(stretch.transcript):
                outcomes["matched"] += 1
            else:
                await self._arbiter.settle(stretch, checker, recomputed)
        finally:
            self._checking[checker.replica] -= 1
            self.backlog.done(stretch)
        self.dispatched()

    async def _digest_now_and_then(self, replica: Replica) -> None:
        while True:
            await asyncio.sleep(self._options.weight_digest_interval)
            report = await self._jobs.self_check(run := Run.of(replica), self_test=False)
            if report and report.error:
                self._arbiter.blame(run, "periodic_digest", report.error)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
