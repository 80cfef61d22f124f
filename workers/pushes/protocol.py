"""What a trainer announces, and how its tensors' bytes are cut into broadcasts. No torch is imported."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

ALIGNMENT = 16  # of each tensor in a packed stream
CHUNK_BYTES = 2**30  # vLLM's default for a packed broadcast
UNIQUE_ID_BYTES = 128


class Dtype(NamedTuple):
    size: int
    stored: str  # safetensors' name


# By torch's names. The loader refuses those that no weight may have, once the trainer has finished sending.
DTYPES = {
    "bfloat16": Dtype(2, "BF16"),
    "float16": Dtype(2, "F16"),
    "float32": Dtype(4, "F32"),
    "float64": Dtype(8, "F64"),
    "float8_e4m3fn": Dtype(1, "F8_E4M3"),
    "float8_e5m2": Dtype(1, "F8_E5M2"),
    "bool": Dtype(1, "BOOL"),
    "uint8": Dtype(1, "U8"),
    "int8": Dtype(1, "I8"),
    "int32": Dtype(4, "I32"),
    "int64": Dtype(8, "I64"),
}


class PushedTensor(NamedTuple):
    name: str
    dtype: Dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


@dataclass(frozen=True, kw_only=True)
class TrainerGroup:
    """The trainer's ranks come first, and the receivers follow from `rank_offset`."""

    rank_offset: int
    world_size: int
    rendezvous: tuple[str, int] | bytes = field(repr=False)  # a TCP store's address, or NCCL's unique id
    chunk_bytes: int | None  # None unless the tensors are packed


class Transport(Protocol):
    """Its calls block for as long as the trainer does. A fault is a RequestError."""

    def join(self, unique_id: bytes, rank: int, world_size: int) -> None: ...

    def receive(self, size: int, source: int) -> memoryview:
        """The bytes of the next broadcast."""


class Piece(NamedTuple):
    """Bytes of one tensor, within one broadcast."""

    tensor: int  # its place among those announced
    start: int  # in the tensor
    offset: int  # in the broadcast
    length: int


def broadcasts(sizes: Iterable[int], chunk_bytes: int | None) -> Iterator[list[Piece]]:
    """The pieces of each. A broadcast ends with its last piece, so padding after that is not sent."""
    if chunk_bytes is None:
        yield from ([Piece(tensor, 0, 0, size)] for tensor, size in enumerate(sizes) if size)
        return
    capacity, position = chunk_bytes - chunk_bytes % ALIGNMENT, 0
    pieces: list[Piece] = []
    for tensor, size in enumerate(sizes):
        position += -position % ALIGNMENT
        start = 0
        while start < size:
            if (offset := position % capacity) == 0 and pieces:
                yield pieces
                pieces = []
            length = min(size - start, capacity - offset)
            pieces.append(Piece(tensor, start, offset, length))
            start, position = start + length, position + length
    if pieces:
        yield pieces
