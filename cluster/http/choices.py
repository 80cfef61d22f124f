"""A piece of an answer, as one entry of `choices`."""

import math
from collections.abc import Iterator
from typing import Any, Protocol

from samebits.cluster.http.bodies import Body, ChatBody, CompletionBody
from samebits.cluster.text.answer import Answer, Piece
from samebits.cluster.text.detokenizer import Detokenizer
from samebits.cluster.text.tokenizer import Prompt, Tokenizer, numbered
from samebits.workers.messages import TokenLogprobs

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # JSON has no minus infinity, and OpenAI writes this


class Choices(Protocol):
    id_prefix: str
    object_name: str

    def header(self, answers: list[Answer]) -> Json:
        """Fields for the top of the response, or of a stream's first chunk."""

    def choice(self, index: int, answer: Answer) -> Json:
        """Takes what the answer has gained since the last call."""


class _SharedFields:
    def __init__(self, body: Body, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._with_ids = body.return_token_ids
        self._name = (
            numbered if tokenizer is None or body.return_tokens_as_token_ids else tokenizer.token_text
        )

    def _fields(self, index: int, answer: Answer, piece: Piece) -> Json:
        fields: Json = {
            "index": index,
            "logprobs": None,
            "finish_reason": answer.finish_reason,
            "stop_reason": answer.stop_reason,
        }
        if self._with_ids:
            fields["token_ids"] = piece.token_ids
            if piece.first:
                fields["prompt_token_ids"] = answer.prompt.token_ids
        return fields


class CompletionChoices(_SharedFields):
    id_prefix = "cmpl"
    object_name = "text_completion"

    def __init__(self, body: CompletionBody, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, tokenizer)
        self._echo = body.echo
        self._scored = body.logprobs is not None
        self._echoed_length: dict[int, int] = {}

    def header(self, answers: list[Answer]) -> Json:
        return {}

    def choice(self, index: int, answer: Answer) -> Json:
        piece = answer.take()
        choice = self._fields(index, answer, piece)
        text, token_ids = piece.text, piece.token_ids
        entries: list[TokenLogprobs | None] = [*piece.logprobs]
        prompt_offsets: list[int] = []
        if self._echo and piece.first:
            prompt_text, prompt_offsets = self._spelled(answer.prompt)
            self._echoed_length[index] = len(prompt_text)
            text, token_ids = prompt_text + text, answer.prompt.token_ids + token_ids
            entries = [None, *answer.prompt_logprobs, *entries]
        choice["text"] = text
        if self._scored:
            shift = self._echoed_length.get(index, 0)
            choice["logprobs"] = {
                "tokens": [self._name(token_id) for token_id in token_ids],
                "token_logprobs": [entry and _finite(entry.logprob) for entry in entries],
                "top_logprobs": [
                    entry and self._best(token_id, entry)
                    for token_id, entry in zip(token_ids, entries, strict=True)
                ],
                "text_offset": prompt_offsets + [shift + offset for offset in piece.offsets],
            }
        return choice

    def _best(self, token_id: int, entry: TokenLogprobs) -> dict[str, float]:
        """The best tokens, and the position's own. Of two that are spelled alike, the better one counts."""
        best: dict[str, float] = {}
        for candidate, logprob in (*_top(entry), (token_id, entry.logprob)):
            best.setdefault(self._name(candidate), _finite(logprob))
        return best

    def _spelled(self, prompt: Prompt) -> tuple[str, list[int]]:
        if prompt.text is not None and prompt.offsets is not None:
            return prompt.text, prompt.offsets
        if self._tokenizer is None:
            return "", [0] * len(prompt.token_ids)
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=False)
        return "".join(map(detokenizer.add, prompt.token_ids)) + detokenizer.flush(), detokenizer.offsets


class ChatChoices(_SharedFields):
    id_prefix = "chatcmpl"

    def __init__(self, body: ChatBody, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, tokenizer)
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"
        self._message_key = "delta" if body.stream else "message"
        self._scored = body.logprobs

    def header(self, answers: list[Answer]) -> Json:
        return {"prompt_token_ids": answers[0].prompt.token_ids} if self._with_ids else {}

    def choice(self, index: int, answer: Answer) -> Json:
        piece = answer.take()
        choice = self._fields(index, answer, piece)
        choice[self._message_key] = ({"role": "assistant"} if piece.first else {}) | {"content": piece.text}
        if self._scored:
            content = [
                self._token(token_id, entry.logprob)
                | {"top_logprobs": [self._token(*candidate) for candidate in _top(entry)]}
                for token_id, entry in zip(piece.token_ids, piece.logprobs, strict=True)
            ]
            choice["logprobs"] = {"content": content}
        return choice

    def _token(self, token_id: int, logprob: float) -> Json:
        raw = list(self._tokenizer.token_bytes(token_id)) if self._tokenizer else None
        return {"token": self._name(token_id), "logprob": _finite(logprob), "bytes": raw}


def _top(entry: TokenLogprobs) -> Iterator[tuple[int, float]]:
    return zip(entry.top_ids, entry.top_logprobs, strict=True)


def _finite(logprob: float) -> float:
    return _IMPOSSIBLE if logprob == -math.inf else logprob
