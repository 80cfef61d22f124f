"""Which tokens a request's grammar allows next, by llguidance. Importing this imports neither it nor torch.

llguidance's limits count work and not time, so a grammar fails at the same token on every rank and in every
run. But what counts as work depends on the masks computed before. So each position's mask is computed
just once and in order, even for tokens that another replica drew.

Time decides only where a mask is computed: within the step, or ahead of it if the grammar is slow.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from importlib import metadata
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samebits.errors import RequestError, SamebitsError
from samebits.workers.messages import Request

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

_COMPILING_THREADS = 4
_MASKING_THREADS = 8
_THREADS_FOR_SLOW_MASKS = 4
_SLOW_SECONDS = 0.01  # for one mask. A usual one takes well under a millisecond.
_MASKS_REMEMBERED = 16  # how many quick masks it takes to make up for a slow one


def llguidance_version() -> str | None:
    try:
        return metadata.version("llguidance")
    except metadata.PackageNotFoundError:
        return None


def _within_embedding(tokenizer_json: str, vocab_size: int) -> str:
    """Without the tokens that the model has no row for, such as a padding token added in training."""
    saved = json.loads(tokenizer_json)
    saved["added_tokens"] = [token for token in saved["added_tokens"] if token["id"] < vocab_size]
    if isinstance((model := saved["model"])["vocab"], list):
        model["vocab"] = model["vocab"][:vocab_size]
    else:
        kept = model["vocab"] = {token: at for token, at in model["vocab"].items() if at < vocab_size}
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model.get("merges", ()))
        model["merges"] = [pair for pair in pairs if {*pair, "".join(pair)} <= kept.keys()]
    return json.dumps(saved)


def load_vocabulary(tokenizer_json: str | None, vocab_size: int, eos_token_ids: Sequence[int]) -> LLTokenizer:
    from llguidance import LLTokenizer

    if not eos_token_ids:
        raise RequestError(
            "A grammar needs an end token, and this model has none. Set eos_token_id in its config.json.",
            "grammar",
        )
    try:
        if tokenizer_json is None:
            raise ValueError("it was missing or unreadable at the start")
        load = partial(LLTokenizer, n_vocab=vocab_size, eos_token=list(eos_token_ids))
        try:
            return load(tokenizer_json)
        except ValueError as error:
            if "vocab size too small" not in str(error):
                raise
        return load(_within_embedding(tokenizer_json, vocab_size))
    except ValueError as error:
        raise RequestError(
            f"A grammar needs the model's tokenizer.json, which cannot be used ({error}).", "grammar"
        ) from None


class _Mask(NamedTuple):
    matcher: LLMatcher | None
    words: NDArray[np.int32]


class GrammarState:
    """How far one request has come in its grammar."""

    def __init__(self, grammars: Grammars, compiled: Future[LLMatcher], consumed: int) -> None:
        self.grammars = grammars
        self.compiled = compiled
        self.error: str | None = None
        self._consumed = consumed  # the position of the next token to consume
        self.masked = consumed - 1  # the last position whose mask has been begun
        self.ahead: Future[_Mask] | None = None  # that mask, if no step has taken it yet
        self._slow_for = 0

    @property
    def slow(self) -> bool:
        """By this rank's clock, so only a leader may act on it."""
        return self._slow_for > 0

    def took(self, seconds: float) -> None:
        self._slow_for = _MASKS_REMEMBERED if seconds > _SLOW_SECONDS else max(self._slow_for - 1, 0)

    def cancel(self) -> None:
        self.compiled.cancel()
        if self.ahead:
            self.ahead.cancel()

    def advance(self, end: int, token: int) -> LLMatcher | None:
        """The matcher for the token at `end`, which follows `token`. None if the request is lost."""
        try:
            matcher = self.compiled.result()
        except (SamebitsError, ImportError) as error:
            self.error = f"The grammar cannot be used. {error}"
            return None
        if token < 0 or self.error:
            return None
        if self._consumed < end:
            matcher.consume_token(token)
            self._consumed += 1
        assert self._consumed == end, "a grammar has missed a token"
        return matcher


