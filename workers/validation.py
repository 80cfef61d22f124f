"""Which requests a replica accepts. Importing this does not import torch, so a front can check first."""

from collections.abc import Sequence
from numbers import Integral, Real

from samebits.kernels.errors import RequestError
from samebits.workers.messages import EngineInfo, Sampling

MAX_LOGPROBS = 20
MAX_TEMPERATURE = 1e6
_INT64_MAX = 2**63 - 1


def check_request(prompt: list[int], sampling: Sampling, info: EngineInfo) -> None:
    """Raise a RequestError that names the first thing wrong."""
    if len(prompt) == 0:
        raise RequestError("The prompt is empty. Give at least one token.", "prompt")
    _check_integer("max_tokens", sampling.max_tokens, 0, _INT64_MAX)
    _check_length(len(prompt), sampling.max_tokens, info.max_model_len)
    _check_token_ids("prompt", prompt, info.vocab_size)
    _check_token_ids("stop_token_ids", sampling.stop_token_ids, info.vocab_size)
    _check_number("temperature", sampling.temperature, MAX_TEMPERATURE)
    _check_number("top_p", sampling.top_p, 1)
    if sampling.top_p == 0:
        raise RequestError("top_p must be above 0. For the best token alone, set temperature to 0.", "top_p")
    _check_number("min_p", sampling.min_p, 1)
    _check_integer("top_k", sampling.top_k, 0, _INT64_MAX)
    _check_integer("seed", sampling.seed, -_INT64_MAX - 1, _INT64_MAX)
    _check_integer("choice", sampling.choice, 0, _INT64_MAX)
    for name, count in (("logprobs", sampling.logprobs), ("prompt_logprobs", sampling.prompt_logprobs)):
        if count is not None:
            _check_integer(name, count, 0, min(MAX_LOGPROBS, info.vocab_size))


def _check_length(prompt_length: int, max_tokens: int, limit: int) -> None:
    context = f"This model's maximum context length is {limit} tokens"
    if prompt_length + min(max_tokens, 1) > limit:
        raise RequestError(
            f"{context}, answer included, and the prompt has {prompt_length}. Shorten the prompt.", "prompt"
        )
    if prompt_length + max_tokens > limit:
        raise RequestError(
            f"{context}, but the prompt has {prompt_length} and max_tokens asks for {max_tokens} more. "
            f"Shorten the prompt, or lower max_tokens to {limit - prompt_length}.",
            "max_tokens",
        )


def _check_token_ids(name: str, ids: Sequence[int], vocab_size: int) -> None:
    for token in ids:
        if not ((type(token) is int or _is_integer(token)) and 0 <= token < vocab_size):
            raise RequestError(
                f"{name} holds {token!r}, but this model's token ids are whole numbers from 0 to "
                f"{vocab_size - 1}.",
                name,
            )


def _check_integer(name: str, value: int, low: int, high: int) -> None:
    if not (_is_integer(value) and low <= value <= high):
        raise RequestError(f"{name} must be a whole number from {low} to {high}, not {value!r}.", name)


def _check_number(name: str, value: float, high: float) -> None:
    if not (_is_real(value) and 0 <= value <= high):
        raise RequestError(f"{name} must be a number from 0 to {high:.0f}, not {value!r}.", name)


def _is_real(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
