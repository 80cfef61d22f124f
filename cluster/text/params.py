"""The sampling parameters that users give, and how they become the resolved ones that decide an answer."""

import operator
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from samebits.kernels.errors import RequestError
from samebits.workers.messages import EngineInfo, Sampling

MAX_CHOICES = 1024
_NOT_IMPLEMENTED: dict[str, object] = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "min_tokens": 0,
    "logit_bias": {},
}
# Seeding Python's global generator, as trainers do, must not make unseeded requests repeat.
_entropy = random.SystemRandom()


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
    # Accepted at the values that change nothing, and refused at any other.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    logit_bias: Mapping[int, float] | None = None


def resolve(params: SamplingParams, prompt_len: int, info: EngineInfo) -> list[Sampling]:
    """One for each of the `n` choices. Their ranges are for `check_request` to judge."""
    for name, neutral in _NOT_IMPLEMENTED.items():
        require_neutral(name, getattr(params, name), neutral)
    n = _integer("n", params.n)
    if not 1 <= n <= MAX_CHOICES:
        raise RequestError(f"`n` must be from 1 to {MAX_CHOICES}, not {n}.", "n")
    max_tokens = _optional_integer("max_tokens", params.max_tokens)
    seed = _optional_integer("seed", params.seed)
    top_k = _integer("top_k", params.top_k)
    stop_ids = [_integer("stop_token_ids", token_id) for token_id in params.stop_token_ids or ()]
    shared: dict[str, Any] = {
        "max_tokens": max(info.max_model_len - prompt_len, 1) if max_tokens is None else max_tokens,
        "temperature": _real("temperature", params.temperature),
        "top_k": 0 if top_k == -1 or top_k >= info.vocab_size else top_k,
        "top_p": _real("top_p", params.top_p),
        "min_p": _real("min_p", params.min_p),
        "seed": _entropy.getrandbits(63) if seed is None else seed,
        "stop_token_ids": tuple(sorted({*stop_ids, *(() if params.ignore_eos else info.eos_token_ids)})),
        "logprobs": _optional_integer("logprobs", params.logprobs),
        "prompt_logprobs": _optional_integer("prompt_logprobs", params.prompt_logprobs),
    }
    return [Sampling(choice=choice, **shared) for choice in range(n)]


def stop_strings(params: SamplingParams) -> Sequence[str]:
    stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise RequestError("Each `stop` must be a string that is not empty.", "stop")
    return stops


def require_neutral(name: str, value: object, *neutral: object) -> None:
    """Ignoring a parameter would give an answer to another request than the one that was asked."""
    if value is not None and value not in neutral:
        raise RequestError(f"`{name}` is not implemented, and would change the answer. Leave it out.", name)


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
    return float(value)
