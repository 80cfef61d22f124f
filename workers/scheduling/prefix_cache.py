"""Offering a sequence's blocks to later ones, and finding the longest prefix that every group of layers has.

Keys are cached a block at a time. A recurrent state is as large as thousands of keys, so it is cached at few
places: near the end of a prompt and of an answer, and where prompts fork.
"""

from collections.abc import Iterator

from samebits.kernels.attention.groups import NO_BLOCK
from samebits.workers.scheduling.sequence import Sequence
from samebits.workers.scheduling.tables import BlockTables, Prefix


def _part_key(key: bytes, part: int) -> bytes:
    """Of a group's block, or of one of the blocks that hold a state."""
    return key + part.to_bytes(4) if part else key


class PrefixCache:
    def __init__(self, tables: BlockTables) -> None:
        self._tables = tables
        self._pool, self._size, self._groups = tables.pool, tables.size, tables.groups
        self._empty = Prefix(0, 0, [[] for _ in self._groups.windows], [], 0)

    def seal(self, sequence: Sequence, index: int) -> bytes:
        """Offer the full blocks at this place of its tables. Returns their key."""
        key = sequence.block_key(index, self._size)
        for group, table in enumerate(sequence.tables):
            self._pool.seal(table[index], _part_key(key, group))
        return key

    def find_keys(self, sequence: Sequence, most: int) -> tuple[Prefix, int]:
        """Within `most` blocks. Also gives how many the layers that keep all keys have, if there are any."""
        windows = self._groups.windows
        if not most:
            return self._empty, 0

        def find(group: int, indexes: range) -> list[int]:
            return self._pool.find(_part_key(sequence.block_key(i, self._size), group) for i in indexes)

        tables = [[] if window else find(group, range(most)) for group, window in enumerate(windows)]
        whole = [len(table) for table, window in zip(tables, windows, strict=True) if not window]
        count, settled = min(whole, default=most), False
        while not settled:
            settled = True
            for group in (group for group, window in enumerate(windows) if window):
                first = self._groups.first_block(windows[group], count * self._size, self._size)
                found = find(group, range(count - 1, first - 1, -1))
                tables[group] = [NO_BLOCK] * first + found[::-1]
                if len(found) < count - first:  # so no prefix that ends after the gap will do
                    count, settled = count - 1 - len(found), False
        prefix = Prefix(count * self._size, count, [table[:count] for table in tables], [], 0)
        return prefix, min(whole, default=count)

    def find_state(self, sequence: Sequence, keys: Prefix, most: int) -> Prefix:
        """The latest state within `most` positions, whose full blocks are among `keys`."""
        span, count = self._groups.state_span, self._groups.state_blocks
        for position in range(min(most, keys.position + self._size - 1) // span * span, 0, -span):
            found = self._pool.find(self._state_keys(sequence, position))
            if len(found) == self._state_parts(position):
                shared, last = position // self._size, found[count:]
                tables = [table[:shared] + last[group : group + 1] for group, table in enumerate(keys.tables)]
                return Prefix(position, shared, tables, found[:count], position)
        return self._empty

    def copy_state(self, sequence: Sequence) -> list[int]:
        """A copy of its state for the caller to release, or nothing if blocks are short."""
        return self._copy(sequence.state)

    def lacks_state(self, sequence: Sequence) -> bool:
        position = sequence.state_at
        found = self._pool.find(self._state_keys(sequence, position))
        return position > 0 and len(found) < self._state_parts(position)

    def seal_state(self, sequence: Sequence, state: list[int]) -> None:
        """Offer its state, which `state` holds, with the blocks of keys that this ends in."""
        index, rest = divmod(sequence.state_at, self._size)
        last = self._copy([table[index] for table in sequence.tables] if rest else [])
        if len(blocks := state + last) == self._state_parts(sequence.state_at):
            for block, key in zip(blocks, self._state_keys(sequence, sequence.state_at), strict=True):
                self._pool.seal(block, key)
        self._pool.release(last)

    def _copy(self, sources: list[int]) -> list[int]:
        targets = self._pool.acquire([], len(sources)) or []
        self._tables.copies += zip(sources, targets, strict=False)
        return targets

    def _state_parts(self, position: int) -> int:
        return self._groups.state_blocks + (len(self._groups.windows) if position % self._size else 0)

    def _state_keys(self, sequence: Sequence, position: int) -> Iterator[bytes]:
        key = sequence.prefix_key(position, self._size)
        return (_part_key(key, part) for part in range(self._state_parts(position)))
