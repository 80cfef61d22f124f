"""The blocks that a running sequence holds: a table for each group of layers, and its recurrent state."""

from array import array
from itertools import islice
from typing import NamedTuple

from samebits.kernels.attention.groups import NO_BLOCK, CacheGroups
from samebits.workers.scheduling.batch import Batch
from samebits.workers.scheduling.blocks import BlockPool
from samebits.workers.scheduling.sequence import Sequence


class Prefix(NamedTuple):
    """What a sequence can start from, at `position`."""

    position: int
    shared: int  # blocks of each table. If the position lies in the next one, that is copied.
    tables: list[list[int]]
    state: list[int]  # to be copied
    state_at: int

    @property
    def blocks(self) -> list[int]:
        return [block for blocks in (*self.tables, self.state) for block in blocks if block != NO_BLOCK]


class BlockTables:
    def __init__(self, pool: BlockPool, block_size: int, groups: CacheGroups, step_tokens: int) -> None:
        self.pool = pool
        self.size = block_size
        self.groups = groups
        self.windowed = any(groups.windows)
        self.plain = groups.windows == (0,) and not groups.state_blocks
        self.copies: list[tuple[int, int]] = []  # to make in this order before the next step
        self._step_tokens = step_tokens

    def start(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Layers that keep all keys get blocks for all its tokens, so it never starts what it cannot finish.

        A window gets the most that it will hold: itself, a step in flight, and the next.
        """
        length, shared = len(sequence.tokens), prefix.shared
        if self.plain and not any(prefix.tables):
            return self.extend(sequence, length)
        ends = [
            min(length, max(prefix.position, window + self.groups.key_tile) + 2 * self._step_tokens)
            if window
            else length
            for window in self.groups.windows
        ]
        counts = [-(-end // self.size) - shared for end in ends]
        held = prefix.blocks
        if (blocks := self.pool.acquire(held, sum(counts) + self.groups.state_blocks)) is None:
            return False
        fresh = iter(blocks[len(held) :])
        sequence.tables[1:] = (array("i") for _ in counts[1:])
        for table, found, count in zip(sequence.tables, prefix.tables, counts, strict=True):
            table.extend([*found[:shared], *islice(fresh, count)])
            if prefix.position > shared * self.size:
                self.copies.append((found[shared], table[shared]))
            self.pool.release(found[shared:])
        sequence.state, sequence.state_at = list(fresh), prefix.state_at
        self.copies += zip(prefix.state, sequence.state, strict=False)
        self.pool.release(prefix.state)
        return True

    def extend(self, sequence: Sequence, end: int) -> bool:
        """Give it blocks for the positions before `end`: all that it lacks, or none."""
        counts = [max(-(-end // self.size) - len(table), 0) for table in sequence.tables]
        if (blocks := self.pool.acquire([], sum(counts))) is None:
            return False
        fresh = iter(blocks)
        for table, count in zip(sequence.tables, counts, strict=True):
            table.extend(islice(fresh, count))
        return True

    def room_for_draft(self, sequence: Sequence) -> int:
        groups = self.groups
        room = (len(sequence.blocks) + self.pool.free // len(groups.windows)) * self.size - sequence.computed
        if not groups.state_blocks:
            return room
        return 0 if sequence.starting else min(room, groups.state_lag - groups.state_span)

    def drop_rejected(self, sequence: Sequence) -> None:
        kept = -(-sequence.computed // self.size)
        for table in sequence.tables:
            self.pool.release(table[kept:])
            del table[kept:]

    def drop_old(self, sequence: Sequence, position: int) -> None:
        """Free the blocks that no query from `position` on reads."""
        for table, window in zip(sequence.tables, self.groups.windows, strict=True):
            first = last = min(self.groups.first_block(window, position, self.size), len(table))
            while first and table[first - 1] != NO_BLOCK:
                first -= 1
            self.pool.release(table[first:last])
            table[first:last] = array("i", [NO_BLOCK]) * (last - first)

    def release(self, sequence: Sequence) -> None:
        for table in sequence.tables:
            self.pool.release([block for block in table if block != NO_BLOCK] if self.windowed else table)
            del table[:]
        if sequence.state:
            self.pool.release(sequence.state)
            sequence.state = []

    def state_after(self, sequence: Sequence, end: int) -> int:
        """Where a step that ends there leaves the state. It never covers the last row, which may yet fail.

        Until a prompt has come back, its state stays a few tokens short of the end, and is cached there.
        A conversation's next turn seldom repeats the last tokens, which open the answer.
        """
        span = self.groups.state_span
        if sequence.starting:
            end = min(end, len(sequence.tokens) - (self.groups.state_lag - span) // 2)
        return max((end - 1) // span * span, sequence.state_at)

    def complete(self, batch: Batch) -> None:
        """Add what a step needs beside the first group's blocks."""
        batch.copies, self.copies = self.copies, []
        if self.plain:
            return
        spans = list(zip(batch.sequences, batch.ends_with_drafts, strict=True))
        for group in range(1, len(self.groups.windows)):
            parts = [sequence.tables[group][: -(-end // self.size)] for sequence, end in spans]
            batch.more_blocks.append(array("i", b"".join(parts)))
        if self.groups.state_blocks:
            for sequence, end in zip(batch.sequences, batch.ends, strict=True):
                before, sequence.state_at = sequence.state_at, self.state_after(sequence, end)
                batch.states.append((sequence.state, before, sequence.state_at))
