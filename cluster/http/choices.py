"""A piece of an answer, as one entry of `choices`."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from samebits.cluster.assistant.output import CallPiece
from samebits.cluster.assistant.reader import TurnReader
from samebits.cluster.http.bodies import Body, ChatBody, CompletionBody
from samebits.cluster.http.chunks import ROWS_AT_ONCE, Rows, rows
from samebits.cluster.requests.answer import Answer, Piece
from samebits.cluster.text.detokenizer import Detokenizer
from samebits.cluster.text.tokenizer import Prompt, Tokenizer, numbered
from samebits.workers.messages import TokenLogprobs

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # JSON has no minus infinity, and OpenAI writes this
_NULL = list, ([None],)  # the row of a prompt's first token, which has no logprob


class Choices(Protocol):
    id_prefix: str
    object_name: str
    labels: Json  # for the top of the response, or of every chunk

    def header(self, answers: list[Answer]) -> Json:
        """Fields for the top of the response, or of a stream's first chunk."""

    def choice(self, index: int, answer: Answer, piece: Piece) -> Json:
        """Give it an answer's pieces in order. It reads nothing of `answer` that still changes.

        The choice of a first piece or of a long one may hold `Rows`.
        """


class SharedFields:
    def __init__(self, body: Body, tokenizer: Tokenizer | None) -> None:
        self.labels: Json = {}
        self._tokenizer = tokenizer
        self._prompt_scored = body.prompt_logprobs is not None
        self._with_ids = body.return_token_ids
        self._name = (
            numbered if tokenizer is None or body.return_tokens_as_token_ids else tokenizer.token_text
        )

    def header(self, answers: list[Answer]) -> Json:
        header: Json = {"prompt_token_ids": answers[0].prompt.token_ids} if self._with_ids else {}
        if self._prompt_scored:
            header["prompt_logprobs"] = self._prompt_logprobs(answers[0])
        return header

    def _fields(self, index: int, answer: Answer, piece: Piece) -> Json:
        fields: Json = {
            "index": index,
            "logprobs": None,
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
        }
        if self._with_ids:
            fields["token_ids"] = piece.token_ids
            if piece.first:
                fields["prompt_token_ids"] = answer.prompt.token_ids
        if piece.finish_reason and answer.spans_an_update:
            fields["weight_spans"] = [span._asdict() for span in answer.weight_spans]
        if answer.blank and piece.finish_reason:
            fields["receipt"] = answer.receipt()
        return fields

    def _prompt_logprobs(self, answer: Answer) -> Rows:
        """vLLM's form: for each token but the first, itself and the best tokens, by their ids."""
        return Rows(_NULL, (self._tables, (answer.prompt.token_ids[1:], answer.prompt_logprobs)))

    def _tables(self, token_ids: Sequence[int], entries: Sequence[TokenLogprobs]) -> list[dict[int, Json]]:
        tables = []
        for own, entry in zip(token_ids, entries, strict=True):
            ranked = [(entry.rank, (own, entry.logprob)), *enumerate(top(entry), 1)]
            tables.append(
                {
                    token_id: {
                        "logprob": finite(logprob),
                        "rank": rank,
                        "decoded_token": self._name(token_id),
                    }
                    for rank, (token_id, logprob) in ranked
                }
            )
        return tables


class CompletionChoices(SharedFields):
    id_prefix = "cmpl"
    object_name = "text_completion"

    def __init__(self, body: CompletionBody, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, tokenizer)
        self._echo = body.echo
        self._scored = body.logprobs is not None
        self._echoed_length: dict[int, int] = {}
        self._last_spelled: tuple[Prompt, tuple[str, Sequence[int]]] | None = None

    def header(self, answers: list[Answer]) -> Json:
        return {}

    def choice(self, index: int, answer: Answer, piece: Piece) -> Json:
        choice = self._fields(index, answer, piece)
        echoed, offsets = self._spelled(answer.prompt) if self._echo and piece.first else ("", None)
        choice["text"] = echoed + piece.text
        if piece.first and self._prompt_scored:
            choice["prompt_logprobs"] = self._prompt_logprobs(answer)
        if self._scored:
            shift = self._echoed_length.setdefault(index, len(echoed)) if self._echo else 0
            choice["logprobs"] = self._logprobs(answer, piece, shift, offsets)
        return choice

    def _logprobs(self, answer: Answer, piece: Piece, shift: int, echoed: Sequence[int] | None) -> Json:
        """`echoed` has the offsets of the prompt's tokens, if they come before the piece's."""

        def shifted(offsets: Sequence[int]) -> list[int]:
            return [shift + offset for offset in offsets] if shift else list(offsets)

        ids, entries = piece.token_ids, piece.logprobs
        if echoed is None and len(ids) <= ROWS_AT_ONCE:
            entries = entries[:]
            columns: tuple[object, ...] = (
                self._names(ids),
                _own(entries),
                self._best(ids, entries),
                shifted(piece.offsets),
            )
        else:
            prompt, scores = ([], ()) if echoed is None else (answer.prompt.token_ids, answer.prompt_logprobs)
            first = [_NULL] if prompt else []
            columns = (
                Rows((self._names, (prompt,)), (self._names, (ids,))),
                Rows(*first, (_own, (scores,)), (_own, (entries,))),
                Rows(*first, (self._best, (prompt[1:], scores)), (self._best, (ids, entries))),
                Rows((list, (echoed or (),)), (shifted, (piece.offsets,))),
            )
        tokens, own, best, offsets = columns
        return {"tokens": tokens, "token_logprobs": own, "top_logprobs": best, "text_offset": offsets}

    def _names(self, token_ids: Sequence[int]) -> list[str]:
        return list(map(self._name, token_ids))

    def _best(self, token_ids: Sequence[int], entries: Sequence[TokenLogprobs]) -> list[dict[str, float]]:
        """The best tokens, and the position's own. Of two that are spelled alike, the better one counts."""
        tables, name = [], self._name
        for token_id, entry in zip(token_ids, entries, strict=True):
            best: dict[str, float] = {}
            for candidate, logprob in (*top(entry), (token_id, entry.logprob)):
                best.setdefault(name(candidate), logprob if logprob != -math.inf else _IMPOSSIBLE)
            tables.append(best)
        return tables

    def _spelled(self, prompt: Prompt) -> tuple[str, Sequence[int]]:
        if prompt.text is not None and prompt.offsets is not None:
            return prompt.text, prompt.offsets
        if self._tokenizer is None:
            return "", bytes(len(prompt.token_ids))
        if self._last_spelled is None or self._last_spelled[0] is not prompt:  # its choices come together
            detokenizer = Detokenizer(self._tokenizer)
            text = "".join(map(detokenizer.add, prompt.token_ids)) + detokenizer.flush()
            self._last_spelled = prompt, (text, detokenizer.offsets)
        return self._last_spelled[1]


