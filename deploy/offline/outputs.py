"""What `LLM` returns, in vLLM's shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from samebits.cluster.requests.answer import Answer
from samebits.cluster.text.tokenizer import Tokenizer
from samebits.workers.messages import FinishReason, TokenLogprobs


@dataclass(slots=True)
class Logprob:
    logprob: float  # an fp32 value, held exactly
    rank: int | None  # from 1; None for a drawn token that is not among the best that were asked for
    decoded_token: str | None


Table = dict[int, Logprob]  # of one position: its token, then the best tokens


class Tables(Sequence[Any]):
    """Reads like a list of tables, and makes each when it is read. A position with no entry is None."""

    def __init__(
        self, token_ids: Sequence[int], entries: Sequence[TokenLogprobs | None], tokenizer: Tokenizer | None
    ) -> None:
        """`entries` are those of the last tokens."""
        self._token_ids, self._entries, self._tokenizer = token_ids, entries, tokenizer

    def __len__(self) -> int:
        return len(self._token_ids)

    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            return [self[each] for each in range(len(self))[position]]
        from_end = range(-len(self), 0)[position]
        if -from_end > len(self._entries) or (entry := self._entries[from_end]) is None:
            return None
        name = self._tokenizer.token_text if self._tokenizer else lambda _: None
        own = self._token_ids[position]
        table = {own: Logprob(entry.logprob, entry.rank, name(own))}
        for rank, (top_id, logprob) in enumerate(zip(entry.top_ids, entry.top_logprobs, strict=True), 1):
            table[top_id] = Logprob(logprob, rank, name(top_id))
        return table

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Tables) and self[:] == other[:]

    def __repr__(self) -> str:
        return repr(self[:])

    def __reduce__(self) -> tuple[type[list[Any]], tuple[Any]]:
        """A copy is a plain list, which leaves the tokenizer behind."""
        return list, (self[:],)


@dataclass(slots=True, kw_only=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: Sequence[Table] | None
    cumulative_logprob: float | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    seed: int  # the one given or drawn, with which the answer can be had again
    receipt: dict[str, Any] | None = None  # with `return_receipt`, unless the answer failed


@dataclass(slots=True, kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Sequence[Table | None] | None  # the first token has None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


def request_output(choices: list[Answer], tokenizer: Tokenizer | None) -> RequestOutput:
    first = choices[0]
    scores = None
    if first.request.sampling.prompt_logprobs is not None:
        scored = first.prompt.token_ids[: len(first.prompt_logprobs) + 1]  # a failed answer has no scores
        scores = Tables(scored, first.prompt_logprobs, tokenizer)
    return RequestOutput(
        request_id=str(first.request.id),
        prompt=first.prompt.text,
        prompt_token_ids=first.prompt.token_ids,
        prompt_logprobs=scores,
        outputs=[_completion_output(answer, tokenizer) for answer in choices],
        num_cached_tokens=first.cached_tokens,
    )


def _completion_output(answer: Answer, tokenizer: Tokenizer | None) -> CompletionOutput:
    sampling = answer.request.sampling
    logprobs = answer.logprobs if answer.shows_logprobs else None
    return CompletionOutput(
        index=sampling.choice,
        text=answer.text,
        token_ids=answer.token_ids.tolist(),
        logprobs=None if logprobs is None else Tables(answer.token_ids, logprobs, tokenizer),
        cumulative_logprob=None if logprobs is None else sum(logprobs.chosen()),
        finish_reason=answer.finish_reason,
        stop_reason=answer.stop_reason,
        seed=sampling.seed,
        receipt=answer.receipt(),
    )
