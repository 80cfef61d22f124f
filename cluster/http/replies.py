"""A handle's answers, as one JSON body or as a stream of events."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable

from msgspec.json import encode

from samebits.cluster.http.bodies import StreamOptions
from samebits.cluster.http.choices import Choices, Json
from samebits.cluster.http.errors import explain
from samebits.cluster.requests.answer import Answer, Piece
from samebits.cluster.requests.handle import RequestHandle
from samebits.errors import SamebitsError

_QUICK_LOGPROBS = 500  # positions; more are written in a thread


class Reply:
    def __init__(self, handle: RequestHandle, choices: Choices, model: str, fingerprint: str | None) -> None:
        self.handle = handle
        self._choices = choices
        self._envelope: Json = {
            "id": f"{choices.id_prefix}-{uuid.uuid4().hex}",
            "object": choices.object_name,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": fingerprint,
        }

    async def whole(self) -> bytes:
        await self.handle.finished()
        scored = sum(len(each.logprobs) + len(each.prompt_logprobs) for each in self.handle.answers)
        return self._whole() if scored <= _QUICK_LOGPROBS else await asyncio.to_thread(self._whole)

    async def stream(self, write: Callable[[bytes], Awaitable[None]], options: StreamOptions) -> bytes:
        """While `write` waits, the answers grow, and the next event holds all that they gained.

        Returns the closing events, which can go out with the end of the response.
        """
        answers, choice_of = self.handle.answers, self._choices.choice
        sampling = answers[0].request.sampling
        scored = sampling.logprobs is not None or sampling.prompt_logprobs is not None
        running_usage = options.include_usage and options.continuous_usage_stats
        start = b"data: " + encode(self._envelope)[:-1] + b',"choices":['
        first = True

        def events(pieces: list[tuple[int, Piece]], end: bytes) -> bytes:
            nonlocal first
            written = [
                start + encode(choice_of(index, answers[index], piece)) + end for index, piece in pieces
            ]
            if first and (header := self._choices.header([answers[pieces[0][0]]])):
                written[0] = written[0].removesuffix(b"}\n\n") + b",%b\n\n" % encode(header)[1:]
            first = False
            return b"".join(written)

        try:
            async for changed in self.handle.changes():
                pieces = [(index, answers[index].take()) for index in changed]
                end = b'],"usage":%b}\n\n' % encode(self._usage()) if running_usage else b"]}\n\n"
                if scored and sum(_positions(answers[i], piece) for i, piece in pieces) > _QUICK_LOGPROBS:
                    await write(await asyncio.to_thread(events, pieces, end))
                else:
                    await write(events(pieces, end))
        except SamebitsError as error:  # the status has been sent already
            return _event(bytes(explain(error).body)) + _event(b"[DONE]")
        usage = encode(self._envelope | {"choices": [], "usage": self._usage()})
        return (_event(usage) if options.include_usage else b"") + _event(b"[DONE]")

    def _whole(self) -> bytes:
        answers = self.handle.answers
        choices = [self._choices.choice(index, each, each.take()) for index, each in enumerate(answers)]
        header = self._choices.header(answers)
        return encode(self._envelope | header | {"choices": choices, "usage": self._usage()})

    def _usage(self) -> Json:
        prompt_tokens = completion_tokens = cached_tokens = 0
        for answer in self.handle.answers:
            completion_tokens += len(answer.token_ids)
            if answer.request.sampling.choice == 0:  # a prompt counts once
                prompt_tokens += len(answer.prompt.token_ids)
                cached_tokens += answer.cached_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


def _positions(answer: Answer, piece: Piece) -> int:
    return len(piece.logprobs) + piece.first * len(answer.prompt_logprobs)


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
