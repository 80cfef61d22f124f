"""A receipt as JSON. Users keep these for ever: a change is a new format, and the old must still be read."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from samebits.cluster.receipts.receipt import Receipt
from samebits.errors import SamebitsError
from samebits.workers.messages import Sampling

FORMAT_KEY = "samebits_receipt"
FORMAT = 1
_LARGEST_EXACT = 2**53 - 1  # in the JSON tools that hold numbers as doubles

Json = dict[str, Any]
_Reader = Callable[[Any], Any]  # raises TypeError, with what the value should be


class DamagedReceiptError(SamebitsError):
    """Its message names the field."""


class UnknownVersionError(SamebitsError):
    """The receipt may be sound, but this release cannot check it."""


def write(receipt: Receipt) -> Json:
    def plain(source: object, names: Mapping[str, _Reader]) -> Json:
        return {name: _plain(getattr(source, name)) for name in names}

    written = {FORMAT_KEY: FORMAT} | plain(receipt, _FIELDS)
    return written | {"sampling": plain(receipt.sampling, SAMPLING_FIELDS)}


def read(given: Json) -> Receipt:
    """Checks types, and leaves ranges to the model. Users may add fields at the top."""
    if (version := _fields(given, {FORMAT_KEY: _whole})[FORMAT_KEY]) != FORMAT:
        raise UnknownVersionError(f"it is in format {version}, and this release reads format {FORMAT}")
    return Receipt(**_fields(given, _FIELDS))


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


def _sampling(value: Any) -> Sampling:
    if not isinstance(value, dict):
        raise TypeError("an object")
    for unknown in sorted(value.keys() - SAMPLING_FIELDS):  # it would pass for checked
        raise DamagedReceiptError(f"format {FORMAT} has no {unknown!r} in `sampling`")
    return Sampling(**_fields(value, SAMPLING_FIELDS, "sampling."))


# Spelled out, so that a new field of `Sampling` cannot slip into an old format.
SAMPLING_FIELDS: dict[str, _Reader] = {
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
_FIELDS: dict[str, _Reader] = {
    "arithmetic": _whole,
    "fingerprint": _text("fp_[0-9a-f]{32}", "fp_ and 32 hex digits"),
    "prompt_token_ids": _list_of(_whole, list),
    "sampling": _sampling,
    "logprobs_mode": _text("(raw|processed)_logprobs", "raw_logprobs or processed_logprobs"),
    "llguidance": _or_null(_text(r"[\w.+!-]{1,64}", "a version")),
    "stop_strings": _list_of(_text()),
    "silent_token_ids": _list_of(_whole),
    "token_ids": _list_of(_whole),
    "logprobs_sha256": _text("[0-9a-f]{64}", "64 hex digits"),
}
