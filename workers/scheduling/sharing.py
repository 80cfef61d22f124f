"""Giving sequences their blocks, so that what they have in common is computed once and stored once.

A block is shared only once its step has come back without a fault. Until then, a sequence that needs it
waits. If the one that computes it is aborted, preempted or fails, the next one computes it itself.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from samebits.workers.messages import TokenLogprobs
from samebits.workers.scheduling.blocks import BlockPool
from samebits.workers.scheduling.sequence import Sequence

# Which positions the prefix cache may hold.
Caching = Literal["all", "prompts", "none"]


@dataclass(eq=False, slots=True)
class _Prompt:
    """What the sequences that have one prompt can take from the first of them."""

    waiting: int = 0
    owner: Sequence | None = None  # it is computing the prompt
    logprobs: list[TokenLogprobs] | None = None


class SharedBlocks:
    """A sequence *forks* from an equal prompt: it takes all its blocks, and computes only the last row."""

    def __init__(self, pool: BlockPool, block_size: int, caching: Caching) -> None:
        self.hit_tokens = 0
        self.forks = 0
        self._pool = pool
        self._size = block_size
        self._caching = caching
        self._prompts: dict[Hashable, _Prompt] = {}
        self._held: dict[_Prompt, list[int]] = {}  # computed prompts' blocks, for the sequences that wait
        self._computing: dict[bytes, Sequence] = {}  # by the key of a block that will be cached
        self._copies: list[tuple[int, int]] = []

    @property
    def held(self) -> set[int]:
        """The blocks that are kept for sequences that wait."""
        return {block for blocks in self._held.values() for block in blocks}

    def queued(self, sequence: Sequence) -> None:
        self._prompts.setdefault(self._key(sequence), _Prompt()).waiting += 1

    def dequeued(self, sequence: Sequence) -> None:
        prompt = self._prompts[self._key(sequence)]
        prompt.waiting -= 1
        self._tidy(sequence, prompt)

    def allocate(self, sequence: Sequence) -> Literal["done", "wait", "full"]:
        """Give a queued sequence the blocks of all its tokens, so it never starts what it cannot finish."""
        prompt, last = self._prompts[self._key(sequence)], sequence.prompt_length - 1
        if prompt.logprobs is not None and sequence.scored < last:
            sequence.prompt_logprobs, sequence.scored = prompt.logprobs, last
        # One that has begun its answer may find more than the prompt in the prefix cache.
        if len(sequence.tokens) == sequence.prompt_length or self._caching == "none":
            if prompt in self._held:
                return "done" if self._fork(sequence, self._held[prompt]) else "full"
            if (last >= self._size or sequence.scored < last) and _may_wait(sequence, prompt.owner):
                return "wait"
        reusable = self._cacheable(sequence, sequence.skippable)
        cached = self._pool.find(sequence.block_key(index, self._size) for index in range(reusable))
        if len(cached) < reusable and _may_wait(
            sequence, self._computing.get(sequence.block_key(len(cached), self._size))
        ):
            return "wait"
        if not self._acquire(sequence, cached, len(cached) * self._size):
            return "full"
        if not _may_wait(sequence, prompt.owner):
            prompt.owner = sequence
        sequence.promised = self._cacheable(sequence, len(sequence.tokens))
        for index in range(sequence.sealed, sequence.promised):
            key = sequence.block_key(index, self._size)
            if not _may_wait(sequence, self._computing.get(key)):
                self._computing[key] = sequence
        return "done"

    def take_copies(self) -> list[tuple[int, int]]:
        """The blocks to copy before the next step, each with its target."""
        copies, self._copies = self._copies, []
        return copies

    def seal(self, sequence: Sequence, end: int) -> None:
        """Offer the full blocks before `end` to the prefix cache."""
        # A sequence that was preempted in the meantime has no blocks.
        full = min(self._cacheable(sequence, end), len(sequence.blocks))
        for index in range(sequence.sealed, full):
            key = sequence.block_key(index, self._size)
            self._pool.seal(sequence.blocks[index], key)
            self._computing.pop(key, None)
        sequence.sealed = end // self._size

    def caught_up(self, sequence: Sequence) -> None:
        """All the tokens that it started with have been computed."""
        prompt = self._prompts.get(self._key(sequence))
        if prompt is not None and prompt.owner is sequence:
            prompt.owner, prompt.logprobs = None, sequence.prompt_logprobs
            if prompt not in self._held:
                blocks = sequence.blocks[: -(-sequence.prompt_length // self._size)].tolist()
                self._held[prompt] = self._pool.acquire(blocks, 0) or []
            self._tidy(sequence, prompt)

    def release(self, sequence: Sequence) -> None:
        for index in range(sequence.sealed, sequence.promised):
            if self._computing.get(key := sequence.block_key(index, self._size)) is sequence:
                del self._computing[key]
        prompt = self._prompts.get(self._key(sequence))
        if prompt is not None and prompt.owner is sequence:
            prompt.owner = None
            self._tidy(sequence, prompt)
        self._pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.computed = sequence.promised = 0

    def release_held(self) -> bool:
        """For when blocks are short. Returns whether any were held."""
        held, self._held = self._held, {}
        for blocks in held.values():
            self._pool.release(blocks)
        return bool(held)

    def _key(self, sequence: Sequence) -> Hashable:
        # With the prefix cache off, one client's timing must say nothing of another's prompts.
        return (sequence.prompt_key, sequence.parent) if self._caching == "none" else sequence.prompt_key

    def _tidy(self, sequence: Sequence, prompt: _Prompt) -> None:
        if not prompt.waiting:
            self._pool.release(self._held.pop(prompt, []))
            if prompt.owner is None:
                del self._prompts[self._key(sequence)]

    def _fork(self, sequence: Sequence, blocks: list[int]) -> bool:
        """If the last row ends a block, it is written to the shared one, which holds those bits already."""
        full, rest = divmod(sequence.prompt_length, self._size)
        if not self._acquire(sequence, blocks[:full], sequence.prompt_length - 1):
            return False
        if rest > 1:
            self._copies.append((blocks[full], sequence.blocks[full]))
        self.forks += 1
        return True

    def _acquire(self, sequence: Sequence, shared: list[int], computed: int) -> bool:
        blocks = self._pool.acquire(shared, -(-len(sequence.tokens) // self._size) - len(shared))
        if blocks is None:
            return False
        sequence.blocks.extend(blocks)
        sequence.sealed, sequence.computed, sequence.starting = len(shared), computed, True
        hits = 0 if self._caching == "none" else computed
        self.hit_tokens += hits
        if sequence.cached_tokens is None:
            sequence.cached_tokens = hits
        return True

    def _cacheable(self, sequence: Sequence, positions: int) -> int:
        """How many blocks among its first `positions` may be read from the prefix cache or put in it."""
        if self._caching == "none":
            return 0
        if self._caching == "prompts":
            positions = min(positions, sequence.prompt_length)
        return positions // self._size


def _may_wait(sequence: Sequence, owner: Sequence | None) -> bool:
    """An owner of lower priority might get no rows for a long time."""
    return owner is not None and owner.priority <= sequence.priority
