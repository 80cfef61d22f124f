"""One node's end of a trainer's group: from broadcasts to files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from samebits.errors import RequestError
from samebits.workers.pushes.files import TensorFile, write_index
from samebits.workers.pushes.handshake import fetch_unique_id
from samebits.workers.pushes.protocol import Piece, PushedTensor, TrainerGroup, Transport, broadcasts


class Receiver:
    """If a file cannot be written, it still takes every broadcast, or the trainer would wait for ever."""

    def __init__(self, transport: Transport, group: TrainerGroup, rank: int, seconds: float) -> None:
        """Returns once the whole group has met."""
        meeting = group.rendezvous
        unique_id = (
            meeting if isinstance(meeting, bytes) else fetch_unique_id(*meeting, group.world_size, seconds)
        )
        transport.join(unique_id, rank, group.world_size)
        self._transport, self._chunk_bytes = transport, group.chunk_bytes
        self._owed: Iterator[list[Piece]] = iter(())
        self._file: TensorFile | None = None
        self._fault: str | None = None

    def expect(self, path: Path, tensors: Sequence[PushedTensor]) -> None:
        self._owed = broadcasts([tensor.nbytes for tensor in tensors], self._chunk_bytes)
        self._path, self._fault = path, None
        with self._writing():
            self._file = TensorFile(path, tensors)

    def receive(self, source: int) -> bool:
        """Takes one broadcast. Returns False if none was owed."""
        if (pieces := next(self._owed, None)) is None:
            return False
        broadcast = self._transport.receive(pieces[-1].offset + pieces[-1].length, source)
        with self._writing():
            if self._file:
                self._file.write(pieces, broadcast)
        return True

    def finish_file(self) -> str | None:
        """Returns why it could not be written."""
        with self._writing():
            if self._file:
                self._file.finish()
        self._file = None
        return self._fault

    def finish_folder(self, folder: Path, files: Mapping[str, str]) -> None:
        try:
            write_index(folder, files)
        except OSError as error:
            raise RequestError(_cannot_write(folder, error)) from None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._file, self._fault = None, _cannot_write(self._path.parent, error)


def _cannot_write(folder: Path, error: OSError) -> str:
    return f"They cannot be written to {folder} ({error.strerror}). Free some space, or set TMPDIR."
