"""The front's record of one DP rank: its state, and the answers that it owes. It outlasts restarts."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Protocol

from samebits.cluster.requests.answer import Answer
from samebits.cluster.requests.handle import RequestHandle
from samebits.cluster.routing import wire
from samebits.workers.messages import EngineStats, Request, Update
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


class Listener(Protocol):
    """Hears the updates that one replica sends under one id."""

    def hear(self, update: Update) -> None: ...

    def end(self) -> None:
        """The request has finished, was aborted, or was lost with the replica."""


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
        self._listeners: dict[int, Listener] = {}  # by request id
        self.jobs: set[int] = set()  # the ids of the front's own work, which is owed to nobody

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
        self._stop_listening(*self._listeners)
        return orphans

    def progressed(self, stage: str) -> None:
        self.stage, self.progressed_at = stage, time.monotonic()

    def submit(self, handle: RequestHandle, listeners: Mapping[int, Listener] | None = None) -> None:
        unfinished = handle.unfinished()
        self._send([Add(_remainder(answer)) for _, answer in unfinished])
        for index, answer in unfinished:
            self._owed[answer.request.id] = handle, index
        self._listeners.update(listeners or {})
        self.requests_served += 1
        handle.sent_to(self.rank)

    def abort(self, handle: RequestHandle) -> None:
        if ids := [answer.request.id for answer in handle.answers if self._owed.pop(answer.request.id, None)]:
            self._send([Abort(each) for each in ids])
            self._stop_listening(*ids)

    def start_job(self, job_id: int, order: Order, listener: Listener) -> None:
        self._send([order])
        self.jobs.add(job_id)
        self._listeners[job_id] = listener

    def abort_jobs(self, *ids: int) -> None:
        if open_ids := self.jobs.intersection(ids):
            self._send([Abort(each) for each in open_ids])
            self._stop_listening(*open_ids)

    def absorb(self, step: wire.Step) -> None:
        self.stats, self.worked_at = step.stats, time.monotonic()
        stopped_here = []
        for update in step.updates:
            if update.id in self._listeners:
                self._listeners[update.id].hear(update)
                if update.finish_reason is not None:
                    self._stop_listening(update.id)
            if (owed := self._owed.get(update.id)) is None:
                continue  # it is a job's, or crossed with an abort
            handle, index = owed
            if handle.absorb(index, update):
                del self._owed[update.id]
                if update.finish_reason is None:
                    stopped_here.append(Abort(update.id))
                    self._stop_listening(update.id)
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

    def _stop_listening(self, *ids: int) -> None:
        for each in ids:
            self.jobs.discard(each)
            if (listener := self._listeners.pop(each, None)) is not None:
                listener.end()


def _remainder(answer: Answer) -> Request:
    """What is left of an answer that another replica began."""
    return replace(answer.request, answered=tuple(answer.token_ids)) if answer.token_ids else answer.request
