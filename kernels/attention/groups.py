"""What a sequence holds in the cache, as the scheduler must know it. This does not import torch."""

from dataclasses import dataclass

from samebits.kernels.arithmetic import DELTA_SPAN, KEY_TILE

# In a table, for a block that has left its window.
NO_BLOCK = -1


@dataclass(frozen=True)
class CacheGroups:
    """Layers form groups, and a sequence has a table of blocks for each. One pool gives all blocks."""

    windows: tuple[int, ...] = (0,)  # how many keys each group's queries see, or 0 for all
    state_blocks: int = 0  # that hold the recurrent layers' state
    # Beside a state lie the inputs of the latest positions, so it may lag this far behind the last of them.
    state_lag: int = 0
    state_span: int = DELTA_SPAN
    key_tile: int = KEY_TILE

    def first_block(self, window: int, position: int, block_size: int) -> int:
        """Of those that a query at `position` reads. Kernels read whole tiles."""
        first_key = max(position - window + 1, 0) if window else 0
        return first_key // self.key_tile * self.key_tile // block_size

    def most_blocks(self, length: int, step_tokens: int, block_size: int) -> int:
        """That one sequence of this length needs at once."""
        whole = -(-length // block_size)
        # A window's blocks are freed once their step is back, and by then the next has been scheduled.
        reach = 2 * step_tokens + self.key_tile + 2 * block_size
        keys = sum(min(whole, -(-(w + reach) // block_size)) if w else whole for w in self.windows)
        # A sequence starts from a copy of a cached state, and of the block of keys that it ends in.
        return keys + (2 * self.state_blocks + len(self.windows) if self.state_blocks else 0)


ALL_KEYS = CacheGroups()
