"""The bytes that each stage of a request takes in the front. The constants are measured, and rounded up."""

from collections.abc import Sequence
from typing import NamedTuple

from samebits.cluster.http.bodies import Body
from samebits.cluster.requests.answer import UNPACKED_LOGPROBS, Answer
from samebits.cluster.requests.intake import PromptText
from samebits.cluster.requests.packed import packed_bytes
from samebits.cluster.text.limits import MAX_CHARACTERS_PER_TOKEN, MAX_TEXT_CHARACTERS
from samebits.cluster.text.tokenizer import Tokenizer

REQUEST = 32 * 2**10  # its connection, tasks and headers
WRITING = 192 * 2**10  # a chunk of the response, and the connection's buffer
_LISTED_INT = 48  # an object of its own, and its place in a list and in a copy of that
_ANSWER = 4 * 2**10
_RANK = 4
_TEXT_PER_TOKEN = 8  # an answer with more is charged for the rest as it grows
_SLICE = 2**16  # characters or bytes, of work that is cut up so that it takes little memory and time


class Cost(NamedTuple):
    kept: int  # until the request is over
    passing: int  # beside that, while the stage runs


def of_parsing(raw: bytes | bytearray) -> Cost:
    """Counts the marks that make an object. Those inside strings only make it err upwards."""
    kept, width = 0, 1 if raw.isascii() else 4
    for start in range(0, len(raw), 16 * _SLICE):
        part = raw[start : start + 16 * _SLICE + 1]
        width = 4 if b"\\u" in part else width
        kept += _LISTED_INT * part.count(b",") + 48 * part.count(b'"')
        kept += 192 * part.count(b"[") + 512 * part.count(b"{")  # a message is copied on its way
    return Cost(kept + width * len(raw), (1 + width) * len(raw))


def of_tokenizing(texts: Sequence[PromptText], tokenizer: Tokenizer | None, context: int | None) -> Cost:
    """With a tokenizer it counts the tokens, which is as slow as making them. Without, each byte is one."""
    longest = min(MAX_TEXT_CHARACTERS, (context or MAX_TEXT_CHARACTERS) * MAX_CHARACTERS_PER_TOKEN)
    kept = passing = 0
    for each in texts:
        try:
            size = len(each.text.encode()) if len(each.text) <= longest else None
        except UnicodeEncodeError:
            size = None
        if size is None:  # the tokenizer will refuse it unread, and go no further
            break
        tokens = size
        if tokenizer:
            slices = (each.text[start : start + _SLICE] for start in range(0, len(each.text), _SLICE))
            tokens = sum(len(tokenizer.encode(part, False).token_ids) for part in slices)
        kept += of_prompt(each.text, tokens, each.offsets)
        passing = max(passing, 112 * size + (360 if each.offsets else 200) * tokens)
    return Cost(kept, passing)


def of_prompt(text: str, tokens: int, offsets: bool) -> int:
    return (1 if text.isascii() else 4) * len(text) + (1 + offsets) * _LISTED_INT * tokens


def of_detokenizing(token_ids: list[int], tokenizer: Tokenizer) -> int:
    return 128 * len(token_ids) + 12 * sum(map(len, map(tokenizer.token_bytes, token_ids)))


def of_opening(body: Body, prompts: int) -> int:
    """The answers, before they have a token. Each prompt has its own copy of the parameters."""
    listed = (
        3 * len(body.logit_bias or ()) + len(body.stop_token_ids or ()) + len(body.allowed_token_ids or ())
    )
    stops = len(body.stop) if isinstance(body.stop, list) and body.return_receipt else 0
    return body.answer_count() * (_ANSWER + 8 * stops) + prompts * _LISTED_INT * listed


def copied(answer: Answer) -> int:
    """The items that each answer's request carries to a replica, or that its receipt repeats."""
    sampling = answer.request.sampling
    stops = sum(map(len, answer.blank.stop_strings)) if answer.blank else 0
    listed = len(sampling.logit_bias) + len(sampling.allowed_token_ids)
    listed += sum(map(len, sampling.bad_words_token_ids))
    return len(answer.request.prompt) + listed + len(sampling.grammar or "") + stops


class AnswersCost:
    """What a request's answers take, beside its body and prompts."""

    def __init__(self, body: Body, answers: list[Answer]) -> None:
        self._answers = answers
        self._ends_by_length = body.ignore_eos and not (body.stop or body.stop_token_ids)
        sampling, with_receipts = answers[0].request.sampling, answers[0].blank is not None
        self._ends_by_length = self._ends_by_length and sampling.grammar is None
        logprobs = 0 if sampling.logprobs is None else packed_bytes(sampling.logprobs)
        # An id, an offset, text and logprobs, in arrays that grow by an eighth.
        self._per_token = (8 + _TEXT_PER_TOKEN + logprobs) * 9 // 8
        self._kept_per_token = 4 if body.stream and not with_receipts else 8 + logprobs
        # A receipt is written from lists, and from a copy of what the answer holds.
        self._per_receipt_token = 2 * _LISTED_INT + logprobs if with_receipts else 0
        prompts = [len(each.prompt.token_ids) for each in answers if each.request.sampling.choice == 0]
        self._fixed = WRITING + 8 * sum(map(copied, answers))
        if with_receipts or getattr(body, "echo", False):
            self._fixed += 2 * _LISTED_INT * max(prompts)
        if sampling.logprobs is not None:
            self._fixed += len(answers) * UNPACKED_LOGPROBS * _of_unpacked(sampling.logprobs)
        if (count := sampling.prompt_logprobs) is not None:  # a prompt's scores come in one message
            packed = packed_bytes(count) + _RANK
            self._fixed += sum(prompts) * packed * 9 // 8 + max(prompts) * _of_unpacked(count)

    def least(self) -> int:
        """If every answer is as short as it can be, and a stream is read at once."""
        samplings = [each.request.sampling for each in self._answers]
        tokens = sum(each.max_tokens if self._ends_by_length else each.min_tokens for each in samplings)
        return self._fixed + tokens * self._kept_per_token

    def up_to(self, length: int | None) -> int:
        """If every answer runs to its `max_tokens`, or else to `length`, and nothing is read."""
        lengths = [each.request.sampling.max_tokens for each in self._answers]
        if length is not None:
            lengths = [min(each, length) for each in lengths]
        return self._fixed + sum(lengths) * self._per_token + max(lengths) * self._per_receipt_token

    def now(self) -> int:
        held = sum(each.held_bytes for each in self._answers) * 9 // 8
        longest = max(len(each.token_ids) for each in self._answers)
        return self._fixed + held + longest * self._per_receipt_token


def _of_unpacked(alternatives: int) -> int:
    return 256 + 96 * alternatives
