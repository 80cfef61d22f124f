"""One span of a receipt against one model: the request that recomputes it, and what the result means."""

from collections.abc import Sequence
from dataclasses import replace

from samebits.cluster.receipts.receipt import Receipt, Span, logprobs_sha256, scored
from samebits.cluster.requests.answer import Answer
from samebits.cluster.requests.params import SamplingParams
from samebits.cluster.text.detokenizer import Detokenizer
from samebits.cluster.text.stops import StopFilter
from samebits.cluster.text.tokenizer import Prompt, Tokenizer
from samebits.deploy.replay.verdicts import MATCH, Verdict, damaged, mismatch, unchecked
from samebits.errors import RequestError
from samebits.workers.messages import EngineInfo, Request
from samebits.workers.validation import check_request, check_whole_request


def length(receipt: Receipt) -> int:
    return len(receipt.prompt_token_ids) + len(receipt.token_ids)


def other_weights(receipt: Receipt, span: Span, fingerprints: Sequence[str | None]) -> Verdict:
    named = f"the receipt names {span.fingerprint}"
    advice = "Give the checkpoint that answered."
    if len(receipt.weight_spans) > 1:
        named += f" for tokens {span.start + 1} to {span.end}" if span.end else " for its prompt"
        advice = "Give each version of the weights that answered, with --weights."
    if receipt.source and receipt.source.commit:
        advice += f" Its server started from the Hub commit {receipt.source.commit}, which --revision takes."
    return unchecked(
        f"Other weights or another configuration: {named}, and this model is "
        f"{' or '.join(map(str, fingerprints))}. {advice}"
    )


def begin(
    request_id: int, receipt: Receipt, span: Span, info: EngineInfo, tokenizer: Tokenizer | None
) -> Answer | Verdict:
    """The answer to run under the span's weights, unless there is a verdict without one."""
    if length(receipt) > info.max_model_len:
        return unchecked(
            f"It has {length(receipt)} tokens, and this engine takes {info.max_model_len}. "
            "Raise --max-model-len, or give the cache more room."
        )
    if receipt.stop_strings and tokenizer is None:
        return unchecked("Its stop strings need the model's tokenizer. Leave out --skip-tokenizer-init.")
    prompt, asked, tokens = receipt.prompt_token_ids, receipt.sampling, receipt.token_ids
    # Room that the answer did not use decides none of its tokens, so the cache need not hold it.
    sampling = replace(scored(asked), max_tokens=span.end, min_tokens=min(asked.min_tokens, span.end))
    if span is not receipt.weight_spans[0]:
        sampling = replace(sampling, prompt_logprobs=None)
    request = Request(request_id, prompt, sampling, tokens[: span.start], expected=tokens[: span.end])
    try:
        check_request(prompt, asked, replace(info, max_model_len=len(prompt) + abs(asked.max_tokens)))
        check_whole_request(request, info)
    except RequestError as cause:
        return damaged(str(cause))
    return Answer(request, Prompt(prompt), SamplingParams(), None)


def judge(
    receipt: Receipt, span: Span, answer: Answer, info: EngineInfo, tokenizer: Tokenizer | None
) -> Verdict:
    verdict = _compare(receipt, span, answer, tokenizer)
    if verdict != MATCH and receipt.sampling.grammar is not None and receipt.llguidance != info.llguidance:
        return unchecked(
            f"Its grammar ran on llguidance {receipt.llguidance}, and this is {info.llguidance}, which may "
            f"allow other tokens. {verdict.reason} Install llguidance=={receipt.llguidance} to be sure."
        )
    return verdict


def _compare(receipt: Receipt, span: Span, answer: Answer, tokenizer: Tokenizer | None) -> Verdict:
    claimed, count = receipt.token_ids[span.start : span.end], len(receipt.token_ids)

    def name(token: int) -> str:
        return f"id {token} ({tokenizer.token_text(token)!r})" if tokenizer else f"id {token}"

    for number, (given, drawn) in enumerate(zip(claimed, answer.token_ids, strict=False), span.start + 1):
        if given != drawn:
            return mismatch(
                f"Token {number} of {count} differs: the receipt has {name(given)}, and the model draws "
                f"{name(drawn)}."
            )
    if answer.error:
        return unchecked(answer.error)
    ends = [receipt.sampling.max_tokens]
    if answer.finish_reason == "stop":
        ends.append(span.start + len(answer.token_ids))
    if tokenizer and (cut := _first_stop_string(receipt, tokenizer)):
        ends.append(cut)
    if (end := min(ends)) < count and end <= span.end:
        return mismatch(f"Token {end + 1} of {count} differs: the model's answer has ended before it.")
    if end > count and span is receipt.weight_spans[-1]:
        return mismatch(f"Token {count + 1} is missing: the receipt ends where the model's answer goes on.")
    if logprobs_sha256(answer.prompt_logprobs, answer.logprobs) != span.logprobs_sha256:
        where = f" under {span.fingerprint}" if len(receipt.weight_spans) > 1 else ""
        return mismatch(f"The tokens are the same, but the bits of the logprobs differ{where}.")
    return MATCH


def _first_stop_string(receipt: Receipt, tokenizer: Tokenizer) -> int | None:
    """How many tokens the answer has when a stop string ends it."""
    detokenizer = Detokenizer(tokenizer, frozenset(receipt.silent_token_ids))
    stops = StopFilter(receipt.stop_strings, keep_stop=False)
    for index, token in enumerate(receipt.token_ids if receipt.stop_strings else ()):
        stops.add(detokenizer.add(token), armed=index >= receipt.sampling.min_tokens)
        if stops.found:
            return index + 1
    return None
