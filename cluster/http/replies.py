"""A ticket's answers, as one JSON body or as a stream of events."""

import time
import uuid
from collections.abc import AsyncIterator

from msgspec.json import encode

from samebits.cluster.http.choices import Choices, Json
from samebits.cluster.http.errors import explain
from samebits.cluster.ticket import Ticket
from samebits.kernels.errors import SamebitsError


class Reply:
    def __init__(self, ticket: Ticket, choices: Choices, model: str, fingerprint: str | None) -> None:
        self._ticket = ticket
        self._choices = choices
        self._envelope: Json = {
            "id": f"{choices.id_prefix}-{uuid.uuid4().hex}",
            "object": choices.object_name,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": fingerprint,
        }

    async def whole(self) -> bytes:
        await self._ticket.finished()
        answers = self._ticket.answers
        choices = [self._choices.choice(index, answer) for index, answer in enumerate(answers)]
        header = self._choices.header(answers)
        return encode(self._envelope | header | {"choices": choices, "usage": self._usage()})

    async def events(self, include_usage: bool) -> AsyncIterator[bytes]:
        answers = self._ticket.answers
        header = self._choices.header(answers)
        try:
            async for changed in self._ticket.changes():
                events = []
                for index in changed:
                    choice = self._choices.choice(index, answers[index])
                    events.append(_event(encode(self._envelope | header | {"choices": [choice]})))
                    header = {}
                yield b"".join(events)
            if include_usage:
                yield _event(encode(self._envelope | {"choices": [], "usage": self._usage()}))
        except SamebitsError as error:
            yield _event(bytes(explain(error).body))  # the status has been sent already
        yield _event(b"[DONE]")

    def _usage(self) -> Json:
        answers = self._ticket.answers
        one_per_prompt = [answer for answer in answers if answer.request.sampling.choice == 0]
        prompt_tokens = sum(len(answer.prompt.token_ids) for answer in one_per_prompt)
        completion_tokens = sum(len(answer.token_ids) for answer in answers)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in one_per_prompt)},
        }


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
