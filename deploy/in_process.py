"""How an `LLM` of one rank runs: it steps an engine on the caller's thread."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from samebits.cluster.text.answer import Answer
from samebits.cluster.text.intake import load_intake
from samebits.deploy.options import Options
from samebits.workers.engine import Engine


class InProcess:
    def __init__(self, options: Options) -> None:
        self.intake = load_intake(options.engine.model, options.front)
        self._engine = Engine(options.engine)
        self.info = self._engine.info

    def run(self, answers: list[Answer], one_finished: Callable[[], object]) -> None:
        engine = self._engine
        running: dict[int, Answer] = {}
        with _deferred_interrupt() as interrupts:
            try:
                for answer in answers:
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

    def close(self) -> None:
        self._engine.close()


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
