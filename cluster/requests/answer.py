"""One choice of one prompt, put together from a replica's updates."""

import time
from dataclasses import dataclass, replace

from samebits.cluster.receipts import serialization
from samebits.cluster.receipts.receipt import Receipt, logprobs_sha256
from samebits.cluster.requests.params import SamplingParams, stop_strings
from samebits.cluster.text.detokenizer import Detokenizer
from samebits.cluster.text.stops import StopFilter
from samebits.cluster.text.tokenizer import Prompt, Tokenizer
from samebits.errors import RequestError
from samebits.workers.messages import FinishReason, Request, TokenLogprobs, Update


@dataclass(slots=True)
class Piece:
    """A stretch of an answer. A stream sends many; otherwise the whole answer is one."""

    first: bool
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]  # empty unless they or a receipt were asked for
    offsets: list[int]  # where each token starts in the answer's text
    finish_reason: FinishReason | None
    stop_reason: str | int | None


class Answer:
    """Text is made a token at a time, so nothing depends on how the tokens were grouped into updates."""

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        blank: Receipt | None = None,
    ) -> None:
        self.request = request
        self.prompt = prompt
        self.blank = blank  # its receipt before there are tokens, if one was asked for
        self.fingerprint: str | None = None  # set by whoever hands it to a replica
        self.shows_logprobs = params.logprobs is not None
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []  # from the second prompt token on
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None  # the string or token of the request's own that ended it
        self.error: str | None = None
        self.first_heard = self.last_heard = 0.0  # when the first update and the last came
        stops = stop_strings(params)
        self._detokenizer = None
        if tokenizer is not None and params.detokenize:
            self._detokenizer = Detokenizer(tokenizer, _skipped(tokenizer, prompt, params))
        elif stops:
            raise RequestError("`stop` needs text, and there is none here. Use `stop_token_ids`.", "stop")
        self._keep_stop = params.include_stop_str_in_output
        self._stops = StopFilter(stops, self._keep_stop) if stops else None
        self._own_stop_ids = params.stop_token_ids or ()
        self._untaken_text = ""
        self._taken_tokens: int | None = None

    def absorb(self, update: Update) -> bool:
        """Returns whether it is finished. A stop string ends it before the replica knows: abort it there."""
        if not self.first_heard:
            self.first_heard = time.monotonic()
        self.token_ids += update.token_ids
        if update.logprobs:
            self.logprobs += update.logprobs
        if update.prompt_logprobs:
            self.prompt_logprobs = update.prompt_logprobs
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

    def take(self) -> Piece:
        """What has been added since the last call."""
        start = self._taken_tokens or 0
        token_ids = self.token_ids[start:]
        offsets = self._detokenizer.offsets[start:] if self._detokenizer else [0] * len(token_ids)
        first, text, logprobs = self._taken_tokens is None, self._untaken_text, self.logprobs[start:]
        self._untaken_text, self._taken_tokens = "", len(self.token_ids)
        return Piece(first, text, token_ids, logprobs, offsets, self.finish_reason, self.stop_reason)

    def receipt(self) -> serialization.Json | None:
        """None unless one was asked for, and the answer is whole."""
        if self.blank is None or self.finish_reason not in ("stop", "length"):
            return None
        assert self.fingerprint is not None, "an answer was not told whose it is"
        skipped = self._detokenizer.skipped if self._detokenizer and self._stops else frozenset()
        whole = replace(
            self.blank,
            fingerprint=self.fingerprint,
            token_ids=tuple(self.token_ids),
            silent_token_ids=tuple(sorted(skipped & set(self.token_ids))),
            logprobs_sha256=logprobs_sha256(self.prompt_logprobs, self.logprobs),
        )
        return serialization.write(whole)

    def _write(self, detokenizer: Detokenizer, finish_reason: FinishReason | None) -> str | None:
        """Turns the new tokens into text, and returns the stop string that it met."""
        count, stops = len(self.token_ids), self._stops
        unwritten = count - 1 if finish_reason == "stop" and not self._keep_stop else None  # the stop token
        for index in range(len(detokenizer.offsets), count):
            text = detokenizer.add(self.token_ids[index], index == unwritten)
            if stops is None:
                self._untaken_text += text
                continue
            self._untaken_text += stops.add(text, armed=index >= self.request.sampling.min_tokens)
            if stops.found:
                del self.token_ids[index + 1 :], self.logprobs[index + 1 :]
                return stops.found
        if finish_reason is None:
            return None
        text = detokenizer.flush()
        self._untaken_text += stops.add(text) + stops.flush() if stops else text
        return stops.found if stops else None


def _skipped(tokenizer: Tokenizer, prompt: Prompt, params: SamplingParams) -> frozenset[int]:
    if not params.skip_special_tokens:
        return frozenset()
    markers = {tokenizer.added_ids.get(marker) for marker in prompt.turn.markers}  # their readers need them
    return tokenizer.special_ids - markers if markers else tokenizer.special_ids
