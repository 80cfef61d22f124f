"""Giving sequences their blocks, so that what they have in common is computed once and stored once.

A block is shared only once its step has come back without a fault. Until then, a sequence that needs it
waits. If the one that computes it is aborted, preempted or fails, the next one computes it itself.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from samebits.workers.messages import TokenLogprobs
from samebits.workers.scheduling.prefix_cache import PrefixCache
from samebits.workers.scheduling.sequence import Sequence
from samebits.workers.scheduling.tables import BlockTables, Prefix

# Which positions the prefix cache may hold.
Caching = Literal["all", "prompts", "none"]
# Computing fewer spans of a state again costs less than caching it where prompts fork.
_SPANS_WORTH_A_STATE = 4


@dataclass(eq=False, slots=True)
class _Prompt:
    """What the sequences that have one prompt can take from the first of them."""

    waiting: int = 0
    owner: Sequence | None = None  # it is computing the prompt
    logprobs: list[TokenLogprobs] | None = None


class SharedBlocks:
    """A sequence *forks* from an equal prompt: it takes all its blocks, and computes only the last row."""

    def __init__(self, tables: BlockTables, caching: Caching) -> None:
        self.hit_tokens = 0
        self.forks = 0
        self._tables = tables
        self._cache = PrefixCache(tables)
        self._pool, self._size = tables.pool, tables.size
        self._recurrent = tables.groups.state_blocks > 0
        self._caching = caching
        self._prompts: dict[Hashable, _Prompt] = {}
        self._held: dict[_Prompt, Prefix] = {}  # computed prompts' blocks, for the sequences that wait
        self._computing: dict[bytes, Sequence] = {}  # by the key of a block or a state that will be cached

    @property
    def held(self) -> set[int]:
        """The blocks that are kept for sequences that wait."""
        return {block for prefix in self._held.values() for block in prefix.blocks}

    def queued(self, sequence: Sequence) -> None:
        self._prompts.setdefault(self._key(sequence), _Prompt()).waiting += 1

    def dequeued(self, sequence: Sequence) -> None:
        prompt = self._prompts[self._key(sequence)]
        prompt.waiting -= 1
        self._tidy(sequence, prompt)

    def allocate(self, sequence: Sequence) -> Literal["done", "wait", "full"]:
        """Give a queued sequence its blocks."""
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
        prefix, matched = self._cache.find_keys(sequence, reusable)
        if matched < reusable and self._is_coming(sequence, sequence.block_key(matched, self._size)):
            return "wait"
        cut = 0
        if self._recurrent and self._caching != "none":
            prefix = self._cache.find_state(sequence, prefix, sequence.skippable)
            if (
                matched * self._size - prefix.position
                >= _SPANS_WORTH_A_STATE * self._tables.groups.state_span
            ):
                cut = matched * self._size
                if self._is_coming(sequence, sequence.prefix_key(cut, self._size)):
                    return "wait"
        if not self._start(sequence, prefix):
            return "full"
        if cut and cut < self._tables.state_after(sequence, len(sequence.tokens)):
            sequence.cut = cut
            self._computing[sequence.prefix_key(cut, self._size)] = sequence
        if not _may_wait(sequence, prompt.owner):
            prompt.owner = sequence
        sequence.promised = self._cacheable(sequence, len(sequence.tokens))
        for index in range(sequence.sealed, sequence.promised):
            key = sequence.block_key(index, self._size)
            if not self._is_coming(sequence, key):
                self._computing[key] = sequence
        return "done"

    def seal(self, sequence: Sequence, end: int) -> None:
        """Offer the full blocks before `end` to the prefix cache."""
        # A sequence that was preempted in the meantime has no blocks.
        full = min(self._cacheable(sequence, end), len(sequence.blocks))
        for index in range(sequence.sealed, full):
            self._computing.pop(self._cache.seal(sequence, index), None)
        sequence.sealed = end // self._size
        if self._tables.windowed:
            self._tables.drop_old(sequence, end - 1)  # a fork computes that row again

    def reached_cut(self, sequence: Sequence) -> None:
        self._pool.release(self._snapshot(sequence, wanted=False))
        self._clear_cut(sequence)

    def answered(self, sequence: Sequence) -> None:
        """Before its `release`. Its state needs no copy, since no more will be done with it."""
        if sequence.state and not sequence.starting and self._lacks_state(sequence):
            self._cache.seal_state(sequence, sequence.state)

    def caught_up(self, sequence: Sequence) -> None:
        """All the tokens that it started with have been computed."""
        prompt = self._prompts.get(self._key(sequence))
        if prompt is not None and prompt.owner is not sequence:
            prompt = None
        # Windows and states of one that has begun its answer have moved on.
        at_prompt = self._tables.plain or len(sequence.tokens) == sequence.prompt_length
        wanted = prompt is not None and prompt.waiting > 0 and prompt not in self._held and at_prompt
        state = self._snapshot(sequence, wanted=wanted)
        if prompt is not None:
            prompt.owner, prompt.logprobs = None, sequence.prompt_logprobs
            if wanted and len(state) == len(sequence.state):
                length = sequence.prompt_length
                tables = [table[: -(-length // self._size)].tolist() for table in sequence.tables]
                # If the last row ends a block, it is written to the shared one, which has those bits already.
                self._held[prompt] = Prefix(
                    length - 1, length // self._size, tables, state, sequence.state_at
                )
                self._pool.acquire(self._held[prompt].blocks, 0)
            self._tidy(sequence, prompt)
        self._pool.release(state)

    def release(self, sequence: Sequence) -> None:
        for index in range(sequence.sealed, sequence.promised):
            if self._computing.get(key := sequence.block_key(index, self._size)) is sequence:
                del self._computing[key]
        prompt = self._prompts.get(self._key(sequence))
        if prompt is not None and prompt.owner is sequence:
            prompt.owner = None
            self._tidy(sequence, prompt)
        self._clear_cut(sequence)
        self._tables.release(sequence)
        sequence.computed = sequence.promised = 0

    def release_held(self) -> bool:
        """For when blocks are short. Returns whether any were held."""
        held, self._held = self._held, {}
        for prefix in held.values():
            self._pool.release(prefix.blocks)
        return bool(held)

    def _key(self, sequence: Sequence) -> Hashable:
        # With the prefix cache off, one client's timing must say nothing of another's prompts.
        return (sequence.prompt_key, sequence.parent) if self._caching == "none" else sequence.prompt_key

    def _tidy(self, sequence: Sequence, prompt: _Prompt) -> None:
        if not prompt.waiting:
            if prefix := self._held.pop(prompt, None):
                self._pool.release(prefix.blocks)
            if prompt.owner is None:
                del self._prompts[self._key(sequence)]

    def _is_coming(self, sequence: Sequence, key: bytes) -> bool:
        return _may_wait(sequence, self._computing.get(key))

    def _lacks_state(self, sequence: Sequence) -> bool:
        return self._caching != "none" and self._cache.lacks_state(sequence)

    def _snapshot(self, sequence: Sequence, *, wanted: bool) -> list[int]:
        """Cache a copy of its state, if it has one. The caller releases the copy."""
        if not sequence.state:
            return []
        lacking = self._lacks_state(sequence)
        state = self._cache.copy_state(sequence) if lacking or wanted else []
        if lacking and state:
            self._cache.seal_state(sequence, state)
        return state

    def _clear_cut(self, sequence: Sequence) -> None:
        if (
            sequence.cut
            and self._computing.get(key := sequence.prefix_key(sequence.cut, self._size)) is sequence
        ):
            del self._computing[key]
        sequence.cut = 0

    def _fork(self, sequence: Sequence, prefix: Prefix) -> bool:
        started = self._start(sequence, prefix)
        self.forks += started
        return started

    def _start(self, sequence: Sequence, prefix: Prefix) -> bool:
        if not self._tables.start(sequence, prefix):
            return False
        sequence.sealed, sequence.computed, sequence.starting = prefix.shared, prefix.position, True
        hits = 0 if self._caching == "none" else prefix.position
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
