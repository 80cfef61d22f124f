"""Threads that bring a checkpoint's bytes into the page cache, a little ahead of the loader that maps them.

A page fault asks the disk for one short piece at a time, and also for its neighbours, which another rank may
be the only one to need.
"""

import json
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

_THREADS = 8
_BYTES_AT_ONCE = 4 << 20
_BYTES_AHEAD = 512 << 20

Part = TypeVar("Part")


class Extent(NamedTuple):
    path: Path
    span: range  # of bytes


def tensor_extents(paths: Iterable[Path]) -> dict[str, Extent]:
    """The safetensors library checks a header, but does not tell where a tensor lies."""
    extents = {}
    for path in paths:
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            extents[name] = Extent(path, range(*(start + offset for offset in entry["data_offsets"])))
    return extents


class ReadAhead(Generic[Part]):
    """Takes `parts` in about the order in which they will be needed. Reads nothing until one of them is."""

    def __init__(self, parts: Iterable[Part], locate: Callable[[Part], Iterable[Extent]]) -> None:
        self._locate = locate
        self._waiting = OrderedDict.fromkeys(parts)
        self._started: dict[Part, tuple[int, list[Future[None]]]] = {}
        self._bytes_ahead = 0
        self._threads = ThreadPoolExecutor(_THREADS, "samebits-read-ahead")

    def wait_for(self, part: Part) -> None:
        """Returns at once for a part that is not expected."""
        if part in self._waiting:
            self._start(part)
        if part not in self._started:
            return
        size, reads = self._started.pop(part)
        self._bytes_ahead -= size
        while self._waiting and self._bytes_ahead < _BYTES_AHEAD:
            self._start(next(iter(self._waiting)))
        for read in reads:
            read.result()
        if not (self._waiting or self._started):
            self._threads.shutdown()

    def _start(self, part: Part) -> None:
        del self._waiting[part]
        pieces = [
            Extent(path, span[start : start + _BYTES_AT_ONCE])
            for path, span in self._locate(part)
            for start in range(0, len(span), _BYTES_AT_ONCE)
        ]
        size = sum(len(piece.span) for piece in pieces)
        self._started[part] = size, [self._threads.submit(_read, *piece) for piece in pieces]
        self._bytes_ahead += size


def _read(path: Path, span: range) -> None:
    # The loader's mapping works without this, even once the file is deleted.
    with suppress(OSError), path.open("rb", 0) as file, Path(os.devnull).open("wb", 0) as nowhere:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # so that the kernel reads no further
        os.sendfile(nowhere.fileno(), file.fileno(), span.start, len(span))  # which copies nothing
