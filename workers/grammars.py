"""Which tokens a request's grammar allows next, by llguidance. Importing this imports neither it nor torch.

llguidance's limits count work and not time, so a grammar fails at the same token on every rank and in every
run. But what counts as work depends on the masks computed before. So each position's mask is computed
just once and in order, even for tokens that another replica drew.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from importlib import metadata
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from samebits.errors import RequestError, SamebitsError
from samebits.workers.messages import Request

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

_COMPILING_THREADS = 4
_MASKING_THREADS = 8


def llguidance_version() -> str | None:
    try:
        return metadata.version("llguidance")
    except metadata.PackageNotFoundError:
        return None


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
        return LLTokenizer(tokenizer_json, n_vocab=vocab_size, eos_token=list(eos_token_ids))
    except ValueError as error:
        raise RequestError(
            f"A grammar needs the model's tokenizer.json, which cannot be used ({error}).", "grammar"
        ) from None


class GrammarState:
    """How far one request has come in its grammar."""

    def __init__(self, grammars: Grammars, compiled: Future[LLMatcher], consumed: int) -> None:
        self.grammars = grammars
        self.compiled = compiled
        self.error: str | None = None
        self._consumed = consumed  # the position of the next token to consume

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
        self._vocabulary: LLTokenizer | None = None
        self._loading = threading.Lock()
        self._compilers = ThreadPoolExecutor(_COMPILING_THREADS, thread_name_prefix="grammar")

    def start(self, request: Request) -> GrammarState:
        """Returns at once. The grammar compiles in a thread, which does not hold the GIL."""
        compiled = self._compilers.submit(self._compile, request.sampling.grammar or "", request.answered)
        return GrammarState(self, compiled, len(request.prompt) + len(request.answered))

    def masks(self, steps: list[tuple[GrammarState, int, int]]) -> NDArray[np.uint8]:
        """For each state and the arguments of its `advance`, a bit for each token, lowest bit first.

        A grammar that has failed allows nothing.
        """
        words = np.zeros((len(steps), -(-self._vocab_size // 32)), np.int32)
        matchers = [grammar_state.advance(end, token) for grammar_state, end, token in steps]
        live = [(matcher, row) for row, matcher in enumerate(matchers) if matcher is not None]
        if live:
            from llguidance.numpy import fill_next_token_bitmask_par

            fill_next_token_bitmask_par(self._maskers, live, words)
        for matcher, row in live:
            # llguidance offers the end token to a failed matcher, which would pass a broken answer as whole.
            if matcher.is_error() or not words[row].any():
                cause = matcher.get_error().strip().partition("\n")[0] or "it allows no token"
                steps[row][0].error = f"The grammar cannot go on ({cause}). Simplify the schema or grammar."
                words[row] = 0
        return words.view(np.uint8)

    def close(self) -> None:
        self._compilers.shutdown(wait=False, cancel_futures=True)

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
