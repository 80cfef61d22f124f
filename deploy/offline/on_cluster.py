"""How an `LLM` of several ranks runs: a router on a background thread, and the ranks in Ray actors."""

import asyncio
import atexit
import functools
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from samebits.cluster.fleet.control import Control
from samebits.cluster.launch import Prepared, open_cluster, prepare
from samebits.cluster.options.combined import Options
from samebits.cluster.requests.answer import Answer
from samebits.cluster.requests.handle import AnswerError, RequestHandle
from samebits.cluster.routing.router import Router
from samebits.cluster.runtime.connection import connected_ray
from samebits.workers.checkpoints.locate import checkpoint_at
from samebits.workers.messages import Checkpoint
from samebits.workers.sleep_levels import Asleep

if TYPE_CHECKING:
    from samebits.deploy.offline.weight_deltas import WeightDeltas
    from samebits.workers.checkpoints.named import NamedTensors


class OnCluster:
    def __init__(self, options: Options) -> None:
        options.fleet.refuse_cross_check()
        prepared, started = prepare(options), Future[Control]()
        self.intake = prepared.intake
        self._deltas: WeightDeltas | None = None
        self._life = _background().spawn(_host(prepared, started))
        weakref.finalize(self, self._life.cancel).atexit = False
        try:
            self._control = started.result()
        except BaseException:
            self.close()
            raise
        self._router = self._control.router
        self.info = self._router.info

    def run(self, answers: list[Answer], one_finished: Callable[[], object]) -> None:
        _wait_for(_answer(self._router, answers, one_finished))

    def update_weights(self, weights: "str | os.PathLike[str] | NamedTensors") -> None:
        if isinstance(weights, str | os.PathLike):
            _wait_for(self._update(checkpoint_at(weights), []))
            return
        from samebits.deploy.offline.weight_deltas import WeightDeltas  # it imports torch

        self._deltas = self._deltas or WeightDeltas()
        _wait_for(self._update(*self._deltas.write(weights)))

    @property
    def asleep(self) -> Asleep:
        return self._control.asleep

    def sleep(self, level: int) -> None:
        _wait_for(self._control.sleep(level))

    def wake_up(self, tags: Iterable[str] | None) -> None:
        _wait_for(self._control.wake_up(tags))

    def reset_prefix_cache(self) -> None:
        async def reset() -> None:
            self._control.reset_prefix_cache()

        _wait_for(reset())

    def close(self) -> None:
        self._life.stop()
        if self._deltas:
            self._deltas.close()

    async def _update(self, checkpoint: Checkpoint, obsolete: list[Checkpoint]) -> None:
        try:
            await self._control.update_weights(checkpoint, obsolete)
        finally:  # after Ctrl-C too, the update runs to its end
            needed = await self._control.needed()
            self.info = self._router.info
            if self._deltas:
                self._deltas.keep_only(needed)


def _wait_for(work: Coroutine[Any, Any, None]) -> None:
    job = _background().spawn(work)
    try:
        job.result()
    finally:
        job.stop()


async def _host(prepared: Prepared, started: Future[Control]) -> None:
    try:
        async with _background().ray(prepared.options.fleet.ray_address), open_cluster(prepared) as control:
            started.set_result(control)
            await asyncio.Future()
    except Exception as error:
        if started.done():
            raise
        started.set_exception(error)


async def _answer(router: Router, answers: list[Answer], one_finished: Callable[[], object]) -> None:
    """A handle for each answer, so that one that fails takes no other with it."""
    handles: list[RequestHandle] = []
    try:
        handles.extend(router.submit([answer], None) for answer in answers)
        for handle in handles:
            with suppress(AnswerError):  # the answer itself says so
                await handle.finished()
            one_finished()
    finally:
        for handle in handles:
            router.release(handle)


class _Job:
    """A task on the background loop, as another thread sees it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, None]) -> None:
        self._loop, self._over = loop, threading.Event()
        loop.call_soon_threadsafe(self._begin, work)

    def result(self) -> None:
        self._over.wait()
        self._task.result()

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task.cancelling() or self._task.cancel())

    def stop(self) -> None:
        """Returns once it has cleaned up."""
        self.cancel()
        self._over.wait()

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        self._task = self._loop.create_task(work)
        self._task.add_done_callback(lambda _: self._over.set())


class _Background:
    """One for the process. Its thread never ends, since an embedded Ray would die with it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._jobs: weakref.WeakSet[_Job] = weakref.WeakSet()
        self._connection, self._users = ExitStack(), 0
        threading.Thread(target=self._loop.run_forever, name="samebits-router", daemon=True).start()
        atexit.register(self._stop_all)  # before Ray's own exit handler, which was registered earlier

    def spawn(self, work: Coroutine[Any, Any, None]) -> _Job:
        self._jobs.add(job := _Job(self._loop, work))
        return job

    @asynccontextmanager
    async def ray(self, address: str | None) -> AsyncIterator[None]:
        """A process can be connected to one Ray, so its LLMs share the first one's until the last closes."""
        if not self._users:
            self._connection.enter_context(connected_ray(address))
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._connection.close()

    def _stop_all(self) -> None:
        for job in list(self._jobs):
            job.stop()


_background = functools.cache(_Background)
