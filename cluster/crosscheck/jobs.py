"""Work that the front asks of a replica for itself. It counts as no load, and nothing waits for it."""

import asyncio
from collections.abc import Callable

from samebits.cluster.crosscheck.findings import Findings
from samebits.cluster.crosscheck.stretches import Run, Stretch, Transcript
from samebits.cluster.routing.router import Router
from samebits.workers.messages import Update
from samebits.workers.orders import Add, SelfCheck

PATIENCE_SECONDS = 5.0  # behind all requests. Without a limit, a replica with a queue would check nothing


class _Job:
    def __init__(self) -> None:
        self.transcript = Transcript()
        self.finished = False
        self.ended = asyncio.Event()

    def hear(self, update: Update) -> None:
        self.transcript.hear(update)
        self.finished = update.finish_reason is not None

    def end(self) -> None:
        self.ended.set()


class Jobs:
    """A pause, sleep, update or drain aborts them, and they begin again after it.

    One that is lost with its replica does not, so no job can bring down a second one.
    """

    def __init__(self, router: Router, findings: Findings) -> None:
        self._router = router
        self._findings = findings
        self._released = asyncio.Event()

    @property
    def held(self) -> bool:
        return self._router.holding or self._router.closing

    def follow_router(self) -> None:
        if not self.held:
            self._released.set()
            return
        for replica in self._router.replicas:
            replica.abort_jobs(*replica.jobs)

    async def recompute(
        self, run: Run, stretch: Stretch, cache_salt: str, priority: int
    ) -> Transcript | None:
        """None if the run has ended, or has other weights by now."""

        def order(job_id: int) -> Add | None:
            current = stretch.fingerprint == self._router.info.fingerprint
            return Add(stretch.request(job_id, cache_salt, priority)) if current else None

        try:
            async with asyncio.timeout(PATIENCE_SECONDS if priority > 0 else None):
                recomputed = await self._run(run, order)
        except TimeoutError:
            return await self.recompute(run, stretch, cache_salt, 0)
        if recomputed is not None:
            self._findings.rows += stretch.rows(recomputed)
        return recomputed

    async def self_check(self, run: Run, *, self_test: bool) -> Transcript | None:
        """Its error is what the replica found wrong. None if the run has ended."""
        if (report := await self._run(run, lambda job_id: SelfCheck(job_id, self_test))) is not None:
            self._findings.digests[run.rank] += 1
        return report

    async def _run(self, run: Run, order_of: Callable[[int], Add | SelfCheck | None]) -> Transcript | None:
        while True:
            while self.held:
                self._released.clear()
                await self._released.wait()
            job_id, job = self._router.spare_id(), _Job()
            if not run.alive or (order := order_of(job_id)) is None:
                return None
            run.replica.start_job(job_id, order, job)
            del order  # as lists, its tokens take ten times what the backlog counts
            try:
                await job.ended.wait()
            finally:
                run.replica.abort_jobs(job_id)
            if job.finished:
                return job.transcript
