"""The answers that one caller is waiting for."""

import asyncio
from collections.abc import AsyncIterator

from samebits.cluster.text.answer import Answer
from samebits.kernels.errors import SamebitsError
from samebits.workers.messages import Update


class UnavailableError(SamebitsError):
    """No replica can answer. The request itself is sound."""


class AnswerError(SamebitsError):
    """A healthy replica could not finish this request."""


class Ticket:
    """Updates are absorbed as they arrive, so a slow reader gets larger pieces and queues nothing."""

    def __init__(self, answers: list[Answer], rank: int) -> None:
        self.answers = answers
        self.rank = rank
        self._unfinished = len(answers)
        self._failure: SamebitsError | None = None
        self._changed: set[int] = set()
        self._news = asyncio.Event()
        self._ended = asyncio.Event()

    def absorb(self, index: int, update: Update) -> bool:
        """Returns whether that answer is finished."""
        answer = self.answers[index]
        finished = answer.absorb(update)
        self._unfinished -= finished
        self._changed.add(index)
        self._news.set()
        if answer.finish_reason == "error":
            self.fail(AnswerError(answer.error))
        elif not self._unfinished:
            self._ended.set()
        return finished

    def fail(self, failure: SamebitsError) -> None:
        self._failure = self._failure or failure
        self._news.set()
        self._ended.set()

    async def finished(self) -> None:
        await self._ended.wait()
        if self._failure:
            raise self._failure

    async def changes(self) -> AsyncIterator[list[int]]:
        """The indexes of the answers that have grown. Take their pieces before the next `await`."""
        while self._unfinished or self._changed or self._failure:
            await self._news.wait()
            self._news.clear()
            if self._failure:
                raise self._failure
            changed, self._changed = sorted(self._changed), set()
            yield changed
