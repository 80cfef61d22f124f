"""A handle's answers, as one JSON body or as a stream of events."""

import asyncio
import time
import uuid
from collections.abc import Iterator

from samebits.cluster.http.bodies import StreamOptions
from samebits.cluster.http.choices import Choices, Json
from samebits.cluster.http.chunks import ROWS_AT_ONCE, Write, encode, fragments, write_chunks
from samebits.cluster.http.errors import explain
from samebits.cluster.requests.answer import Piece
from samebits.cluster.requests.handle import RequestHandle
from samebits.errors import SamebitsError


class Reply:
    def __init__(
        self,
        handle: RequestHandle,
        choices: Choices,
        model: str,
        fingerprint: str | None,
        request_id: str | None = None,
        turns: asyncio.Lock | None = None,
    ) -> None:
        self.handle = handle
        self._choices = choices
        self._turns = turns or asyncio.Lock()
        self._envelope: Json = {
            "id": f"{choices.id_prefix}-{request_id or uuid.uuid4().hex}",
            "object": choices.object_name,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": fingerprint,
            **choices.labels,
        }

    def response(self) -> Json:
        """Of a finished handle, for `fragments`. Each choice is made as it is written, and then forgotten."""
        answers, choice_of = self.handle.answers, self._choices.choice
        choices = (choice_of(index, each, each.take(forget=True)) for index, each in enumerate(answers))
        return self._envelope | self._choices.header(answers) | {"choices": choices, "usage": self._usage()}

    async def whole(self) -> bytes:
        await self.handle.finished()
        chunks: list[bytes] = []

        async def keep(chunk: bytes) -> None:
            chunks.append(chunk)

        await keep(await write_chunks(fragments(self.response()), keep, self._turns))
        return b"".join(chunks)

    async def stream(self, write: Write, options: StreamOptions) -> bytes:
        """While `write` waits, the answers grow, and the next event holds all that they gained.

        Returns the closing events, which can go out with the end of the response.
        """
        answers, choice_of = self.handle.answers, self._choices.choice
        unscored = answers[0].request.sampling.prompt_logprobs is not None
        running_usage = options.include_usage and options.continuous_usage_stats
        start = b"data: " + encode(self._envelope)[:-1] + b',"choices":['
        header: Json | None = None
        held_back: list[int] = []

        def events(pieces: list[tuple[int, Piece]], end: bytes) -> Iterator[bytes]:
            nonlocal header
            while pieces:
                index, piece = pieces.pop()
                choice = choice_of(index, answers[index], piece)
                if _short(piece):
                    yield start + encode(choice) + end
                    continue
                more: Json = {}
                if header is None:
                    more = header = self._choices.header([answers[index]])
                yield start
                yield from fragments(choice)
                yield end.removesuffix(b"}\n\n")
                for name, value in more.items():
                    yield b",%b:" % encode(name)
                    yield from fragments(value)
                yield b"}\n\n"

        try:
            async for changed in self.handle.changes():
                if unscored:  # a first piece needs its prompt's scores, which come with the first choice
                    changed = sorted({*changed, *held_back})
                    held_back = [index for index in changed if self._lacks_scores(index)]
                    changed = [index for index in changed if not self._lacks_scores(index)]
                    unscored = any(map(self._lacks_scores, range(len(answers))))
                end = b'],"usage":%b}\n\n' % encode(self._usage()) if running_usage else b"]}\n\n"
                if len(changed) == 1:
                    [index] = changed
                    if _short(piece := answers[index].take(True)):  # nearly every token goes this way
                        await write(start + encode(choice_of(index, answers[index], piece)) + end)
                        continue
                    pieces = [(index, piece)]
                    del piece
                else:
                    pieces = [(index, answers[index].take(True)) for index in reversed(changed)]
                if rest := await write_chunks(events(pieces, end), write, self._turns):
                    await write(rest)
        except SamebitsError as error:  # the status has been sent already
            return _event(bytes(explain(error).body)) + _event(b"[DONE]")
        usage = encode(self._envelope | {"choices": [], "usage": self._usage()})
        return (_event(usage) if options.include_usage else b"") + _event(b"[DONE]")

    def _lacks_scores(self, index: int) -> bool:
        answers = self.handle.answers
        return not answers[index - answers[index].request.sampling.choice].first_heard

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


def _short(piece: Piece) -> bool:
    """Whether its choice is plain JSON, without `Rows`."""
    return not piece.first and len(piece.token_ids) <= ROWS_AT_ONCE


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
