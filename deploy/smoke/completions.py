"""What an endpoint answered, in one form for every route, and where two answers first differ."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

Json = dict[str, Any]


@dataclass
class Completion:
    """A list is empty if the endpoint does not give it."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    token_names: list[str] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    fingerprint: str | None = None
    rank: str | None = None

    def extend(self, choice: Json) -> None:
        """Takes a whole choice or a streamed part of one, from completions or from chat."""
        message = choice.get("message") or choice.get("delta") or {}
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        self.text += choice.get("text") or reasoning + (message.get("content") or "")
        self.token_ids += choice.get("token_ids") or []
        self.prompt_token_ids = self.prompt_token_ids or choice.get("prompt_token_ids") or []
        scores = choice.get("logprobs") or {}
        entries = scores.get("content") or []
        self.token_names += scores.get("tokens") or [entry["token"] for entry in entries]
        logprobs = scores.get("token_logprobs") or [entry["logprob"] for entry in entries]
        self.logprobs += [None if logprob is None else float(logprob) for logprob in logprobs]


def read_answers(bodies: Iterable[Json], rank: str | None) -> list[Completion]:
    """`bodies` is one response, or the chunks of one stream."""
    answers: dict[int, Completion] = {}
    usage: Json = {}
    fingerprint = None
    for body in bodies:
        usage = body.get("usage") or usage
        fingerprint = body.get("system_fingerprint") or fingerprint
        for place, choice in enumerate(body.get("choices") or []):
            answers.setdefault(choice.get("index", place), Completion(rank=rank)).extend(choice)
    for answer in answers.values():
        answer.fingerprint = fingerprint
        answer.prompt_tokens = usage.get("prompt_tokens")
        answer.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return [answers[index] for index in sorted(answers)]


def first_difference(left: Completion, right: Completion) -> str | None:
    """Compares whatever both have. Positions count from 1."""
    scores = (left.logprobs, right.logprobs) if left.logprobs and right.logprobs else ([], [])
    for position, (token, other_token, logprob, other) in enumerate(
        zip_longest(*_tokens(left, right), *scores), start=1
    ):
        if token != other_token:
            return f"token {position} is {_shown(token)} against {_shown(other_token)}"
        if _bits(logprob) != _bits(other):
            return f"token {position} ({_shown(token)}) has logprob {logprob!r} against {other!r}"
    for at, (character, other_character) in enumerate(zip_longest(left.text, right.text)):
        if character != other_character:
            text, other_text = left.text[at : at + 20], right.text[at : at + 20]
            return f"from character {at + 1} the text is {text!r} against {other_text!r}"
    return None


def extent(pairs: list[tuple[Completion, Completion]]) -> str | None:
    """How much `first_difference` had to go on. None if that was nothing."""
    if logprobs := sum(min(len(left.logprobs), len(right.logprobs)) for left, right in pairs):
        return f"{logprobs} tokens and logprobs"
    if tokens := sum(len(_tokens(left, right)[0]) for left, right in pairs):
        return f"{tokens} tokens (no logprobs)"
    if characters := sum(len(left.text) for left, _ in pairs):
        return f"{characters} characters (no logprobs)"
    return None


def _tokens(left: Completion, right: Completion) -> tuple[list[Any], list[Any]]:
    if left.token_ids and right.token_ids:
        return left.token_ids, right.token_ids
    if left.token_names and right.token_names:
        return left.token_names, right.token_names
    return [], []


def _shown(token: int | str | None) -> str:
    return "absent" if token is None else f"id {token}" if isinstance(token, int) else repr(token)


def _bits(logprob: float | None) -> bytes | None:
    return None if logprob is None else struct.pack("d", logprob)
