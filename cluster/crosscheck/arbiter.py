"""Which of two replicas that disagree is at fault, and what becomes of it."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable

from samebits.cluster.crosscheck.findings import Evidence, Fault, Findings, Mismatch
from samebits.cluster.crosscheck.jobs import Jobs
from samebits.cluster.crosscheck.stretches import Run, Stretch, Transcript
from samebits.cluster.routing.balance import least_loaded
from samebits.cluster.routing.router import Router
from samebits.workers.ranges import INT64_MAX

logger = logging.getLogger(__name__)

Restart = Callable[[int, str], None]  # takes a DP rank, and the cause

_REST_SECONDS = 60  # after a mismatch that nothing could decide, or self-tests would follow without end


class Arbiter:
    def __init__(self, router: Router, jobs: Jobs, findings: Findings, restart: Restart) -> None:
        self._router, self._jobs, self._findings, self._restart = router, jobs, findings, restart
        self._at_fault: set[Run] = set()
        self._one_mismatch = asyncio.Lock()  # the first verdict mostly explains those that wait
        self._rest_until = 0.0

    async def settle(self, stretch: Stretch, checker: Run, recomputed: Transcript) -> None:
        author, choice, difference = stretch.author, stretch.index, stretch.difference(recomputed)
        what = (
            f"Replica {checker.rank} does not reproduce what replica {author.rank} gave for choice {choice} "
            f"of the request {stretch.request_id}. {difference}"
        )
        async with self._one_mismatch:
            if self._at_fault.isdisjoint((author, checker)):
                await self._decide(stretch, checker, recomputed)
        at_fault = [run.rank for run in (author, checker) if run in self._at_fault]
        verdict = " ".join(f"Replica {rank} is at fault." for rank in at_fault)
        logger.error("%s %s", what, verdict or "Nothing tells which is at fault, so neither is restarted.")
        self._findings.add_mismatch(
            Mismatch(
                time=time.time(),
                request_id=stretch.request_id,
                choice=choice,
                system_fingerprint=stretch.fingerprint,
                answered_by=author.rank,
                checked_by=checker.rank,
                difference=difference,
                at_fault=at_fault,
            )
        )

    def blame(self, run: Run, evidence: Evidence, reason: str) -> None:
        if run in self._at_fault:
            return
        self._at_fault.add(run)
        # Any request of a group may have passed through this replica's experts.
        group = [each for each in self._router.replicas if each.group == run.replica.group]
        held = [handle.request_id for each in group for handle in each.handles] if run.alive else []
        self._findings.add_fault(
            Fault(time=time.time(), replica=run.rank, evidence=evidence, reason=reason, open_requests=held)
        )
        cause = f"Replica {run.rank} computes wrong bits. {reason}"
        if held:
            logger.error(
                "Replica %d may have given wrong bits to the open requests %s.", run.rank, ", ".join(held)
            )
        if run.alive:
            self._restart(run.rank, cause)
        else:
            logger.error("%s It has ended since.", cause)

    async def _decide(self, stretch: Stretch, checker: Run, recomputed: Transcript) -> None:
        author, request = stretch.author, f"the request {stretch.request_id}"
        # Each of the two, with the other, and with what the other gave.
        sides = (author, checker, recomputed), (checker, author, stretch.transcript)
        if (third := self._third(author, checker)) and (opinion := await self._ask(third, stretch)):
            for run, other, others_bits in sides:
                if opinion.agrees_with(others_bits):
                    reason = f"Replicas {other.rank} and {third.rank} agree on other bits for {request}."
                    self.blame(run, "third_replica", reason)
                    return
        if time.monotonic() < self._rest_until:
            return
        reports = await asyncio.gather(*(self._jobs.self_check(run, self_test=True) for run, *_ in sides))
        for (run, *_), report in zip(sides, reports, strict=True):
            if report and report.error:
                self.blame(run, "self_check", report.error)
        # A fault that has passed, or that is in a cached block, shows in neither of those.
        for run, other, others_bits in sides:
            if not self._at_fault.isdisjoint((author, checker)):
                return
            if (again := await self._ask(run, stretch)) and again.agrees_with(others_bits):
                self.blame(
                    run, "repetition", f"Asked again for {request}, it agrees with replica {other.rank}."
                )
                return
        if all(reports):
            self._rest_until = time.monotonic() + _REST_SECONDS

    def _third(self, *disagreeing: Run) -> Run | None:
        """Not one that shares experts with them, and so would repeat an error in those."""
        groups = {run.replica.group for run in disagreeing}
        others = [each for each in self._router.ready() if each.group not in groups]
        return Run.of(least_loaded(others)) if others else None

    async def _ask(self, run: Run, stretch: Stretch) -> Transcript | None:
        """With nothing from its prefix cache, and ahead of all others, since a faulty replica is serving."""
        return await self._jobs.recompute(run, stretch, secrets.token_hex(), -INT64_MAX)
