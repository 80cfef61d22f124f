"""What a trainer does to a running cluster: pause it, give it new weights, and let it go on."""

import asyncio
import logging
from collections.abc import Collection
from typing import Literal, Protocol

from samebits.cluster.fleet.actor import WorkerLocation
from samebits.cluster.routing.router import Router
from samebits.workers.config import EngineConfig
from samebits.workers.messages import Checkpoint, EngineInfo

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.005  # polling adds nothing to the path of a token

PauseMode = Literal["wait", "abort", "keep"]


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

    def reset_prefix_caches(self) -> None: ...


class Control:
    """Weights change only while no answer is begun and unfinished, but for those that a pause keeps."""

    def __init__(self, router: Router, fleet: Fleet) -> None:
        self.router = router
        self.fleet = fleet
        self._one_update = asyncio.Lock()

    async def pause(self, mode: PauseMode) -> None:
        """Returns when no replica has work, or when somebody has resumed."""
        router = self.router
        router.paused = True
        if mode == "abort":
            router.abort_begun()
        elif mode == "keep":
            router.keep_begun()
        while router.paused and not router.quiet:
            await asyncio.sleep(_POLL_SECONDS)

    def resume(self) -> None:
        self.router.paused = False
        self.router.dispatch()

    async def update_weights(
        self, checkpoint: Checkpoint, obsolete: Collection[Checkpoint] = ()
    ) -> str | None:
        """Returns the new fingerprint. A partial checkpoint may make earlier ones `obsolete`."""
        # A caller that leaves must not stop it between the phases.
        return await asyncio.shield(self._update(checkpoint, obsolete))

    async def needed(self) -> tuple[Checkpoint, ...]:
        """What a restart would read, once the updates that were asked for are over."""
        async with self._one_update:
            return self.fleet.updates

    def reset_prefix_cache(self) -> None:
        self.fleet.reset_prefix_caches()
        self.router.forget_prefixes()

    async def _update(self, checkpoint: Checkpoint, obsolete: Collection[Checkpoint]) -> str | None:
        router = self.router
        async with self._one_update:
            router.updating = True
            try:
                while not router.quiet:
                    await asyncio.sleep(_POLL_SECONDS)
                router.weights_updated(await self.fleet.update_weights(checkpoint, obsolete))
            finally:
                router.updating = False
                router.dispatch()
        fingerprint = router.info.fingerprint
        logger.info("Serving the weights of %s, with fingerprint %s.", checkpoint.folder, fingerprint)
        return fingerprint
