"""From a body's bytes to its fields, in a way that lets other threads run."""

import json
import json.decoder
import json.scanner
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from samebits.cluster.http.errors import malformed
from samebits.errors import RequestError

_Body = TypeVar("_Body", bound=BaseModel)

_AT_ONCE = 256 * 2**10  # bytes, which C parses within a few milliseconds
_SOME_IDS = re.compile(r"(\s*\d[\d,\s]{0,65536}),(?=\s*\d)", re.ASCII)


def parse(raw: bytes | bytearray, kind: type[_Body]) -> _Body:
    try:
        fields = json.loads(raw, cls=_Interruptible if len(raw) > _AT_ONCE else None) if raw else None
    except json.JSONDecodeError as error:
        raise RequestError(f"The body is not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body cannot be read as JSON: {error}.") from None
    return validate(fields, kind)


def validate(fields: object, kind: type[_Body]) -> _Body:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise malformed(error.errors()) from None


class _Interruptible(json.JSONDecoder):
    """The standard library's parser in Python. The one in C holds the GIL for seconds over a large body."""

    def __init__(self) -> None:
        super().__init__()
        self.parse_array = _array
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]


def _array(place: tuple[str, int], scan: object) -> tuple[list[Any], int]:
    """Token ids are most of a large body, so they go through C, a slice at a time."""
    text, start = place
    ids: list[Any] = []
    while some := _SOME_IDS.match(text, start):
        ids += json.loads(f"[{some[1]}]")
        start = some.end()
    rest, end = json.decoder.JSONArray((text, start), scan)  # type: ignore[attr-defined]
    ids += rest
    return ids, end
