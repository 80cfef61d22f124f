"""The front's record of one DP rank: its state, and the answers that it owes. It outlasts restarts."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from samebits.cluster.requests.answer import Answer
from samebits.cluster.requests.handle import RequestHandle
from samebits.cluster.routing import wire
from samebits.workers.messages import EngineStats, Request
from samebits.workers.orders import Abort, Add, Order

State = Literal["starting", "ready", "restarting", "failed"]


@dataclass(frozen=True, kw_only=True)
class Worker:
    pid: int
    node: str
    device: str
    all_reduce: str
    gpu: str | None
    threads: int
    weight_bytes: int


class Replica:
    def __init__(self, rank: int, group: int) -> None:
        self.rank = rank
        self.group = group  # replicas that share their experts live and die together
        self.state: State = "starting"
        self.failure = ""
        self.workers: list[Worker] = []
        self.stats: EngineStats | None = None
        self.cache_blocks = 0
        self.worked_at = 0.0  # when it last started or stepped
        self.lost_at = 0.0  # when it last stopped being ready
        self.progressed_at = 0.0  # when a start of it last came further
        self.stage = ""  # of that start
        self.requests_served = self.restarts = 0
        # By request id: a handle, and which of its answers.
        self._owed: dict[int, tuple[RequestHandle, int]] = {}

    @property
    def load(self) -> int:
        return len(self._owed)

    @property
    def handles(self) -> list[RequestHandle]:
        return list(dict.fromkeys(handle for handle, _ in self._owed.values()))

    def open(self, send: Callable[[Sequence[Order]], None], workers: list[Worker], cache_blocks: int) -> None:
        self.restarts += self.state == "restarting"
        self.state, self.failure, self.worked_at = "ready", "", time.monotonic()
        self._send, self.workers, self.cache_blocks = send, workers, cache_blocks

    def close(self, state: State, failure: str) -> list[RequestHandle]:
        """Returns the handles that it leaves unfinished."""
        if self.state == "ready":
            self.lost_at = time.monotonic()
        self.state, self.failure, self.workers, self.stats = state, failure, [], None
        self.stage = ""
        orphans = self.handles
        self._owed.clear()
        return orphans

    def progressed(self, stage: str) -> None:
        self.stage, self.progressed_at = stage, time.monotonic()

    def submit(self, handle: RequestHandle) -> None:
        unfinished = handle.unfinished()
        self._send([Add(_remainder(answer)) for _, answer in unfinished])
        for index, answer in unfinished:
            self._owed[answer.request.id] = handle, index
        self.requests_served += 1
        handle.sent_to(self.rank)

    def abort(self, handle: RequestHandle) -> None:
        if ids := [answer.request.id for answer in handle.answers if self._owed.pop(answer.request.id, None)]:
            self._send([Abort(each) for each in ids])

    def absorb(self, step: wire.Step) -> None:
        self.stats, self.worked_at = step.stats, time.monotonic()
        stopped_here = []
        for update in step.updates:
            if (owed := self._owed.get(update.id)) is None:
                continue  # it crossed with an abort
            handle, index = owed
            if handle.absorb(index, update):
                del self._owed[update.id]
                if update.finish_reason is None:
                    stopped_here.append(Abort(update.id))
        if stopped_here:
            self._send(stopped_here)

    def describe(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "state": self.state,
            "requests_served": self.requests_served,
            "open_answers": self.load,
            "restarts": self.restarts,
            "failure": self.failure or None,
            "cache_blocks": self.cache_blocks,
            "stats": self.stats and asdict(self.stats),
            "workers": list(map(asdict, self.workers)),
        }


def _remainder(answer: Answer) -> Request:
    """What is left of an answer that another replica began."""
    return replace(answer.request, answered=tuple(answer.token_ids)) if answer.token_ids else answer.request
