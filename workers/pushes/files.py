"""Pushed tensors as a checkpoint's files. Bytes are written as they come, so no tensor is held whole.

Nodes that share a disk write the same files, so each file gets its name only once it is whole.
"""

import json
import os
import struct
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from samebits.workers.checkpoints.files import WEIGHTS_INDEX
from samebits.workers.pushes.protocol import Piece, PushedTensor


class TensorFile:
    """A safetensors file."""

    def __init__(self, path: Path, tensors: Sequence[PushedTensor]) -> None:
        header, starts, end = {}, {}, 0
        # The format has no gaps, so only this order aligns every tensor to its type.
        for index, tensor in sorted(enumerate(tensors), key=lambda each: -each[1].dtype.size):
            starts[index], end = end, end + tensor.nbytes
            offsets = starts[index], end
            header[tensor.name] = {
                "dtype": tensor.dtype.stored,
                "shape": tensor.shape,
                "data_offsets": offsets,
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._draft = _Draft(path)
        first = self._draft.file.write(struct.pack("<Q", len(text)) + text)
        self._starts = {index: first + start for index, start in starts.items()}

    def write(self, pieces: Sequence[Piece], broadcast: memoryview) -> None:
        for piece in pieces:
            self._draft.file.seek(self._starts[piece.tensor] + piece.start)
            self._draft.file.write(broadcast[piece.offset : piece.offset + piece.length])

    def finish(self) -> None:
        self._draft.finish()


def write_index(folder: Path, files: Mapping[str, str]) -> None:
    """`files` has each tensor's file."""
    draft = _Draft(folder / WEIGHTS_INDEX)
    draft.file.write(json.dumps({"weight_map": files}).encode())
    draft.finish()


class _Draft:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=path.parent)
        self.file, self._name, self._path = os.fdopen(descriptor, "wb"), Path(name), path

    def finish(self) -> None:
        self.file.close()
        self._name.replace(self._path)
