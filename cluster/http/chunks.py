"""JSON that is made as it is sent, so that a large response takes little memory and stalls nobody."""

import asyncio
from array import array
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import msgspec

Write = Callable[[bytes], Awaitable[None]]

ROWS_AT_ONCE = 32
_CHUNK_BYTES = 64 * 2**10
_ITEMS_AT_ONCE = 8192  # of a list or a string


class Rows:
    """A long JSON array. Each part of it is a function that makes rows, and the columns that it reads."""

    def __init__(self, *parts: tuple[Callable[..., list[Any]], Sequence[Sequence[Any]]]) -> None:
        self._parts = parts

    def slices(self) -> Iterator[list[Any]]:
        for make, columns in self._parts:
            for start in range(0, len(columns[0]), ROWS_AT_ONCE):
                yield make(*(column[start : start + ROWS_AT_ONCE] for column in columns))


def rows(make: Callable[..., list[Any]], *columns: Sequence[Any]) -> list[Any] | Rows:
    return make(*columns) if len(columns[0]) <= ROWS_AT_ONCE else Rows((make, columns))


encode = msgspec.json.Encoder(enc_hook=array.tolist).encode


def fragments(value: object) -> Iterator[bytes]:
    """They join to the value's JSON. An iterator is an array of what it yields."""
    if isinstance(value, dict) and value:
        for index, (name, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", encode(name))
            yield from fragments(item)
        yield b"}"
    elif isinstance(value, Rows):
        yield from _joined(b"[", (encode(some)[1:-1] for some in value.slices()), b",", b"]")
    elif isinstance(value, str | list | array) and len(value) > _ITEMS_AT_ONCE:
        starts = range(0, len(value), _ITEMS_AT_ONCE)
        slices = (encode(value[start : start + _ITEMS_AT_ONCE])[1:-1] for start in starts)
        yield from (
            _joined(b'"', slices, b"", b'"') if isinstance(value, str) else _joined(b"[", slices, b",", b"]")
        )
    elif isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," if index else b""
            yield from fragments(item)
        yield b"]"
    else:
        yield encode(value)


def _joined(opening: bytes, items: Iterator[bytes], between: bytes, closing: bytes) -> Iterator[bytes]:
    yield opening
    for index, item in enumerate(items):
        yield between + item if index else item
    yield closing


async def write_chunks(source: Iterator[bytes], write: Write, turns: asyncio.Lock) -> bytes:
    """Writes all but the last chunk, which it returns, and which may be empty.

    Large responses share `turns`, so that one round of the event loop makes one chunk for all of them.
    """
    chunk = _next_chunk(source)
    while len(chunk) >= _CHUNK_BYTES:
        await write(chunk)
        async with turns:
            await asyncio.sleep(0)
            chunk = _next_chunk(source)
    return chunk


def _next_chunk(source: Iterator[bytes]) -> bytes:
    parts, size = [], 0
    for part in source:
        parts.append(part)
        if (size := size + len(part)) >= _CHUNK_BYTES:
            break
    return b"".join(parts)
