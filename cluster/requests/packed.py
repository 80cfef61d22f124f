"""Token ids and logprobs held in arrays. As Python's objects they would take ten times the memory."""

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, cast, overload

from samebits.workers.messages import TokenLogprobs

if TYPE_CHECKING:
    _Ints = array[int]
else:
    _Ints = array  # it takes no subscript before Python 3.12


class TokenIds(_Ints):
    """It compares equal to a list of the same ids."""

    __slots__ = ()

    def __new__(cls) -> "TokenIds":
        return cast(TokenIds, super().__new__(cls, "I"))

    def __eq__(self, other: object) -> bool:
        return self.tolist() == other if isinstance(other, list) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


@cache
def _record(alternatives: int) -> struct.Struct:
    return struct.Struct(f"=f{alternatives}I{alternatives}f")


def packed_bytes(alternatives: int) -> int:
    """Of one position."""
    return _record(alternatives).size


class PackedLogprobs(Sequence[TokenLogprobs]):
    """Positions with equally many alternatives. A logprob is an fp32 value, so it keeps its bits."""

    __slots__ = ("_alternatives", "_ranks", "_records")

    def __init__(self, entries: Iterable[TokenLogprobs] = ()) -> None:
        self._alternatives = 0
        self._records = bytearray()
        self._ranks = array("I")  # a prompt has them, and an answer has none
        self.extend(entries)

    @property
    def nbytes(self) -> int:
        return len(self._records) + self._ranks.itemsize * len(self._ranks)

    def extend(self, entries: Iterable[TokenLogprobs]) -> None:
        for entry in entries:
            if not self._records:
                self._alternatives = len(entry.top_ids)
            self._records += _record(self._alternatives).pack(
                entry.logprob, *entry.top_ids, *entry.top_logprobs
            )
            if entry.rank is not None:
                self._ranks.append(entry.rank)

    def append(self, record: bytes) -> None:
        """One position, as `Update.packed_logprobs` holds it."""
        if not self._records:
            self._alternatives = len(record) // 8
        self._records += record

    def chosen(self) -> list[float]:
        """Each position's own logprob, without the cost of unpacking its alternatives."""
        return array("f", self._records)[:: 1 + 2 * self._alternatives].tolist()

    def since(self, start: int) -> "PackedLogprobs":
        """A copy of the positions from `start` on."""
        rest = PackedLogprobs()
        rest._alternatives = self._alternatives
        rest._records = self._records[start * packed_bytes(self._alternatives) :]
        rest._ranks = self._ranks[start:]
        return rest

    def truncate(self, length: int) -> None:
        del self._records[length * packed_bytes(self._alternatives) :]
        del self._ranks[length:]

    def __len__(self) -> int:
        return len(self._records) // packed_bytes(self._alternatives)

    def __iter__(self) -> Iterator[TokenLogprobs]:
        return map(self._entry, range(len(self)))

    @overload
    def __getitem__(self, position: int) -> TokenLogprobs: ...

    @overload
    def __getitem__(self, position: slice) -> list[TokenLogprobs]: ...

    def __getitem__(self, position: Any) -> TokenLogprobs | list[TokenLogprobs]:
        found = range(len(self))[position]
        return list(map(self._entry, found)) if isinstance(found, range) else self._entry(found)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | PackedLogprobs) and self[:] == other[:]

    def _entry(self, position: int) -> TokenLogprobs:
        record, split = _record(self._alternatives), self._alternatives + 1
        values = list(record.unpack_from(self._records, position * record.size))
        rank = self._ranks[position] if self._ranks else None
        return TokenLogprobs(values[0], values[1:split], values[split:], rank)
