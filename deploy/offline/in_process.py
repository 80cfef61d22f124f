"""How an `LLM` of one rank runs: it steps an engine on the caller's thread."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from samebits.cluster.options.combined import Options
from samebits.cluster.requests.answer import Answer
from samebits.cluster.requests.loading import read_model
from samebits.errors import SamebitsError
from samebits.workers.checkpoints.locate import checkpoint_at
from samebits.workers.checkpoints.named import NamedTensors, on_host
from samebits.workers.engine import Engine
from samebits.workers.garbage import rare_collections
from samebits.workers.messages import Checkpoint
from samebits.workers.sleep_levels import Asleep, after_sleep, after_wake


class InProcess:
    def __init__(self, options: Options) -> None:
        description, self.intake = read_model(options)
        self._engine = Engine(options.engine, description=description, packed_logprobs=True, prechecked=True)
        self.info = self._engine.info
        self.asleep: Asleep = None
        self._hf_overrides = options.engine.hf_overrides
        self._latest: list[Checkpoint] = []  # the last update, if any
        self._intact = True  # false once a write of weights has broken off

    def run(self, answers: list[Answer], one_finished: Callable[[], object]) -> None:
        """Their requests must have been checked, as the intake's are."""
        engine = self._usable_engine()
        running: dict[int, Answer] = {}
        with _deferred_interrupt() as interrupts, rare_collections():
            try:
                for answer in answers:
                    answer.fingerprint = engine.info.fingerprint
                    engine.add(answer.request)
                    running[answer.request.id] = answer
                while running and not interrupts:
                    for update in engine.step():
                        if update.id in running and running[update.id].absorb(update):
                            del running[update.id]
                            one_finished()
                            if update.finish_reason is None:
                                engine.abort(update.id)
            finally:
                for request_id in running:
                    engine.abort(request_id)

    def update_weights(self, weights: str | os.PathLike[str] | NamedTensors) -> None:
        engine = self._usable_engine()
        if isinstance(weights, str | os.PathLike):
            checkpoint = checkpoint_at(weights).under(self._hf_overrides).after(self._latest)
            engine.stage_weights(checkpoint)
        else:
            checkpoint = Checkpoint("in memory", partial=True)
            engine.stage_weights(dict(on_host(weights)))
        with _deferred_interrupt():
            self._intact = False
            engine.commit_weights()
            self.info, self._latest, self._intact = engine.info, [checkpoint], True

    def sleep(self, level: int) -> None:
        self._release(after_sleep(self.asleep, level))

    def wake_up(self, tags: Iterable[str] | None) -> None:
        self._release(after_wake(self.asleep, tags))

    def reset_prefix_cache(self) -> None:
        self._usable_engine().reset_prefix_cache()

    def close(self) -> None:
        self._engine.close()

    def _release(self, asleep: Asleep) -> None:
        with _deferred_interrupt():
            self._usable_engine().release(asleep or ())
            self.asleep = asleep

    def _usable_engine(self) -> Engine:
        if not self._intact:
            raise SamebitsError("A weight update broke off halfway. Close this LLM and make a new one.")
        return self._engine


@contextmanager
def _deferred_interrupt() -> Iterator[list[int]]:
    """Notes Ctrl-C and raises it on leaving, because in mid-step it would leave the engine half updated."""
    interrupts: list[int] = []
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupts
        return
    signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupts:
        raise KeyboardInterrupt
