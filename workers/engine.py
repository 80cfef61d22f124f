"""One replica: token ids in, token ids out."""

import gc
from collections.abc import Sequence
from concurrent import futures
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, assert_never

import torch

from samebits.errors import RequestError
from samebits.workers.config import EngineConfig
from samebits.workers.execution.runner import PendingStep
from samebits.workers.execution.sleep import Sleeper
from samebits.workers.grammars import Grammars
from samebits.workers.messages import Checkpoint, EngineStats, Request, Update
from samebits.workers.models.description import ModelDescription
from samebits.workers.orders import (
    Abort,
    Add,
    CommitWeights,
    GrammarReady,
    GrammarSlow,
    MaskReady,
    Order,
    Refusable,
    Release,
    ResetCache,
    SelfCheck,
    StageWeights,
    WeightOrder,
)
from samebits.workers.parallel.rank_info import RankInfo
from samebits.workers.scheduling.blocks import BlockPool
from samebits.workers.scheduling.scheduler import Scheduler
from samebits.workers.scheduling.sharing import Caching
from samebits.workers.self_checks import SelfChecks
from samebits.workers.sleep_levels import Part
from samebits.workers.startup import start
from samebits.workers.validation import check_whole_request
from samebits.workers.weight_updates import Source

# How long a step with nothing else to do waits for a grammar, so that its caller does not spin.
_IDLE_SECONDS = 0.001


