"""The answers that one caller is waiting for."""

import asyncio
from collections.abc import AsyncIterator, Callable
from copy import copy

from samebits.cluster.requests.answer import Answer
from samebits.errors import SamebitsError
from samebits.workers.messages import Update

_UPDATES_PER_CHECK = 64  # for each answer


class UnavailableError(SamebitsError):
    """No replica can answer. The request itself is sound."""


class AnswerError(SamebitsError):
    """A healthy replica could not finish this request."""


class GrammarError(AnswerError):
    """The request's grammar met one of llguidance's limits in mid-answer."""


class RequestHandle:
    """Updates are absorbed as they arrive, so a slow reader gets larger pieces and queues nothing."""

    def __init__(
        self, answers: list[Answer], rank: int = 0, *, invariant: bool = True, request_id: str = ""
    ) -> None:
        self.answers = answers
        self.request_id = request_id  # as its caller knows it
        self.invariant = invariant
        self.rank = self.holder = rank  # the DP ranks that it was sent to first and last
        self.crashes = 0  # of the groups that held it, since its last token
        self.crashed_at = 0.0
        self.unproven = False  # its holder has sent nothing for it yet
        self.on_growth: Callable[[], None] | None = None  # called now and then, while the answers grow
        self._until_check = _UPDATES_PER_CHECK * len(answers)
        self._sent = False
        self._unfinished = len(answers)
        # Copies are raised: a traceback here would be a cycle, and keep the answers until a full collection.
        self._failure: SamebitsError | None = None
        self._changed: set[int] = set()
        self._reader: asyncio.Future[None] | None = None
        self._placed, self._ended = asyncio.Event(), asyncio.Event()

    @property
    def over(self) -> bool:
        return self._ended.is_set()

    @property
    def begun(self) -> bool:
        """Whether a replica has ever had it."""
        return self._sent

    @property
    def suspect(self) -> bool:
        return self.crashes >= 2

    def unfinished(self) -> list[tuple[int, Answer]]:
        return [(index, answer) for index, answer in enumerate(self.answers) if answer.finish_reason is None]

    def sent_to(self, rank: int) -> None:
        if not self._sent:
            self.rank, self._sent = rank, True
        self.holder, self.unproven = rank, True
        self._placed.set()

    def absorb(self, index: int, update: Update) -> bool:
        """Returns whether that answer is finished."""
        answer = self.answers[index]
        finished = answer.absorb(update)
        self.crashes, self.unproven = 0, False
        self._changed.add(index)
        self._wake_reader()
        if finished:
            self._unfinished -= 1
            if answer.finish_reason == "error":
                of_grammar = (answer.error or "").startswith("The grammar cannot go on")
                self.fail((GrammarError if of_grammar else AnswerError)(answer.error))
            elif not self._unfinished:
                self._ended.set()
        elif self.on_growth:
            self._until_check -= 1
            if not self._until_check:
                self._until_check = _UPDATES_PER_CHECK * len(self.answers)
                self.on_growth()
        return finished

    def fail(self, failure: SamebitsError) -> None:
        self._failure = self._failure or failure
        self._wake_reader()
        self._placed.set()
        self._ended.set()

    async def placed(self) -> None:
        """Returns once a replica has it, which is at once unless all are down. Only then is `rank` known."""
        await self._placed.wait()
        if self._failure and not self._sent:
            raise copy(self._failure)

    async def finished(self) -> None:
        await self._ended.wait()
        if self._failure:
            raise copy(self._failure)

    async def changes(self) -> AsyncIterator[list[int]]:
        """The indexes of the answers that have grown. Take their pieces before the next `await`."""
        while self._unfinished or self._changed or self._failure:
            if not (self._changed or self._failure):
                self._reader = asyncio.get_running_loop().create_future()
                await self._reader
            if self._failure:
                raise copy(self._failure)
            changed = sorted(self._changed)
            self._changed.clear()
            yield changed

    def _wake_reader(self) -> None:
        if (reader := self._reader) is not None:
            self._reader = None
            if not reader.done():
                reader.set_result(None)
