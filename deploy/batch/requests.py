"""Reading a batch's input."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from samebits.deploy.batch.json_lines import Json, Unreadable, read_objects


class BatchRequest(NamedTuple):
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

    def seed(self, run_seed: int | None) -> Any:
        """Its own, or one that a resumed run derives again, and that differs between equal requests."""
        if (given := self.body.get("seed")) is not None:
            return given
        origin = [self.custom_id, self.digest, *([] if run_seed is None else [run_seed])]
        digest = hashlib.sha256(json.dumps(origin).encode()).digest()
        return int.from_bytes(digest[:8]) >> 11  # 53 bits, which every JSON reader keeps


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


def read_requests(path: Path) -> Iterator[BatchRequest | BadLine]:
    """One for each line that is not blank. A fault of the whole file may be raised after the last."""
    for number, entry in read_objects(path, "A batch", "request"):
        yield BadLine(number, None, *entry) if isinstance(entry, Unreadable) else _request(number, entry)


def _request(number: int, entry: Json) -> BatchRequest | BadLine:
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
    return BatchRequest(number, custom_id, url, body)
