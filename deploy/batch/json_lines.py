"""Reading a file of JSON lines, however it was saved."""

import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from samebits.errors import SamebitsError

Json = dict[str, Any]

LONGEST_LINE = 64 << 20  # characters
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


class Unreadable(NamedTuple):
    code: str
    message: str


def read_objects(path: Path, whole: str, item: str) -> Iterator[tuple[int, Json | Unreadable]]:
    """Each line that is not blank, with its number. A fault of the whole file may be raised after the last.

    Messages call the file `whole`, such as "A batch", and a line an `item`.
    """
    rule = f"{whole} has one whole JSON object on each line"
    first = last = ""
    for number, text in _lines(path):
        if text is None:
            yield number, Unreadable("line_too_long", f"It has over {LONGEST_LINE:,} characters.")
        elif text := text.strip(_PADDING):
            first, last = first or text[:2], text
            yield number, _parse(text, rule)
    if first.startswith("[") and last.endswith("]"):
        raise SamebitsError(f"{path} is a JSON array. {rule}: `jq -c '.[]'` converts it.")
    if first == "{" and last == "}":
        raise SamebitsError(f"{path} is pretty-printed JSON. {rule}: `jq -c .` converts it.")
    if not first:
        raise SamebitsError(f"{path} holds no {item}. {rule}.")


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


def _parse(text: str, rule: str) -> Json | Unreadable:
    try:
        text.encode()
        entry = json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeError as error:
        at = error.start + 1 if isinstance(error, UnicodeEncodeError) else 1
        return Unreadable("invalid_encoding", f"Column {at} is not UTF-8. Save the file as UTF-8.")
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return Unreadable("invalid_json_line", f"It is not JSON: {cause}. {rule}.")
    except (ValueError, RecursionError) as error:
        return Unreadable("invalid_json_line", f"Its JSON cannot be read: {error}.")
    if not isinstance(entry, dict):
        return Unreadable("invalid_json_line", f"It is not a JSON object. {rule}.")
    return entry


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    fields: Json = {}
    for name, value in pairs:
        if isinstance(value, float) and math.isnan(value):  # as pandas writes an empty cell
            raise ValueError(f"{name!r} is NaN, which JSON does not have. Write null, or leave it out")
        if fields.setdefault(name, value) != value:
            raise ValueError(f"{name!r} is given twice")
    return fields
