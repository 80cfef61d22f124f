"""What a trainer does to a running cluster: pause it, put it to sleep, and give it new weights."""

import asyncio
import logging
from collections.abc import Collection, Iterable
from typing import Literal, Protocol

from samebits.cluster.crosscheck.checker import CrossChecker
from samebits.cluster.fleet.actor import WorkerLocation
from samebits.cluster.routing.router import Router
from samebits.errors import RequestError
from samebits.workers.config import EngineConfig, LoraModule
from samebits.workers.messages import OWN, Checkpoint, EngineInfo
from samebits.workers.sleep_levels import Asleep, Part, after_sleep, after_wake

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.005  # polling adds nothing to the path of a token

PauseMode = Literal["wait", "abort", "keep"]


class UnknownAdapterError(RequestError):
    """It is not the one that is loaded."""


class Fleet(Protocol):
    @property
    def config(self) -> EngineConfig: ...

    @property
    def locations(self) -> list[WorkerLocation]: ...

    @property
    def updates(self) -> tuple[Checkpoint, ...]: ...

    async def update_weights(
        self, checkpoint: Checkpoint, obsolete: Collection[Checkpoint]
    ) -> EngineInfo: ...

    async def release(self, parts: tuple[Part, ...]) -> None: ...

    def reset_prefix_caches(self) -> None: ...


class Control:
    """Weights change only while no answer is begun and unfinished, but for those that a pause keeps."""

    def __init__(self, router: Router, fleet: Fleet) -> None:
        self.router = router
        self.fleet = fleet
        self.cross_checker: CrossChecker | None = None
        self.asleep: Asleep = None
        self.adapter: LoraModule | None = None  # that is served under a name of its own
        self._unadapted = Checkpoint(OWN)  # what unloading it goes back to
        self._one_update = asyncio.Lock()

    async def pause(self, mode: PauseMode) -> None:
        """Returns when no replica has work, or when somebody has resumed."""
        router = self.router
        router.paused = True
        self._set_aside(mode)
        while router.paused and not router.quiet:
            await asyncio.sleep(_POLL_SECONDS)

    def resume(self) -> None:
        self.router.paused = False
        self.router.dispatch()

    async def sleep(self, level: int, mode: PauseMode = "wait") -> None:
        """Requests wait until all of it is awake again."""
        await asyncio.shield(self._sleep(level, mode))

    async def wake_up(self, tags: Iterable[str] | None) -> None:
        await asyncio.shield(self._wake_up(tags))

    async def update_weights(
        self, checkpoint: Checkpoint, obsolete: Collection[Checkpoint] = ()
    ) -> str | None:
        """Returns the new fingerprint. A partial checkpoint may make earlier ones `obsolete`."""
        # A caller that leaves must not stop it between the phases.
        return await asyncio.shield(self._update(checkpoint, obsolete))

    async def load_adapter(self, name: str, checkpoint: Checkpoint) -> str | None:
        """In the place of any other. Returns the new fingerprint."""
        return await asyncio.shield(self._load(name, checkpoint))

    async def unload_adapter(self, name: str) -> str | None:
        return await asyncio.shield(self._unload(name))

    async def needed(self) -> tuple[Checkpoint, ...]:
        """What a restart would read, once the updates that were asked for are over."""
        async with self._one_update:
            return self.fleet.updates

    def reset_prefix_cache(self) -> None:
        self.fleet.reset_prefix_caches()
        self.router.forget_prefixes()

    def _set_aside(self, mode: PauseMode) -> None:
        if mode == "abort":
            self.router.abort_begun()
        elif mode == "keep":
            self.router.keep_begun()
        self.router.dispatch()  # which takes the cross-checks off the replicas

    async def _sleep(self, level: int, mode: PauseMode) -> None:
        router = self.router
        async with self._one_update:
            parts = after_sleep(self.asleep, level)
            router.asleep = True
            self._set_aside(mode)
            while not router.quiet:
                await asyncio.sleep(_POLL_SECONDS)
            self.asleep = parts
            await self.fleet.release(parts)
            if parts:
                router.forget_prefixes()
        logger.info("Asleep, at level %d.", level)

    async def _wake_up(self, tags: Iterable[str] | None) -> None:
        async with self._one_update:
            left = after_wake(self.asleep, tags)
            if left == self.asleep:
                return
            await self.fleet.release(left or ())
            self.asleep = left
            if left is None:
                self.router.wake()
                logger.info("Awake.")
            # A worker that died meanwhile restarts only now, and the trainer's next update needs one.
            while "weights" not in (left or ()) and self.router.recovering:
                await asyncio.sleep(_POLL_SECONDS)

    async def _update(self, checkpoint: Checkpoint, obsolete: Collection[Checkpoint]) -> str | None:
        async with self._one_update:
            if self.adapter and checkpoint.base is None:
                raise RequestError(
                    f"The old weights stay: the adapter {self.adapter.name!r} is loaded, and these would "
                    "drop it. Call /v1/unload_lora_adapter first.",
                    "weights",
                )
            adapter = self.adapter._replace(path=checkpoint.folder) if self.adapter else None
            return await self._write(checkpoint, obsolete, adapter)

    async def _load(self, name: str, checkpoint: Checkpoint) -> str | None:
        async with self._one_update:
            if not self.adapter:
                self._unadapted = next(iter(self.fleet.updates), Checkpoint(OWN))
            return await self._write(checkpoint, (), LoraModule(name, checkpoint.folder))

    async def _unload(self, name: str) -> str | None:
        async with self._one_update:
            if not (self.adapter and self.adapter.name == name):
                raise UnknownAdapterError(f"No adapter {name!r} is loaded. /v1/models names the one that is.")
            return await self._write(self._unadapted, (), None)

    async def _write(
        self, checkpoint: Checkpoint, obsolete: Collection[Checkpoint], adapter: LoraModule | None
    ) -> str | None:
        router = self.router
        router.updating = True
        try:
            router.dispatch()  # which takes the cross-checks off the replicas
            while not router.quiet:
                await asyncio.sleep(_POLL_SECONDS)
            router.weights_updated(await self.fleet.update_weights(checkpoint, obsolete))
            self.adapter = adapter
        finally:
            router.updating = False
            router.dispatch()
        fingerprint, origin = router.info.fingerprint, checkpoint.folder or "the model"
        logger.info("Serving the weights of %s, with fingerprint %s.", origin, fingerprint)
        return fingerprint
