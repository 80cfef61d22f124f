"""Every line of the input and what has become of it, kept on disk so that memory does not grow with it."""

import json
import sqlite3
from collections.abc import Iterator

from samebits.deploy.batch.output import Span
from samebits.deploy.batch.requests import BadLine, BatchRequest

# Strings are held as JSON, because SQLite takes no lone surrogate.
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE requests (line INTEGER PRIMARY KEY, custom_id TEXT UNIQUE, digest TEXT, request TEXT);
    CREATE TABLE outcomes (line INTEGER PRIMARY KEY, start INTEGER, size INTEGER, error BLOB);
"""


class Progress:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a private file, which goes even if this process is killed
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def add(self, request: BatchRequest) -> BadLine | None:
        if (earlier := self.find(request.custom_id)) is not None:
            # Without its id, so that a reader who looks answers up by id finds the first line's.
            message = f"`custom_id` {request.custom_id!r} is already used on line {earlier[0]}."
            return BadLine(request.line, None, "duplicate_custom_id", message)
        row = request.line, json.dumps(request.custom_id), request.digest, json.dumps(request)
        self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?)", row)
        return None

    def find(self, custom_id: str) -> tuple[int, str] | None:
        """The request's line and digest."""
        query = "SELECT line, digest FROM requests WHERE custom_id = ?"
        found: tuple[int, str] | None = self._database.execute(query, [json.dumps(custom_id)]).fetchone()
        return found

    def settle(self, line: int, outcome: Span | bytes) -> bool:
        """Notes where a line's answer is, or its error line. False if the line was settled already."""
        row = (line, None, None, outcome) if isinstance(outcome, bytes) else (line, *outcome, None)
        return self._database.execute("INSERT OR IGNORE INTO outcomes VALUES (?, ?, ?, ?)", row).rowcount == 1

    def unsettled(self) -> Iterator[BatchRequest]:
        query = (
            "SELECT request FROM requests WHERE line > ? AND line NOT IN (SELECT line FROM outcomes) "
            "ORDER BY line LIMIT 1"
        )
        line = 0
        while row := self._database.execute(query, [line]).fetchone():
            request = BatchRequest(*json.loads(row[0]))
            line = request.line
            yield request

    def outcomes(self) -> Iterator[Span | bytes]:
        for start, size, error in self._database.execute(
            "SELECT start, size, error FROM outcomes ORDER BY line"
        ):
            yield error or Span(start, size)
