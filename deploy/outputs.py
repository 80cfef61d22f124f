"""What `LLM` returns, in vLLM's shapes."""

from dataclasses import dataclass

from samebits.cluster.text.answer import Answer
from samebits.cluster.text.tokenizer import Tokenizer
from samebits.workers.messages import FinishReason, TokenLogprobs


@dataclass(slots=True)
class Logprob:
    logprob: float  # an fp32 value, held exactly
    rank: int | None  # from 1; None for a token that is not among the best that were asked for
    decoded_token: str | None


@dataclass(slots=True, kw_only=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None  # for each position: its token, then the best tokens
    cumulative_logprob: float | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    seed: int  # the one given or drawn, with which the answer can be had again


@dataclass(slots=True, kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


def request_output(choices: list[Answer], tokenizer: Tokenizer | None) -> RequestOutput:
    first = choices[0]
    scores: list[dict[int, Logprob] | None] | None = None
    if first.request.sampling.prompt_logprobs is not None:
        scores = [None, *_tables(first.prompt.token_ids[1:], first.prompt_logprobs, tokenizer)]
    return RequestOutput(
        request_id=str(first.request.id),
        prompt=first.prompt.text,
        prompt_token_ids=first.prompt.token_ids,
        prompt_logprobs=scores,
        outputs=[_completion_output(answer, tokenizer) for answer in choices],
        num_cached_tokens=first.cached_tokens,
    )


def _completion_output(answer: Answer, tokenizer: Tokenizer | None) -> CompletionOutput:
    sampling, whole = answer.request.sampling, answer.take()
    scored = sampling.logprobs is not None
    return CompletionOutput(
        index=sampling.choice,
        text=whole.text,
        token_ids=whole.token_ids,
        logprobs=_tables(whole.token_ids, whole.logprobs, tokenizer) if scored else None,
        cumulative_logprob=sum(entry.logprob for entry in whole.logprobs) if scored else None,
        finish_reason=answer.finish_reason,
        stop_reason=answer.stop_reason,
        seed=sampling.seed,
    )


def _tables(
    token_ids: list[int], entries: list[TokenLogprobs], tokenizer: Tokenizer | None
) -> list[dict[int, Logprob]]:
    name = tokenizer.token_text if tokenizer else lambda _: None
    tables = []
    # A request that failed while its prompt was being scored has no entries.
    for token_id, entry in zip(token_ids, entries, strict=False):
        table = {token_id: Logprob(entry.logprob, None, name(token_id))}
        for rank, (top_id, logprob) in enumerate(zip(entry.top_ids, entry.top_logprobs, strict=True), 1):
            table[top_id] = Logprob(logprob, rank, name(top_id))
        tables.append(table)
    return tables
