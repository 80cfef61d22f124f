"""Who holds each block of the paged cache, and which blocks can be found again by their tokens."""

from collections import OrderedDict
from collections.abc import Iterable, Reversible


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks of `keys`, up to the first that is missing."""
        found = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            found.append(block)
        return found

    def acquire(self, cached: list[int], fresh: int) -> list[int] | None:
        """Hold the `cached` blocks and `fresh` more. If there are too few, hold none and return None."""
        if fresh > self.free - sum(block in self._idle for block in cached):
            return None
        for block in cached:
            self._idle.pop(block, None)
        blocks = cached + [self._blank.pop() if self._blank else self._evict() for _ in range(fresh)]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def seal(self, block: int, key: bytes) -> None:
        """Offer a full block to later requests. Of two with one key, the first stays."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def release(self, blocks: Reversible[int]) -> None:
        # Last block first, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def forget(self) -> None:
        """Empty the cache. Requests keep the blocks that they hold."""
        self._blank += self._idle
        self._idle.clear()
        self._block_of.clear()
        self._key_of.clear()

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block
