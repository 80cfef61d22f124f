"""Tables on disk, so that memory does not grow with a file, and a pipe can be gone through twice."""

import json
import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Generic, TypeVar

from samebits.errors import SamebitsError

_Value = TypeVar("_Value")


class Table(Generic[_Value]):
    """A key is anything that JSON can hold. Only this process sees the file, so it may hold pickles."""

    def __init__(self, database: sqlite3.Connection, name: str) -> None:
        self._database, self._name = database, name
        database.execute(f"CREATE TABLE {name} (key TEXT UNIQUE, value BLOB)")

    def add(self, key: object, value: _Value) -> bool:
        """False, and no change, if the key is taken."""
        query, row = (
            f"INSERT OR IGNORE INTO {self._name} VALUES (?, ?)",
            (json.dumps(key), pickle.dumps(value)),
        )
        return self._database.execute(query, row).rowcount == 1

    def get(self, key: object) -> _Value | None:
        query = f"SELECT value FROM {self._name} WHERE key = ?"
        row = self._database.execute(query, [json.dumps(key)]).fetchone()
        return pickle.loads(row[0]) if row else None

    def __iter__(self) -> Iterator[_Value]:
        """In the order in which they were added."""
        for (value,) in self._database.execute(f"SELECT value FROM {self._name} ORDER BY rowid"):
            yield pickle.loads(value)


@contextmanager
def open_scratch() -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect("")) as database:  # a private file, which goes even after a kill
            database.execute("PRAGMA journal_mode = OFF")
            yield database
    except sqlite3.Error as error:
        raise SamebitsError(f"The scratch file failed: {error}. Point TMPDIR at a disk with room.") from None
