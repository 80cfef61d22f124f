"""Reading a batch's input, however it was saved."""

import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from samebits.kernels.errors import SamebitsError

Json = dict[str, Any]

LONGEST_LINE = 64 << 20  # characters
_ONE_A_LINE = "A batch has one whole JSON object on each line"
_BINARY = {
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"PK\x03\x04": "a zip archive or an Office file",
    b"PAR1": "a Parquet file",
    b"{\\rtf": "rich text",
}
# Files that were joined have byte order marks in the middle, and DOS ends a file with Ctrl-Z.
_PADDING = " \t\r\n\f\xa0\ufeff\x1a"


class Request(NamedTuple):
    line: int
    custom_id: str
    url: str
    body: Json

    @property
    def digest(self) -> str:
        """Blind to what another JSON writer may change. It is stored, so its definition must stay."""
        body = _canonical(self.body)
        if isinstance(messages := body.get("messages"), list):
            body["messages"] = [_canonical(each) if isinstance(each, dict) else each for each in messages]
        canonical = json.dumps([self.url, body], separators=(",", ":"))
        return hashlib.sha256(canonical.encode()).hexdigest()[:32]


class BadLine(NamedTuple):
    line: int
    custom_id: str | None
    code: str
    message: str


def _canonical(fields: Json) -> Json:
    """One level only: the order of a schema's properties is the order of the answer's."""
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in sorted(fields.items())
    }


def read_requests(path: Path) -> Iterator[Request | BadLine]:
    """One for each line that is not blank. A fault of the whole file may be raised after the last."""
    first = last = ""
    for number, text in _lines(path):
        if text is None:
            yield BadLine(number, None, "line_too_long", f"It has over {LONGEST_LINE:,} characters.")
        elif text := text.strip(_PADDING):
            first, last = first or text[:2], text
            yield _parse(number, text)
    if first.startswith("[") and last.endswith("]"):
        raise SamebitsError(f"{path} is a JSON array. {_ONE_A_LINE}: `jq -c '.[]'` converts it.")
    if first == "{" and last == "}":
        raise SamebitsError(f"{path} is pretty-printed JSON. {_ONE_A_LINE}: `jq -c .` converts it.")
    if not first:
        raise SamebitsError(f"{path} holds no request. {_ONE_A_LINE}.")


def _lines(path: Path) -> Iterator[tuple[int, str | None]]:
    """None stands for a line that is too long to hold."""
    try:
        with path.open("rb") as file:
            start = file.peek(8)
            for magic, kind in _BINARY.items():
                if start.startswith(magic):
                    raise SamebitsError(f"{path} is {kind}. Give a plain text file of JSON lines.")
            encoding = json.detect_encoding(start)
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            with io.TextIOWrapper(file, encoding, errors) as reader:
                for number, text in enumerate(iter(lambda: reader.readline(LONGEST_LINE), ""), start=1):
                    whole = True
                    while len(text) == LONGEST_LINE and not text.endswith("\n"):
                        whole, text = False, reader.readline(LONGEST_LINE)
                    yield number, text if whole else None
    except OSError as error:
        raise SamebitsError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise SamebitsError(f"{path} is damaged or is not text ({error}). Save it as UTF-8.") from None


def _parse(number: int, text: str) -> Request | BadLine:
    try:
        text.encode()
        entry = json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeError as error:
        at = error.start + 1 if isinstance(error, UnicodeEncodeError) else 1
        return BadLine(number, None, "invalid_encoding", f"Column {at} is not UTF-8. Save the file as UTF-8.")
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return BadLine(number, None, "invalid_json_line", f"It is not JSON: {cause}. {_ONE_A_LINE}.")
    except (ValueError, RecursionError) as error:
        return BadLine(number, None, "invalid_json_line", f"Its JSON cannot be read: {error}.")
    if not isinstance(entry, dict):
        return BadLine(number, None, "invalid_json_line", f"It is not a JSON object. {_ONE_A_LINE}.")
    if not (isinstance(custom_id := entry.get("custom_id"), str) and custom_id):
        return BadLine(number, None, "invalid_request", '`custom_id` must be a string, such as "request-1".')
    if (method := entry.get("method")) not in (None, "POST", "post"):
        return BadLine(number, custom_id, "invalid_request", f'`method` must be "POST", not {method!r}.')
    if not isinstance(url := entry.get("url"), str):
        return BadLine(
            number, custom_id, "invalid_request", '`url` must be a route, such as "/v1/completions".'
        )
    if not isinstance(body := entry.get("body"), dict):
        return BadLine(number, custom_id, "invalid_request", "`body` must be a JSON object.")
    return Request(number, custom_id, url, body)


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    fields: Json = {}
    for name, value in pairs:
        if fields.setdefault(name, value) != value:
            raise ValueError(f"{name!r} is given twice")
    return fields
