"""One choice of one prompt, put together from a replica's updates."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from samebits.cluster.receipts import serialization
from samebits.cluster.receipts.receipt import Receipt, Span, logprobs_sha256
from samebits.cluster.requests.packed import PackedLogprobs, TokenIds
from samebits.cluster.requests.params import SamplingParams, stop_strings
from samebits.cluster.text.detokenizer import Detokenizer
from samebits.cluster.text.stops import StopFilter
from samebits.cluster.text.tokenizer import Prompt, Tokenizer
from samebits.errors import RequestError
from samebits.workers.messages import FinishReason, Request, TokenLogprobs, Update

# A stream that keeps up takes its logprobs before there are more, and so never pays for packing them.
UNPACKED_LOGPROBS = 4
_TEXT_PART = 1024  # characters; adding to a string copies it


@dataclass(slots=True)
class Piece:
    """A stretch of an answer. A stream sends many; otherwise the whole answer is one."""

    first: bool
    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[TokenLogprobs]  # empty unless they or a receipt were asked for
    offsets: Sequence[int]  # where each token starts in the answer's text
    finish_reason: FinishReason | None
    stop_reason: str | int | None


@dataclass(slots=True)
class PromptScores:
    """The logprobs of a prompt from its second token on. Its choices hold them once between them."""

    entries: PackedLogprobs | None = None
    fingerprint: str | None = None  # of the weights that gave them


class WeightSpan(NamedTuple):
    """The tokens of an answer that one version of the weights gave."""

    start: int
    end: int
    system_fingerprint: str | None


class Answer:
    """Text is made a token at a time, so nothing depends on how the tokens were grouped into updates."""

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        blank: Receipt | None = None,
        scores: PromptScores | None = None,
    ) -> None:
        self.request = request
        self.prompt = prompt
        self.blank = blank  # its receipt before there are tokens, if one was asked for
        self.fingerprint: str | None = None  # set by whoever hands it to a replica
        self._earlier_spans: tuple[WeightSpan, ...] = ()  # some may be empty
        self.shows_logprobs = params.logprobs is not None
        self.token_ids = TokenIds()
        self.scores = scores or PromptScores()
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None  # the string or token of the request's own that ended it
        self.error: str | None = None
        self.first_heard = self.last_heard = 0.0  # when the first update and the last came
        stops = stop_strings(params)
        self._detokenizer = None
        if tokenizer is not None and params.detokenize:
            skipped = _skipped(tokenizer, prompt) if params.skip_special_tokens else frozenset()
            self._detokenizer = Detokenizer(tokenizer, skipped)
        elif stops:
            raise RequestError("`stop` needs text, and there is none here. Use `stop_token_ids`.", "stop")
        self._keep_stop = params.include_stop_str_in_output
        self._stops = StopFilter(stops, self._keep_stop) if stops else None
        self._own_stop_ids = params.stop_token_ids or ()
        self._taken_tokens: int | None = None
        self._forgotten = 0  # tokens whose logprobs and offsets are gone
        # The logprobs and the text are each in two parts, of which the second is short.
        self._packed: PackedLogprobs | None = None
        self._unpacked: list[TokenLogprobs] = []
        self._text_parts: list[str] = []
        self._untaken_text = ""
        self._lent_bytes = 0  # of the last piece, which its reader may still hold

    @property
    def text(self) -> str:
        """What has not been taken."""
        return "".join([*self._text_parts, self._untaken_text])

    @property
    def logprobs(self) -> PackedLogprobs:
        """One for each token, but for those that `take` was told to forget."""
        return self._pack()

    @property
    def prompt_logprobs(self) -> Sequence[TokenLogprobs]:
        """From the second prompt token on."""
        return self.scores.entries or ()

    @property
    def weight_spans(self) -> list[WeightSpan]:
        """Only the first can be empty: if there is no token, or if other weights scored the prompt."""
        spans: list[WeightSpan] = []
        for span in (*self._earlier_spans, self._open_span()):
            if spans and span.system_fingerprint and span.system_fingerprint == spans[-1].system_fingerprint:
                spans[-1] = spans[-1]._replace(end=span.end)
            elif span.start < span.end:
                spans.append(span)
        if (scorer := self.scores.fingerprint) and not (spans and spans[0].system_fingerprint == scorer):
            spans.insert(0, WeightSpan(0, 0, scorer))
        return spans or [self._open_span()]

    @property
    def spans_an_update(self) -> bool:
        """Whether any of it may come from other weights than those that its request began with."""
        return bool(self._earlier_spans) or self.scores.fingerprint not in (None, self.fingerprint)

    @property
    def held_bytes(self) -> int:
        """All that grows with the answer's length."""
        offsets = len(self._detokenizer.offsets) if self._detokenizer else 0
        held = 4 * (len(self.token_ids) + offsets) + sum(map(sys.getsizeof, self._text_parts))
        return held + (self._packed.nbytes if self._packed is not None else 0) + self._lent_bytes

    def go_on_with(self, fingerprint: str | None) -> None:
        """The weights were updated while it was kept. Without fingerprints, every update counts."""
        if fingerprint is None or fingerprint != self.fingerprint:
            self._earlier_spans += (self._open_span(),)
            self.fingerprint = fingerprint

    def absorb(self, update: Update) -> bool:
        """Returns whether it is finished. A stop string ends it before the replica knows: abort it there."""
        if not self.first_heard:
            self.first_heard = time.monotonic()
        self.token_ids.fromlist(update.token_ids)
        if update.packed_logprobs:
            if self._packed is None:
                self._packed = PackedLogprobs()
            self._packed.append(update.packed_logprobs)
        elif update.logprobs:
            self._unpacked += update.logprobs
            if len(self._unpacked) > UNPACKED_LOGPROBS:
                self._pack()
        if update.prompt_logprobs is not None and self.scores.entries is None:
            self.scores.entries = PackedLogprobs(update.prompt_logprobs)
            self.scores.fingerprint = self.fingerprint
        if update.cached_tokens:
            self.cached_tokens = update.cached_tokens
        if self._detokenizer is not None and (stop := self._write(self._detokenizer, update.finish_reason)):
            self.finish_reason, self.stop_reason = "stop", stop
        elif update.finish_reason is None:
            return False
        else:
            self.finish_reason, self.error = update.finish_reason, update.error
            if self.finish_reason == "stop" and self.token_ids[-1] in self._own_stop_ids:
                self.stop_reason = self.token_ids[-1]
        self.last_heard = time.monotonic()
        return True

    def take(self, forget: bool = False) -> Piece:
        """What has been added since the last call. Give every call the same `forget`.

        With it, the answer keeps only the ids of the piece, which a failover needs, and what a receipt needs.
        """
        first, start, count = self._taken_tokens is None, self._taken_tokens or 0, len(self.token_ids)
        self._lent_bytes = 0
        text, token_ids, detokenizer = self._untaken_text, self.token_ids[start:], self._detokenizer
        if self._text_parts:
            text, self._text_parts = self.text, []
            self._lent_bytes = sys.getsizeof(text)
        offsets = detokenizer.offsets[start - self._forgotten :] if detokenizer else bytes(count - start)
        logprobs: Sequence[TokenLogprobs]
        if forget and self.blank is None:
            self._forgotten = count
            if detokenizer:
                del detokenizer.offsets[:]
            if self._packed is None:
                logprobs, self._unpacked = self._unpacked, []
            else:
                logprobs, self._packed = self._pack(), None
                self._lent_bytes += logprobs.nbytes
        else:
            logprobs = self.logprobs.since(start)
        self._untaken_text, self._taken_tokens = "", count
        return Piece(first, text, token_ids, logprobs, offsets, self.finish_reason, self.stop_reason)

    def receipt(self) -> serialization.Json | None:
        """None unless one was asked for, and the answer is whole."""
        if self.blank is None or self.finish_reason not in ("stop", "length"):
            return None
        spans: list[Span] = []
        for start, end, fingerprint in self.weight_spans:
            assert fingerprint is not None, "an answer was not told whose it is"
            own = islice(self.logprobs.since(start), end - start)
            digest = logprobs_sha256(() if spans else self.prompt_logprobs, own)
            spans.append(Span(start=start, end=end, fingerprint=fingerprint, logprobs_sha256=digest))
        skipped = self._detokenizer.skipped if self._detokenizer and self._stops else frozenset()
        whole = replace(
            self.blank,
            token_ids=tuple(self.token_ids),
            silent_token_ids=tuple(sorted(skipped & set(self.token_ids))),
            weight_spans=tuple(spans),
        )
        return serialization.write(whole)

    def _open_span(self) -> WeightSpan:
        start = self._earlier_spans[-1].end if self._earlier_spans else 0
        return WeightSpan(start, len(self.token_ids), self.fingerprint)

    def _pack(self) -> PackedLogprobs:
        if self._packed is None:
            self._packed = PackedLogprobs()
        if self._unpacked:
            self._packed.extend(self._unpacked)
            self._unpacked = []
        return self._packed

    def _write(self, detokenizer: Detokenizer, finish_reason: FinishReason | None) -> str | None:
        """Turns the new tokens into text, and returns the stop string that it met."""
        count, stops = len(self.token_ids), self._stops
        unwritten = count - 1 if finish_reason == "stop" and not self._keep_stop else None  # the stop token
        if len(self._untaken_text) > _TEXT_PART:
            self._text_parts.append(self._untaken_text)
            self._untaken_text = ""
        for index in range(self._forgotten + len(detokenizer.offsets), count):
            text = detokenizer.add(self.token_ids[index], index == unwritten)
            if stops is None:
                self._untaken_text += text
                continue
            self._untaken_text += stops.add(text, armed=index >= self.request.sampling.min_tokens)
            if stops.found:
                del self.token_ids[index + 1 :]
                self.logprobs.truncate(index + 1 - self._forgotten)
                return stops.found
        if finish_reason is None:
            return None
        text = detokenizer.flush()
        self._untaken_text += stops.add(text) + stops.flush() if stops else text
        return stops.found if stops else None


def _skipped(tokenizer: Tokenizer, prompt: Prompt) -> frozenset[int]:
    markers = frozenset(map(tokenizer.added_ids.get, prompt.turn.markers))  # their readers need them
    return _without(tokenizer.special_ids, markers)


@lru_cache(maxsize=8)
def _without(ids: frozenset[int], others: frozenset[int | None]) -> frozenset[int]:
    """Answers share one set."""
    return ids - others
