"""The lines of a batch's output, which later releases must open. See docs/reference/batch-format.md."""

import hashlib
import json
from typing import NamedTuple

from samebits.deploy.batch.json_lines import Json
from samebits.deploy.batch.requests import BadLine, BatchRequest

FORMAT = 1
_OPENING = b'{"samebits":{"format":'
# Valid in a JSON string, but some readers end a line at them.
_LINE_BREAKS = ("\x85", "\u2028", "\u2029")


class Origin(NamedTuple):
    """What made an answer, apart from its request. All the answers in a file have the same."""

    fingerprint: str | None
    settings: Json


class Stored(NamedTuple):
    custom_id: str
    digest: str
    origin: Origin


def answer_line(request: BatchRequest, origin: Origin, seed: int, body: Json) -> bytes:
    stamp = {"request": request.digest, "seed": seed} | origin._asdict()
    return _line(stamp, request.custom_id, [request.custom_id, request.digest], (200, body), None)


def error_line(bad: BadLine, response: tuple[int, Json] | None = None) -> bytes:
    error = {"code": bad.code, "message": f"Line {bad.line}: {bad.message}", "line": bad.line}
    return _line({}, bad.custom_id, [bad.line], response, error)


def line_name(identity: object) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]


def _line(
    stamp: Json,
    custom_id: str | None,
    identity: object,
    response: tuple[int, Json] | None,
    error: Json | None,
) -> bytes:
    name = line_name(identity)
    record = {
        "samebits": {"format": FORMAT} | stamp,  # first, so that a torn line can be told from a foreign one
        "id": f"batch_req_{name}",
        "custom_id": custom_id,
        "response": response and {"status_code": response[0], "request_id": name, "body": response[1]},
        "error": error,
    }
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    for character in _LINE_BREAKS:
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text.encode(errors="backslashreplace") + b"\n"  # which is JSON's escape for a lone surrogate


def read_line(line: bytes) -> Stored | None:
    """None for an error line. Raises `ValueError`, with the cause, for a line that it cannot use."""
    try:
        record = json.loads(line)
        stamp = record["samebits"]
        if (version := stamp["format"]) == FORMAT:
            if record["error"] is not None:
                return None
            origin = Origin(stamp["fingerprint"], dict(stamp["settings"]))
            return Stored(record["custom_id"], stamp["request"], origin)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError("is damaged, or was not written by run-batch") from None
    raise ValueError(f"is in format {version!r}, which needs a later release of samebits")


def is_torn(line: bytes) -> bool:
    """Whether a line that cannot be read is what a killed run, or a power cut's zeros, leave at the end."""
    start = line.rstrip(b"\0")[: len(_OPENING) + 2]
    return not line.endswith(b"\n") and (b"%b%d," % (_OPENING, FORMAT)).startswith(start)