class Grammars:
    """A model's vocabulary, which is loaded for the first grammar, and the threads that use it."""

    def __init__(self, tokenizer_json: str | None, vocab_size: int, eos_token_ids: tuple[int, ...]) -> None:
        self.end_tokens = eos_token_ids
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._words = -(-vocab_size // 32)  # in a mask
        self._vocabulary: LLTokenizer | None = None
        self._loading = threading.Lock()
        self._compilers = ThreadPoolExecutor(_COMPILING_THREADS, thread_name_prefix="grammar")
        self._timers = ThreadPoolExecutor(_MASKING_THREADS, thread_name_prefix="mask")
        self._slow_maskers = ThreadPoolExecutor(_THREADS_FOR_SLOW_MASKS, thread_name_prefix="slow-mask")
        self._timed_for = 0

    @property
    def timing(self) -> bool:
        """After a step whose masks were slow, each is timed on its own for a while, to find out whose."""
        return self._timed_for > 0

    def start(self, request: Request) -> GrammarState:
        """Returns at once. The grammar compiles in a thread, which does not hold the GIL."""
        compiled = self._compilers.submit(self._compile, request.sampling.grammar or "", request.answered)
        return GrammarState(self, compiled, len(request.prompt) + len(request.answered))

    def mask_ahead(self, grammar_state: GrammarState, end: int, token: int) -> None:
        """Begins that mask in a thread, unless it has been begun. `masks` takes it from there."""
        if grammar_state.masked < end:
            grammar_state.masked = end
            grammar_state.ahead = self._slow_maskers.submit(self._timed_mask, grammar_state, end, token)

    def masks(self, steps: list[tuple[GrammarState, int, int]]) -> NDArray[np.uint8]:
        """For each state and the arguments of its `advance`, a bit for each token, lowest bit first.

        A grammar that has failed allows nothing.
        """
        began, words = time.monotonic(), np.zeros((len(steps), self._words), np.int32)
        live: list[tuple[LLMatcher, int]] = []
        apart: dict[int, Future[_Mask]] = {}
        for row, (grammar_state, end, token) in enumerate(steps):
            grammar_state.masked = end
            if grammar_state.ahead:
                apart[row], grammar_state.ahead = grammar_state.ahead, None
            elif self.timing:
                apart[row] = self._timers.submit(self._timed_mask, grammar_state, end, token)
            elif (matcher := grammar_state.advance(end, token)) is not None:
                live.append((matcher, row))
        if live:
            from llguidance.numpy import fill_next_token_bitmask_par

            fill_next_token_bitmask_par(self._maskers, live, words)
        for row, mask in apart.items():
            matcher, words[row] = mask.result()
            if matcher is not None:
                live.append((matcher, row))
        slow = time.monotonic() - began > _SLOW_SECONDS
        self._timed_for = _MASKS_REMEMBERED if slow else max(self._timed_for - 1, 0)
        for matcher, row in live:
            # llguidance offers the end token to a failed matcher, which would pass a broken answer as whole.
            if matcher.is_error() or not words[row].any():
                cause = matcher.get_error().strip().partition("\n")[0] or "it allows no token"
                steps[row][0].error = f"The grammar cannot go on ({cause}). Simplify the schema or grammar."
                words[row] = 0
        return words.view(np.uint8)

    def close(self) -> None:
        for threads in (self._compilers, self._timers, self._slow_maskers):
            threads.shutdown(wait=False, cancel_futures=True)

    def _timed_mask(self, grammar_state: GrammarState, end: int, token: int) -> _Mask:
        began, words = time.thread_time(), np.zeros((1, self._words), np.int32)
        if (matcher := grammar_state.advance(end, token)) is not None:
            from llguidance.numpy import fill_next_token_bitmask

            fill_next_token_bitmask(matcher, words)
        grammar_state.took(time.thread_time() - began)
        return _Mask(matcher, words[0])

    @cached_property
    def _maskers(self) -> LLExecutor:
        from llguidance import LLExecutor

        return LLExecutor(_MASKING_THREADS)

    def _compile(self, grammar: str, answered: Sequence[int]) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        with self._loading:
            if self._vocabulary is None:
                self._vocabulary = load_vocabulary(self._tokenizer_json, self._vocab_size, self.end_tokens)
        try:
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        except ValueError as error:  # half of a surrogate pair
            raise RequestError(f"It is not valid text ({error}).", "grammar") from None
        for token in answered:
            matcher.compute_bitmask()
            matcher.consume_token(token)
        return matcher