class Engine:
    """Call `step` while it is `busy`, from one thread at a time.

    The same orders give the same steps. Only a leader looks at whether a grammar is ready or slow, and it
    passes that on as an order.
    """

    def __init__(
        self,
        config: EngineConfig,
        rank_info: RankInfo | None = None,
        updates: Sequence[Checkpoint] = (),
        description: ModelDescription | None = None,
        *,
        self_checks: bool = False,
        packed_logprobs: bool = False,
        prechecked: bool = False,
    ) -> None:
        """It starts with the weights that it would have after those `updates`.

        Given a `description`, it reads no other file of the model. With `self_checks`, it keeps a digest of
        its weights' memory, and takes `SelfCheck` orders. With `packed_logprobs`, its updates have that
        field in place of `logprobs`, which takes the host far less time. With `prechecked`, its caller
        vouches that every request is valid.
        """
        self.runner, selection, self.info, self.lockstep, description, self._weights, passes_self_test = (
            start(config, rank_info, updates, description)
        )
        capacity = self.runner.attention.capacity
        caching: Caching = "prompts" if selection.decode_differs else "all"
        self.scheduler = Scheduler(
            BlockPool(self.info.cache_blocks),
            block_size=capacity.block_size,
            max_sequences=capacity.sequences,
            max_tokens=capacity.tokens,
            caching=caching if config.enable_prefix_caching else "none",
            speculation=config.speculation,
            groups=capacity.groups,
        )
        self._grammars = Grammars(description.tokenizer_json, self.info.vocab_size, self.info.eos_token_ids)
        self._pending: PendingStep | None = None
        self._packed, self._prechecked = packed_logprobs, prechecked
        graphs = self.info.device == "cuda" and not config.enforce_eager
        self._sleeper = Sleeper(self.runner, self.lockstep.ranks, self.info.cache_blocks, graphs=graphs)
        replica = self.lockstep.ranks.replica
        self._checks = SelfChecks(self.runner.model, replica, passes_self_test) if self_checks else None

    @property
    def busy(self) -> bool:
        return self._working or self.lockstep.awake

    @property
    def _working(self) -> bool:
        return self.scheduler.busy or self._pending is not None or bool(self._checks and self._checks.open)

    @property
    def stats(self) -> EngineStats:
        return EngineStats(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting) + len(self.scheduler.held),
            free_blocks=self.scheduler.pool.free,
            preemptions=self.scheduler.preemptions,
            cache_hit_tokens=self.scheduler.blocks.hit_tokens,
            graph_replays=self.runner.graphs.replays,
            drafted_tokens=self.scheduler.drafted_tokens,
            accepted_tokens=self.scheduler.accepted_tokens,
        )

    def add(self, request: Request) -> None:
        if self._sleeper.released:
            raise RequestError("The engine is asleep. Wake it up first.")
        if not self._prechecked:
            check_whole_request(request, self.info)
        self.scheduler.add(
            request, None if request.sampling.grammar is None else self._grammars.start(request)
        )
        self.lockstep.note(Add(request))

    def abort(self, request_id: int) -> None:
        """The request gets no further update. An id that is not open is ignored."""
        self.scheduler.abort(request_id)
        if self._checks:
            self._checks.open.pop(request_id, None)
        self.lockstep.note(Abort(request_id))

    def heard(self, number: int) -> None:
        """With EP, call this for each numbered message to the group, before its orders."""
        self.lockstep.heard(number)

    def reset_prefix_cache(self) -> None:
        """Open requests go on."""
        self.scheduler.pool.forget()
        self.lockstep.note(ResetCache())

    def stage_weights(self, source: Source) -> str | None:
        """Read and check new weights, and return their fingerprint. A refusal is a RequestError.

        Tensors in memory are for a rank that is alone. With EP, call this and `commit_weights` on every
        replica, each time after `heard`.
        """
        if isinstance(source, Checkpoint):
            self._settle(StageWeights(source))
        else:
            assert self.lockstep.ranks.everyone.size == 1, "the other ranks do not have these tensors"
            self._settle()
        return self._weights.stage(source)

    def commit_weights(self) -> None:
        """Write the staged weights in place. If that fails, the engine can only be closed."""
        self._settle(CommitWeights())
        self.scheduler.pool.forget()
        with self._checks.digest.rewriting() if self._checks else nullcontext():
            self.info = replace(self.info, fingerprint=self._weights.commit())

    def release(self, parts: tuple[Part, ...]) -> None:
        """Sleep without these parts, or with none wake up. Weights can be updated either way.

        With EP, call it as `stage_weights`. After a RequestError, it holds what it held before.
        """
        self._settle(Release(parts))
        if parts:
            self.scheduler.pool.forget()
        self._sleeper.hold_all_but(parts)

    def _settle(self, order: WeightOrder | None = None) -> None:
        """Bring every rank of the group to rest after the same step, and then pass on the order."""
        if self.lockstep.follows:  # its leader has done that
            return
        if self.scheduler.busy:
            raise RequestError("Weights cannot change while requests are open. Finish or abort them.")
        while self.busy:
            self.step()
        if order is not None:
            self.lockstep.note(order)
            self.lockstep.wake_followers()

    def execute(self, order: Order) -> str | None:
        """A weight order gives the new weights' fingerprint. A refusal is a RequestError."""
        match order:
            case Add(request):
                self.add(request)
            case Abort(request_id):
                self.abort(request_id)
            case GrammarReady(request_id):
                self.scheduler.release(request_id)
                self.lockstep.note(order)
            case GrammarSlow(request_id):
                self.scheduler.set_slow(request_id)
                self.lockstep.note(order)
            case MaskReady(request_id, still_slow):
                self.scheduler.mask_ready(request_id, still_slow=still_slow)
                self.lockstep.note(order)
            case ResetCache():
                self.reset_prefix_cache()
            case SelfCheck():
                assert self._checks is not None, "it was started without self_checks"
                self._checks.add(order)
                self.lockstep.note(order)
            case StageWeights(checkpoint):
                return self.stage_weights(checkpoint)
            case CommitWeights():
                self.commit_weights()
                return self.info.fingerprint
            case Release(parts):
                self.release(parts)
            case _:
                assert_never(order)
        return None

    def follow(self) -> None:
        """What a rank other than its replica's leader does, until the leader closes."""
        for orders in self.lockstep.orders():
            for order in orders:
                try:
                    self.execute(order)
                except RequestError:
                    if not isinstance(order, Refusable):  # which the leader has refused too
                        raise
            if not (orders and isinstance(orders[-1], WeightOrder)):  # these come in place of a step
                self._step()

    def step(self) -> list[Update]:
        """Launch the next step, then return the updates of the one before, so that a GPU never waits."""
        if self._grammars.timing:
            self._set_aside_slow_grammars()
        if self.scheduler.held or self.scheduler.slow:
            self._release_ready_grammars()
        return self._step()

    def _step(self) -> list[Update]:
        with self.lockstep.step():
            updates = self._land() if self.scheduler.drafting else []
            batch = self.scheduler.schedule()
            self.lockstep.agree(batch, working=self._working)
            pending = self.runner.launch(batch) if batch.sequences else None
            updates += self._land()
            self._pending = pending
            for slow in self.scheduler.slow.values():
                assert slow.grammar_state is not None
                self._grammars.mask_ahead(slow.grammar_state, len(slow.tokens), slow.tokens[-1])
            if self._checks and self._checks.open:
                updates += self._checks.step()
            return updates

    def _land(self) -> list[Update]:
        pending, self._pending = self._pending, None
        if pending is None:
            return []
        return self.scheduler.record(pending.batch, pending.wait(packed=self._packed))

    def _set_aside_slow_grammars(self) -> None:
        for each in self.scheduler.running.values():
            # An expected answer is checked many tokens a step, and so cannot wait for each mask.
            slow = each.grammar_state and each.grammar_state.slow and not each.expected
            if slow and each.id not in self.scheduler.slow:
                self.execute(GrammarSlow(each.id))

    def _release_ready_grammars(self) -> None:
        compiling = {
            held.id: held.grammar_state.compiled
            for held in self.scheduler.held.values()
            if held.grammar_state
        }
        masking = {
            slow.id: (slow.grammar_state, slow.grammar_state.ahead)
            for slow in self.scheduler.slow.values()
            if slow.grammar_state and slow.grammar_state.ahead and slow.masked < len(slow.tokens)
        }
        if self._pending is None:
            work: list[futures.Future[Any]] = [*compiling.values(), *(mask for _, mask in masking.values())]
            futures.wait(work, _IDLE_SECONDS, futures.FIRST_COMPLETED)
        for request_id, compiled in compiling.items():
            if compiled.done():
                self.execute(GrammarReady(request_id))
        for request_id, (grammar_state, mask) in masking.items():
            if mask.done():
                self.execute(MaskReady(request_id, grammar_state.slow))

    def close(self) -> None:
        """Give back the device's memory. The engine cannot be used afterwards."""
        if not hasattr(self, "runner"):
            return
        on_gpu = self.info.device == "cuda"
        if on_gpu:
            torch.cuda.synchronize()
        self._pending = None
        self._grammars.close()
        self.runner.graphs.free()
        del self.runner, self._weights, self._sleeper, self._checks
        self.lockstep.close()
        if on_gpu:
            gc.collect()
            torch.cuda.empty_cache()
