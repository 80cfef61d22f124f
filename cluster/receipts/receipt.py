"""What a receipt says. docs/reference/receipt-format.md defines it."""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

from samebits.cluster.receipts.source import Source
from samebits.errors import RequestError
from samebits.kernels import arithmetic
from samebits.workers.messages import EngineInfo, LogprobsMode, Sampling, TokenLogprobs


@dataclass(frozen=True, kw_only=True)
class Span:
    """The tokens of an answer that one version of the weights gave. The first span also scored the prompt."""

    start: int
    end: int
    fingerprint: str
    logprobs_sha256: str


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """The last three fields are filled in when the answer is whole."""

    arithmetic: int
    logprobs_mode: LogprobsMode
    llguidance: str | None  # its version, if there is a grammar
    prompt_token_ids: list[int]
    sampling: Sampling  # as it was asked for
    stop_strings: tuple[str, ...]
    source: Source | None = None  # the first release wrote none
    token_ids: tuple[int, ...] = ()
    silent_token_ids: tuple[int, ...] = ()  # those of the answer that gave no text for stop strings to match
    weight_spans: tuple[Span, ...] = ()


def blank_receipt(
    prompt: list[int],
    sampling: Sampling,
    stop_strings: Iterable[str],
    info: EngineInfo,
    source: Source | None = None,
) -> Receipt:
    if why := why_no_receipts(info):
        raise RequestError(f"{why} Leave `return_receipt` out, or start without that flag.", "return_receipt")
    return Receipt(
        arithmetic=arithmetic.VERSION,
        logprobs_mode=info.logprobs_mode,
        llguidance=None if sampling.grammar is None else info.llguidance,
        prompt_token_ids=prompt,
        sampling=sampling,
        stop_strings=tuple(filter(_is_text, stop_strings)),
        source=source,
    )


def why_no_receipts(info: EngineInfo) -> str | None:
    if info.fingerprint is None:
        return "Receipts need the same bits every time, which --no-invariant gives up."
    if info.decode_differs:
        return (
            "Receipts need the same bits in prefill and decode, which "
            f"--attention-backend {info.attention_backend} gives up."
        )
    return None


def scored(sampling: Sampling) -> Sampling:
    """A receipt needs each token's own logprob, whether or not its user does."""
    return replace(sampling, logprobs=sampling.logprobs or 0)


def logprobs_sha256(of_prompt: Iterable[TokenLogprobs], of_answer: Iterable[TokenLogprobs]) -> str:
    digest = hashlib.sha256()
    for entry in chain(of_prompt, of_answer):
        best = chain.from_iterable(zip(entry.top_ids, entry.top_logprobs, strict=True))
        digest.update(struct.pack("<f" + "If" * len(entry.top_ids), entry.logprob, *best))
    return digest.hexdigest()


def _is_text(stop: str) -> bool:
    """Half of a surrogate pair is in no answer, and not every JSON tool can hold it."""
    return stop.encode(errors="ignore").decode() == stop
