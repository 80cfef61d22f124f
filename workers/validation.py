"""Which requests a replica accepts. Importing this does not import torch, so a front can check first."""

from collections.abc import Sequence
from numbers import Integral, Real

from samebits.errors import RequestError
from samebits.workers.messages import EngineInfo, Request, Sampling
from samebits.workers.ranges import INT64_MAX, Range, ranges_of

RANGES = ranges_of(Sampling)
_BIAS = Range(-100, 100)
PRIORITY = Range(-INT64_MAX - 1, whole=True)


def check_request(prompt: list[int], sampling: Sampling, info: EngineInfo) -> None:
    """Raise a RequestError that names the first thing wrong."""
    if len(prompt) == 0:
        raise RequestError("The prompt is empty. Give at least one token.", "prompt")
    check_number("max_tokens", sampling.max_tokens, RANGES["max_tokens"])
    _check_length(len(prompt), sampling.max_tokens, info.max_model_len)
    _check_token_ids("prompt", prompt, info.vocab_size)
    _check_token_ids("stop_token_ids", sampling.stop_token_ids, info.vocab_size)
    if isinstance(sampling.top_p, Real) and sampling.top_p == 0:
        raise RequestError("top_p must be above 0. For the best token alone, set temperature to 0.", "top_p")
    caps = {
        "logprobs": info.vocab_size,
        "prompt_logprobs": info.vocab_size,
        "min_tokens": sampling.max_tokens,
    }
    for name, allowed in RANGES.items():
        if name in caps and caps[name] < allowed.high:
            allowed = allowed._replace(high=caps[name])
        check_number(name, getattr(sampling, name), allowed)
    _check_bias(sampling.logit_bias, info.vocab_size)
    if sampling.min_tokens and len(set(sampling.stop_token_ids)) == info.vocab_size:
        raise RequestError("min_tokens cannot be reached, since every token is a stop token.", "min_tokens")
    _check_text("grammar", sampling.grammar)
    if len(sampling.allowed_token_ids) or len(sampling.bad_words_token_ids):
        _check_restrictions(sampling, info.vocab_size)


def check_whole_request(request: Request, info: EngineInfo) -> None:
    """`check_request`, and the fields that do not decide the answer."""
    sampling, answered = request.sampling, request.answered
    check_request(request.prompt, sampling, info)
    _check_text("cache_salt", request.cache_salt)
    check_number("priority", request.priority, PRIORITY)
    _check_token_ids("answered", answered, info.vocab_size)
    if len(answered) and (len(answered) >= sampling.max_tokens or answered[-1] in sampling.stop_token_ids):
        raise RequestError("answered holds a whole answer, so there is nothing to go on with.", "answered")
    _check_token_ids("token_ids", request.expected, info.vocab_size)
    if len(request.expected) not in (0, sampling.max_tokens):
        raise RequestError("expected must hold max_tokens tokens.", "expected")


def check_number(name: str, value: object, allowed: Range) -> None:
    if not allowed.holds(value):
        raise RequestError(f"{name} must be {allowed}, not {value!r}.", name)


def _check_bias(bias: Sequence[tuple[int, float]], vocab_size: int) -> None:
    ids = [token for token, _ in bias]
    _check_token_ids("logit_bias", ids, vocab_size)
    if len(set(ids)) < len(ids):
        raise RequestError("logit_bias names a token twice. Give each token one bias.", "logit_bias")
    for _, amount in bias:
        check_number("logit_bias", amount, _BIAS)


def _check_restrictions(sampling: Sampling, vocab_size: int) -> None:
    """Some token must stay allowed, whatever the answer so far is."""
    _check_token_ids("allowed_token_ids", sampling.allowed_token_ids, vocab_size)
    banned = set(sampling.stop_token_ids if sampling.min_tokens else ())
    for word in sampling.bad_words_token_ids:
        if not (isinstance(word, Sequence) and word):
            raise RequestError("Each of bad_words must have at least one token.", "bad_words")
        _check_token_ids("bad_words", word, vocab_size)
        banned.add(word[-1])
    name = "allowed_token_ids" if len(sampling.allowed_token_ids) else "bad_words"
    if banned.issuperset(set(sampling.allowed_token_ids) or range(vocab_size)):
        raise RequestError(
            f"{name} may leave no token to draw. Allow one that ends no bad word, and that is no stop "
            "token if there is a min_tokens.",
            name,
        )


def _check_text(name: str, value: object) -> None:
    if not (value is None or isinstance(value, str)):
        raise RequestError(f"{name} must be a string, not {value!r}.", name)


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
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:  # the quick way
        return
    for token in ids:
        if not (_is_integer(token) and 0 <= token < vocab_size):
            raise RequestError(
                f"{name} holds {token!r}, but this model's token ids are whole numbers from 0 to "
                f"{vocab_size - 1}.",
                name,
            )


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
