"""One replica: token ids in, token ids out."""

import gc

import torch

from samebits.workers.config import EngineConfig
from samebits.workers.execution.runner import Flight
from samebits.workers.messages import EngineStats, Request, Update
from samebits.workers.parallel.seat import Seat
from samebits.workers.scheduling.blocks import BlockPool
from samebits.workers.scheduling.scheduler import Caching, Scheduler
from samebits.workers.startup import start
from samebits.workers.validation import check_request


class Engine:
    """Call `step` while it is `busy`, from one thread at a time. The same calls give the same steps."""

    def __init__(self, config: EngineConfig, seat: Seat | None = None) -> None:
        self.runner, selection, self.info, self.lockstep = start(config, seat)
        capacity = self.runner.attention.capacity
        caching: Caching = "prompts" if selection.decode_differs else "all"
        self.scheduler = Scheduler(
            BlockPool(self.info.cache_blocks),
            block_size=capacity.block_size,
            max_sequences=capacity.sequences,
            max_tokens=capacity.tokens,
            caching=caching if config.enable_prefix_caching else "none",
        )
        self._flight: Flight | None = None

    @property
    def busy(self) -> bool:
        return self._working or self.lockstep.awake

    @property
    def _working(self) -> bool:
        return self.scheduler.busy or self._flight is not None

    @property
    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            free_blocks=self.scheduler.pool.free,
            preemptions=self.scheduler.preemptions,
            cache_hit_tokens=self.scheduler.cache_hit_tokens,
            graph_replays=self.runner.graphs.replays,
        )

    def add(self, request: Request) -> None:
        check_request(request.prompt, request.sampling, self.info)
        self.scheduler.add(request)
        self.lockstep.note(request)

    def abort(self, request_id: int) -> None:
        """The request gets no further update. An id that is not open is ignored."""
        self.scheduler.abort(request_id)
        self.lockstep.note(request_id)

    def heard(self, number: int) -> None:
        """With EP, call this for each numbered message to the group, after its adds and aborts."""
        self.lockstep.heard(number)

    def follow(self) -> None:
        """What a rank other than its replica's leader does, until the leader closes."""
        for orders in self.lockstep.orders():
            for order in orders:
                if isinstance(order, Request):
                    self.add(order)
                elif isinstance(order, int):
                    self.abort(order)
            self.step()

    def step(self) -> list[Update]:
        """Launch the next step, then return the updates of the one before, so that a GPU never waits."""
        with self.lockstep.step():
            batch = self.scheduler.schedule()
            self.lockstep.agree(batch, working=self._working)
            landing, self._flight = self._flight, self.runner.launch(batch) if batch.sequences else None
            return [] if landing is None else self.scheduler.record(landing.batch, landing.wait())

    def close(self) -> None:
        """Give back the device's memory. The engine cannot be used afterwards."""
        if not hasattr(self, "runner"):
            return
        on_gpu = self.info.device == "cuda"
        if on_gpu:
            torch.cuda.synchronize()
        self._flight = None
        self.runner.graphs.free()
        del self.runner
        self.lockstep.close()
        if on_gpu:
            gc.unfreeze()
            gc.collect()
            torch.cuda.empty_cache()