class ChatChoices(SharedFields):
    id_prefix = "chatcmpl"

    def __init__(self, body: ChatBody, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, tokenizer)
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"
        self._message_key = "delta" if body.stream else "message"
        self._scored = body.logprobs
        self._show_reasoning = body.include_reasoning is not False
        self._splitters: dict[int, _Splitter] = {}

    def choice(self, index: int, answer: Answer, piece: Piece) -> Json:
        choice = self._fields(index, answer, piece)
        message = choice[self._message_key] = {"content": piece.text}
        if piece.first:
            message["role"] = "assistant"
            if answer.prompt.turn.markers:
                self._splitters[index] = _Splitter(answer, self._message_key == "delta", self._show_reasoning)
        if splitter := self._splitters.get(index):
            splitter.split(choice, message)
        if self._scored:
            choice["logprobs"] = {"content": rows(self._content, piece.token_ids, piece.logprobs)}
        return choice

    def _content(self, token_ids: Sequence[int], entries: Sequence[TokenLogprobs]) -> list[Json]:
        return [
            self._token(token_id, entry.logprob)
            | {"top_logprobs": [self._token(*candidate) for candidate in top(entry)]}
            for token_id, entry in zip(token_ids, entries, strict=True)
        ]

    def _token(self, token_id: int, logprob: float) -> Json:
        raw = list(self._tokenizer.token_bytes(token_id)) if self._tokenizer else None
        return {"token": self._name(token_id), "logprob": finite(logprob), "bytes": raw}


class _Splitter:
    """Moves reasoning and tool calls out of one answer's content."""

    def __init__(self, answer: Answer, streamed: bool, show_reasoning: bool) -> None:
        turn = answer.prompt.turn
        self._answer, self._streamed, self._reader = answer, streamed, TurnReader(turn)
        self._show_reasoning = show_reasoning and turn.thinking != "never"
        self._finish_with_calls = "stop" if turn.tools and turn.tools.named else "tool_calls"

    def split(self, choice: Json, message: Json) -> None:
        reasoning, text, pieces = self._reader.add(message["content"], choice["finish_reason"] is not None)
        if self._show_reasoning and (reasoning or not self._streamed):
            # vLLM's name, and the one that it had before, which DeepSeek's API has too.
            message["reasoning"] = message["reasoning_content"] = reasoning or None
        if pieces:
            message["tool_calls"] = list(map(self._call, pieces))
        if choice["finish_reason"] == "stop" and self._reader.calls:
            choice["finish_reason"] = self._finish_with_calls
        only_calls = "tool_calls" in message and not text
        message["content"] = None if only_calls else text

    def _call(self, piece: CallPiece) -> Json:
        call: Json = {"function": {"arguments": piece.arguments}}
        if self._streamed:
            call["index"] = piece.index
        if piece.name is not None:
            call["function"]["name"] = piece.name
            call |= {"id": piece.id or self._call_id(piece.index), "type": "function"}
        return call

    def _call_id(self, index: int) -> str:
        """Not random, because a template may write it into the next prompt."""
        request, tools = self._answer.request, self._answer.prompt.turn.tools
        assert tools is not None
        origin = request.sampling.seed, request.sampling.choice, index, hash(tuple(request.prompt))
        return tools.form.call_id(hashlib.sha256(repr(origin).encode()).hexdigest())


def top(entry: TokenLogprobs) -> Iterator[tuple[int, float]]:
    return zip(entry.top_ids, entry.top_logprobs, strict=True)


def _own(entries: Sequence[TokenLogprobs]) -> list[float]:
    return [finite(entry.logprob) for entry in entries]


def finite(logprob: float) -> float:
    return _IMPOSSIBLE if logprob == -math.inf else logprob
