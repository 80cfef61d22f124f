"""The sampling parameters that users give, and how they become the resolved ones that decide an answer."""

import operator
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from samebits.cluster.requests.limits import (
    MAX_ALLOWED_TOKENS,
    MAX_BAD_WORD_CHARACTERS,
    MAX_BIASES,
    MAX_CHOICES,
    MAX_SALT_CHARACTERS,
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
)
from samebits.cluster.text.limits import at_most
from samebits.errors import RequestError
from samebits.workers.messages import EngineInfo, Sampling
from samebits.workers.validation import RANGES

if TYPE_CHECKING:  # the command line imports this module, and must start quickly
    from samebits.cluster.text.tokenizer import Tokenizer

# Seeding Python's global generator, as trainers do, must not make unseeded requests repeat.
_entropy = random.SystemRandom()
# The numbers that `Sampling` takes as they were given.
_PASSED_ON = [name for name in RANGES if name not in ("choice", "max_tokens", "seed", "top_k")]


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """What the answer must match. Give one."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF


@dataclass(kw_only=True)
class SamplingParams:
    """vLLM's names and defaults."""

    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps every token
    min_p: float = 0.0
    seed: int | None = None  # None draws one for each prompt
    max_tokens: int | None = 16  # None fills the context; 0 only scores the prompt
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    truncate_prompt_tokens: int | None = None  # keeps a prompt's last tokens; -1 keeps what fits
    cache_salt: str | None = None  # only requests with the same salt share cached blocks
    return_receipt: bool = False


class Resolver:
    """Reads the parameters once, for all the prompts that have them. `check_request` judges their ranges."""

    def __init__(
        self,
        params: SamplingParams,
        info: EngineInfo,
        grammar: str | None = None,
        default_max_tokens: int | None = None,
        *,
        bad_words: tuple[tuple[int, ...], ...] = (),
        seeds: random.Random | None = None,
    ) -> None:
        self._n = n = _integer("n", params.n)
        if not 1 <= n <= MAX_CHOICES:
            raise RequestError(f"`n` must be from 1 to {MAX_CHOICES}, not {n}.", "n")
        self._max_tokens = _optional_integer("max_tokens", params.max_tokens)
        self._context, self._default_max_tokens = info.max_model_len, default_max_tokens or info.max_model_len
        self._seed, self._seeds = _optional_integer("seed", params.seed), seeds or _entropy
        top_k = _integer("top_k", params.top_k)
        at_most(MAX_STOPS, len(params.stop_token_ids or ()), "ids", "stop_token_ids")
        stop_ids = [_integer("stop_token_ids", token_id) for token_id in params.stop_token_ids or ()]
        self._shared: dict[str, Any] = {name: _number(name, getattr(params, name)) for name in _PASSED_ON}
        self._shared |= {
            "top_k": 0 if top_k == -1 or top_k >= info.vocab_size else top_k,
            "stop_token_ids": tuple(sorted({*stop_ids, *(() if params.ignore_eos else info.eos_token_ids)})),
            "logit_bias": _biases(params.logit_bias or {}),
            "grammar": grammar,
            "allowed_token_ids": _allowed_tokens(params.allowed_token_ids),
            "bad_words_token_ids": bad_words,
        }
        self._latest: tuple[Sampling, ...] = ()  # kept because a frozen class is slow to build

    def for_prompt(self, length: int) -> tuple[Sampling, ...]:
        """One for each of the `n` choices."""
        max_tokens, seed = self._max_tokens, self._seed
        if max_tokens is None:
            max_tokens = min(max(self._context - length, 1), self._default_max_tokens)
        if seed is None:
            seed = self._seeds.getrandbits(53)  # every JSON reader keeps 53
        if not (self._latest and (self._latest[0].max_tokens, self._latest[0].seed) == (max_tokens, seed)):
            self._latest = tuple(
                Sampling(max_tokens=max_tokens, seed=seed, choice=choice, **self._shared)
                for choice in range(self._n)
            )
        return self._latest


