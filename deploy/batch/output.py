"""The output file: held by one run, added to as answers come, and at the end replaced by a sorted copy."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from samebits.deploy.batch.records import Stored, is_torn, read_line
from samebits.errors import SamebitsError

ELSEWHERE = "Name another output file, or remove this one to start again."


class Span(NamedTuple):
    start: int
    size: int


class Output:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        self._torn_at: int | None = None

    def stored(self) -> Iterator[tuple[Stored, Span]]:
        """The answers of earlier runs. This changes nothing in the file."""
        start = 0
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            for number, line in enumerate(reader, start=1):
                try:
                    if line.strip() and (answer := read_line(line)):
                        yield answer, Span(start, len(line))
                except ValueError as cause:
                    if not is_torn(line) or (number == 1 and line[0] == 0):
                        raise SamebitsError(
                            f"Line {number} of {self.path} {cause}, so the file is left alone. {ELSEWHERE}"
                        ) from None
                    self._torn_at = start
                start += len(line)

    def mend(self) -> None:
        """Makes the file end with a whole line."""
        with _writing(self.path):
            if self._torn_at is not None:
                self._file.truncate(self._torn_at)
            if (size := self._file.seek(0, os.SEEK_END)) and self.read(Span(size - 1, 1)) != b"\n":
                self.append(b"\n")

    def append(self, line: bytes) -> Span:
        with _writing(self.path):
            start, rest = self._file.seek(0, os.SEEK_END), memoryview(line)
            while rest:
                rest = rest[self._file.write(rest) :]
        return Span(start, len(line))

    def read(self, span: Span) -> bytes:
        return os.pread(self._file.fileno(), span.size, span.start)

    def replace(self, lines: Iterable[bytes]) -> None:
        """All at once: whenever this is killed, the file is whole."""
        target = self.path.resolve()
        with _writing(self.path):
            descriptor, name = tempfile.mkstemp(prefix=".samebits-", dir=target.parent)
            copy = Path(name)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.writelines(lines)
                    file.flush()
                    os.fsync(descriptor)
                shutil.copymode(target, copy)
                copy.replace(target)
            finally:
                copy.unlink(missing_ok=True)


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    """Tries at once everything that the run will need to do to the file."""
    with _writing(path):
        existed = path.exists()
        if existed and not path.is_file():
            raise SamebitsError(f"The output must be a regular file, and {path} is not.")
        tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
        file = path.open("a+b", buffering=0)
    with file:
        _lock(path, file)
        try:
            yield Output(path, file)
        except BaseException:
            if not existed and not os.fstat(file.fileno()).st_size:
                path.resolve().unlink(missing_ok=True)
            raise


def _lock(path: Path, file: BinaryIO) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        ours = os.path.samestat(os.fstat(file.fileno()), path.stat())  # or a run has just replaced it
    except (BlockingIOError, FileNotFoundError):
        ours = False
    except OSError:  # some shared file systems have no locks
        ours = True
    if not ours:
        raise SamebitsError(f"Another run is writing {path}. Wait for it, or name another output file.")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SamebitsError(f"Cannot write {path}: {error.strerror}.") from None
