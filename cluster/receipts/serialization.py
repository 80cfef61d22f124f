"""A receipt as JSON. Users keep these for ever: a change is a new format, and the old must still be read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from typing import Any

from samebits.cluster.receipts.receipt import Receipt, Span
from samebits.cluster.receipts.source import Source
from samebits.errors import SamebitsError
from samebits.workers.messages import Sampling

FORMAT_KEY = "samebits_receipt"
SOURCE_KEY = "samebits_source"  # optional in every format, under a name that no user has taken
LATEST_FORMAT = 2
_LARGEST_EXACT = 2**53 - 1  # in the JSON tools that hold numbers as doubles

Json = dict[str, Any]
_Reader = Callable[[Any], Any]  # raises TypeError, with what the value should be


class DamagedReceiptError(SamebitsError):
    """Its message names the field."""


class UnknownVersionError(SamebitsError):
    """The receipt may be sound, but this release cannot check it."""


def write(receipt: Receipt) -> Json:
    """In the earliest format that can hold it, which the most releases read."""
    sampling, spans = receipt.sampling, list(map(asdict, receipt.weight_spans))
    later = SAMPLING_FIELDS[2].keys() - SAMPLING_FIELDS[1]
    version = 2 if len(spans) > 1 or any(getattr(sampling, name) for name in later) else 1
    values = vars(receipt) | (spans[0] if version == 1 else {"weight_spans": spans})
    values["sampling"] = {name: _plain(getattr(sampling, name)) for name in SAMPLING_FIELDS[version]}
    source = {SOURCE_KEY: asdict(receipt.source)} if receipt.source else {}
    return {FORMAT_KEY: version} | {name: _plain(values[name]) for name in _FIELDS[version]} | source


def read(given: Json) -> Receipt:
    """Checks types, and leaves ranges to the model. Users may add fields at the top."""
    if (version := _fields(given, {FORMAT_KEY: _whole})[FORMAT_KEY]) not in _FIELDS:
        raise UnknownVersionError(
            f"it is in format {version}, and this release reads formats 1 to {LATEST_FORMAT}"
        )
    fields = _fields(given, _FIELDS[version])
    if version == 1:
        of_span = {name: fields.pop(name) for name in ("fingerprint", "logprobs_sha256")}
        fields["weight_spans"] = (Span(start=0, end=len(fields["token_ids"]), **of_span),)
    if given.get(SOURCE_KEY) is not None:
        fields["source"] = _fields(given, {SOURCE_KEY: _source})[SOURCE_KEY]
    receipt = Receipt(**fields)
    _check_spans(receipt)
    return receipt


def _check_spans(receipt: Receipt) -> None:
    """A token outside every span would pass for checked."""
    spans = receipt.weight_spans
    joined = all(before.start <= before.end == span.start < span.end for before, span in pairwise(spans))
    if not (spans and joined and (spans[0].start, spans[-1].end) == (0, len(receipt.token_ids))):
        raise DamagedReceiptError("`weight_spans` must cover `token_ids` in order, each token once")


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, int) and abs(value) > _LARGEST_EXACT else value


def _fields(given: Json, readers: Mapping[str, _Reader], prefix: str = "") -> Json:
    fields = {}
    for name, reader in readers.items():
        if name not in given:
            raise DamagedReceiptError(f"it has no `{prefix}{name}`")
        try:
            fields[name] = reader(given[name])
        except TypeError as wanted:
            raise DamagedReceiptError(f"`{prefix}{name}` must be {wanted}") from None
    return fields


def _whole(value: Any) -> int:
    """Tools may write 3 as 3.0."""
    if type(value) is int or (type(value) is float and value.is_integer() and abs(value) <= _LARGEST_EXACT):
        return int(value)
    raise TypeError("a whole number")


def _seed(value: Any) -> int:
    return int(value) if isinstance(value, str) and re.fullmatch("-?[0-9]{1,19}", value) else _whole(value)


def _number(value: Any) -> float:
    if type(value) is float or (type(value) is int and abs(value) <= _LARGEST_EXACT):
        return float(value)
    raise TypeError("a number")


def _text(pattern: str = "(?s).+", wanted: str = "a string that is not empty") -> _Reader:
    def read_text(value: Any) -> str:
        if isinstance(value, str) and re.fullmatch(pattern, value):
            return value
        raise TypeError(wanted)

    return read_text


def _or_null(reader: _Reader) -> _Reader:
    return lambda value: None if value is None else reader(value)


def _list_of(reader: _Reader, kind: Callable[[Any], Any] = tuple) -> _Reader:
    def read_list(value: Any) -> Any:
        if not isinstance(value, list):
            raise TypeError("a list")
        try:
            return kind(map(reader, value))
        except TypeError as wanted:
            raise TypeError(f"a list in which each item is {wanted}") from None

    return read_list


def _bias(value: Any) -> tuple[int, float]:
    if not (isinstance(value, list) and len(value) == 2):
        raise TypeError("a token id and its bias")
    return _whole(value[0]), _number(value[1])


def _span(value: Any) -> Span:
    if not isinstance(value, dict):
        raise TypeError("an object")
    return Span(**_fields(value, _SPAN_FIELDS, "weight_spans."))


def _source(value: Any) -> Source:
    """A later release may add to it."""
    if not isinstance(value, dict):
        raise TypeError("an object")
    readers = dict.fromkeys(vars(Source()), _or_null(_text(r"[\w.-]{1,64}", "a hash, a name or null")))
    return Source(**_fields(value, readers, f"{SOURCE_KEY}."))


def _sampling(version: int, value: Any) -> Sampling:
    if not isinstance(value, dict):
        raise TypeError("an object")
    for unknown in sorted(value.keys() - SAMPLING_FIELDS[version]):  # it would pass for checked
        raise DamagedReceiptError(f"format {version} has no {unknown!r} in `sampling`")
    return Sampling(**_fields(value, SAMPLING_FIELDS[version], "sampling."))


# Spelled out, so that a new field of `Sampling` cannot slip into an old format.
_SAMPLING_1: dict[str, _Reader] = {
    "seed": _seed,
    "choice": _whole,
    "max_tokens": _whole,
    "min_tokens": _whole,
    "temperature": _number,
    "top_k": _whole,
    "top_p": _number,
    "min_p": _number,
    "repetition_penalty": _number,
    "frequency_penalty": _number,
    "presence_penalty": _number,
    "logit_bias": _list_of(_bias),
    "stop_token_ids": _list_of(_whole),
    "grammar": _or_null(_text()),
    "logprobs": _or_null(_whole),
    "prompt_logprobs": _or_null(_whole),
}
_SAMPLING_2: dict[str, _Reader] = _SAMPLING_1 | {
    "allowed_token_ids": _list_of(_whole),
    "bad_words_token_ids": _list_of(_list_of(_whole)),
}
SAMPLING_FIELDS = {1: _SAMPLING_1, 2: _SAMPLING_2}
_FIELDS_1: dict[str, _Reader] = {
    "arithmetic": _whole,
    "fingerprint": _text("fp_[0-9a-f]{32}", "fp_ and 32 hex digits"),
    "prompt_token_ids": _list_of(_whole, list),
    "sampling": partial(_sampling, 1),
    "logprobs_mode": _text("(raw|processed)_logprobs", "raw_logprobs or processed_logprobs"),
    "llguidance": _or_null(_text(r"[\w.+!-]{1,64}", "a version")),
    "stop_strings": _list_of(_text()),
    "silent_token_ids": _list_of(_whole),
    "token_ids": _list_of(_whole),
    "logprobs_sha256": _text("[0-9a-f]{64}", "64 hex digits"),
}
_SPAN_FIELDS: dict[str, _Reader] = {"start": _whole, "end": _whole} | {
    name: _FIELDS_1[name] for name in ("fingerprint", "logprobs_sha256")
}
_FIELDS_2: dict[str, _Reader] = {
    name: reader for name, reader in _FIELDS_1.items() if name not in _SPAN_FIELDS
} | {
    "sampling": partial(_sampling, 2),
    "weight_spans": _list_of(_span),
}
_FIELDS = {1: _FIELDS_1, 2: _FIELDS_2}