def stop_strings(params: SamplingParams) -> Sequence[str]:
    stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
    at_most(MAX_STOPS, len(stops), "strings", "stop")
    for stop in stops:
        if not (isinstance(stop, str) and stop):
            raise RequestError("Each `stop` must be a string that is not empty.", "stop")
        at_most(MAX_STOP_CHARACTERS, len(stop), "characters in one string", "stop")
    return stops


def bad_word_ids(params: SamplingParams, tokenizer: "Tokenizer | None") -> tuple[tuple[int, ...], ...]:
    """Each word as it is spelled after a space, and without one."""
    name, words = "bad_words", params.bad_words or ()
    if isinstance(words, str) or not all(isinstance(word, str) and word for word in words):
        raise RequestError("`bad_words` must be a list of strings that are not empty.", name)
    at_most(MAX_STOPS, len(words), "words", name)
    spellings = set()
    for word in words:
        at_most(MAX_BAD_WORD_CHARACTERS, len(word), "characters in one word", name)
        if tokenizer is None:
            raise RequestError("`bad_words` needs a tokenizer. Leave out --skip-tokenizer-init.", name)
        bare = word.lstrip(" ") or word
        try:
            spellings |= {tuple(tokenizer.encode(text, False).token_ids) for text in (bare, f" {bare}")}
        except RequestError as error:
            raise RequestError(str(error), name) from None
    return tuple(sorted(spellings))


def kept_tokens(params: SamplingParams, info: EngineInfo) -> int | None:
    """How many of a prompt's last tokens are kept. None keeps them all."""
    name = "truncate_prompt_tokens"
    kept = _optional_integer(name, params.truncate_prompt_tokens)
    if kept == -1:
        answer = _optional_integer("max_tokens", params.max_tokens)
        return max(info.max_model_len - (1 if answer is None else answer), 1)
    if kept is not None and kept < 1:
        raise RequestError(f"`{name}` must be above 0, or -1 to keep what fits.", name)
    return kept


def cache_salt(params: SamplingParams) -> str | None:
    if (salt := params.cache_salt) is not None:
        if not (isinstance(salt, str) and salt and salt.isprintable()):
            raise RequestError("`cache_salt` must be a printable string that is not empty.", "cache_salt")
        at_most(MAX_SALT_CHARACTERS, len(salt), "characters", "cache_salt")
    return salt


def _allowed_tokens(given: Sequence[int] | None) -> tuple[int, ...]:
    name = "allowed_token_ids"
    if given is None:
        return ()
    if len(given) == 0:
        raise RequestError("`allowed_token_ids` is empty. Name a token, or leave it out.", name)
    at_most(MAX_ALLOWED_TOKENS, len(given), "ids", name)
    return tuple(sorted({_integer(name, token_id) for token_id in given}))


def _biases(given: Mapping[Any, float]) -> tuple[tuple[int, float], ...]:
    name = "logit_bias"
    if not isinstance(given, Mapping):
        raise RequestError("`logit_bias` must map token ids to numbers.", name)
    at_most(MAX_BIASES, len(given), "tokens", name)
    biases = []
    for key, bias in given.items():
        spelled = isinstance(key, str) and re.fullmatch(r"-?[0-9]{1,18}", key)  # as JSON's keys must be
        biases.append((int(key) if spelled else _integer(name, key), _real(name, bias)))
    return tuple(sorted(biases))


def _number(name: str, value: object) -> float | None:
    if value is None and RANGES[name].optional:
        return None
    return _integer(name, value) if RANGES[name].whole else _real(name, value)


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise RequestError(f"`{name}` must be an integer, not {value!r}.", name) from None


def _optional_integer(name: str, value: object) -> int | None:
    return None if value is None else _integer(name, value)


def _real(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise RequestError(f"`{name}` must be a number, not {value!r}.", name)
    try:
        return float(value)
    except OverflowError:
        raise RequestError(f"`{name}` is too large.", name) from None
