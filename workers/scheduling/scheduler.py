"""Continuous batching, first come first served.

A batch may be scheduled while the one before it is in flight, but that one must be recorded before the next
is scheduled. Batches run in order, so a block can be handed on while a step in flight still writes to it.
While the scheduler is `drafting`, a batch must be recorded before the next is scheduled.
"""

from collections import OrderedDict
from itertools import islice
from typing import Literal

from samebits.errors import RequestError
from samebits.workers.config import Speculation
from samebits.workers.grammars import GrammarState
from samebits.workers.messages import Request, TokenLogprobs, Update
from samebits.workers.scheduling.batch import Batch, Outcome
from samebits.workers.scheduling.blocks import BlockPool
from samebits.workers.scheduling.ngram import NgramDrafter
from samebits.workers.scheduling.sequence import Sequence

# Which positions the prefix cache may hold.
Caching = Literal["all", "prompts", "none"]

# One text for every fault: which of several is seen first depends on how the prompt was chunked.
FAULT = "The model computed a value that is not finite for this request. Check the checkpoint's weights."


def most_drafted(max_tokens: int) -> int:
    """In one step. This leaves prompts their share, and keeps the step within the largest graphs."""
    return min(max_tokens // 2, 512)


class Scheduler:
    """The pool must hold the longest request, or that request would wait for ever."""

    def __init__(
        self,
        pool: BlockPool,
        *,
        block_size: int,
        max_sequences: int,
        max_tokens: int,
        caching: Caching,
        speculation: Speculation | None = None,
    ) -> None:
        self.pool = pool
        self.block_size = block_size
        self.max_sequences = max_sequences
        self.max_tokens = max_tokens
        self.caching = caching
        self.speculation = speculation
        # Set when a sequence has a guess, since a draft can only follow a token that has reached the host.
        self.drafting = False
        self._guessing = speculation is not None  # or once a request has expected an answer
        # Oldest first. Only the last of `running` can be in the middle of its prompt.
        self.running: dict[int, Sequence] = {}
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.held: dict[int, Sequence] = {}  # until their grammars are compiled
        self.preemptions = 0
        self.cache_hit_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting or self.held)

    def add(self, request: Request, grammar_state: GrammarState | None = None) -> None:
        """A request with a grammar is held until its `release`."""
        if request.id in self.running or request.id in self.waiting or request.id in self.held:
            raise RequestError(f"Request {request.id} is still open. Give each request its own id.", "id")
        self._guessing |= bool(request.expected)
        if grammar_state:
            self.held[request.id] = Sequence(request, grammar_state)
        else:
            self.waiting[request.id] = Sequence(
                request, None, self.speculation and NgramDrafter(self.speculation)
            )

    def release(self, request_id: int) -> None:
        self.waiting[request_id] = self.held.pop(request_id)

    def abort(self, request_id: int) -> None:
        if (held := self.held.pop(request_id, None)) and held.grammar_state:
            held.grammar_state.compiled.cancel()
        elif sequence := self.running.get(request_id) or self.waiting.get(request_id):
            self._finish(sequence)

    def schedule(self) -> Batch:
        size, preemptions = self.block_size, self.preemptions
        awaiting: list[Sequence] = []
        known: list[Sequence] = []
        for sequence in list(self.running.values()):
            computed = sequence.computed
            if computed == sequence.positions:
                continue  # its last step is in flight
            if computed == len(sequence.blocks) * size and not self._grow(sequence):
                break
            (awaiting if computed == len(sequence.tokens) else known).append(sequence)
        batch = Batch(size, awaiting)
        for sequence in known:
            batch.add_known(sequence, self.max_tokens)
            if self.drafting and sequence.draft and sequence.computed == len(sequence.tokens):
                self._draft(sequence, batch)
        # A sequence that was just preempted must see its step in flight come back before it runs again.
        if self.preemptions == preemptions:
            self._admit(batch)
        return batch

    def record(self, batch: Batch, outcome: Outcome) -> list[Update]:
        self.drafting = False
        updates = [self._fail(batch.sequences[i]) for i in outcome.faulty if not batch.sequences[i].finished]
        for scoring, scores in zip(batch.scoring, outcome.scores, strict=True):
            batch.sequences[scoring.batch_index].prompt_logprobs += scores
        draws = zip(outcome.tokens, outcome.logprobs, strict=True)
        for sequence, end, (token, logprobs) in zip(batch.sequences, batch.ends, draws, strict=False):
            if sequence.finished:
                continue
            if end // self.block_size > sequence.sealed:
                self._seal(sequence, end)
            if end == len(sequence.tokens):
                updates.append(self._extend(sequence, token, logprobs))
        for draft in batch.drafts:
            sequence = batch.sequences[draft.batch_index]
            updates += self._verify(sequence, draft.tokens, list(islice(draws, len(draft.tokens))))
        if self._guessing:
            self._guess(batch.sequences)
        return updates

    def _guess(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.finished or not (drawn := len(sequence.tokens) - sequence.prompt_length):
                continue
            if sequence.expected:
                sequence.draft = list(sequence.expected[drawn : drawn + most_drafted(self.max_tokens)])
            elif sequence.drafter:
                sequence.draft = sequence.drafter.guess(sequence.tokens)
            self.drafting |= bool(sequence.draft)

    def _draft(self, sequence: Sequence, batch: Batch) -> None:
        """Add as much of its guess as takes no row from another running sequence, and preempts none."""
        size, end = self.block_size, sequence.computed
        others = len(self.running) - len(batch.sequences)
        count = min(
            len(sequence.draft),
            sequence.positions - end,
            self.max_tokens - len(batch.token_ids) - others,
            most_drafted(self.max_tokens) - (len(batch.token_ids) - len(batch.sequences)),
            (len(sequence.blocks) + self.pool.free) * size - end,
        )
        if count > 0:
            sequence.blocks.extend(
                self.pool.acquire([], -(-(end + count) // size) - len(sequence.blocks)) or []
            )
            batch.add_draft(sequence.draft[:count])
            self.drafted_tokens += count

    def _verify(
        self, sequence: Sequence, draft: list[int], draws: list[tuple[int, TokenLogprobs | None]]
    ) -> list[Update]:
        """A draft's row is just the row that would have come next, if its token is the one that was drawn."""
        updates = []
        for guessed, (token, logprobs) in zip(draft, draws, strict=True):
            if sequence.finished or guessed != sequence.tokens[-1]:
                break
            self.accepted_tokens += 1
            sequence.computed += 1
            if token >= 0:
                self._seal(sequence, sequence.computed)
            updates.append(self._extend(sequence, token, logprobs))
        kept = -(-sequence.computed // self.block_size)
        self.pool.release(sequence.blocks[kept:])
        del sequence.blocks[kept:]
        return updates

    def _grow(self, sequence: Sequence) -> bool:
        """Give it one more block, at the cost of the youngest sequences. False if it was one of them."""
        while sequence.blocks:
            if blocks := self.pool.acquire([], 1):
                sequence.blocks.extend(blocks)
                return True
            _, youngest = self.running.popitem()
            self._release(youngest)
            self.waiting[youngest.id] = youngest
            self.waiting.move_to_end(youngest.id, last=False)
            self.preemptions += 1
        return False

    def _admit(self, batch: Batch) -> None:
        size = self.block_size
        while (
            self.waiting
            and len(batch.sequences) < self.max_sequences
            and len(batch.token_ids) < self.max_tokens
        ):
            sequence = next(iter(self.waiting.values()))
            reusable = self._cacheable_blocks(sequence, sequence.skippable)
            cached = self.pool.find(sequence.block_key(index, size) for index in range(reusable))
            # Taking the whole prompt's blocks now keeps it from starting what it cannot finish.
            blocks = self.pool.acquire(cached, -(-len(sequence.tokens) // size) - len(cached))
            if blocks is None:
                return
            self.running[sequence.id] = self.waiting.pop(sequence.id)
            sequence.blocks.extend(blocks)
            sequence.sealed = len(cached)
            sequence.computed = len(cached) * size
            self.cache_hit_tokens += sequence.computed
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
            batch.add_known(sequence, self.max_tokens)

    def _cacheable_blocks(self, sequence: Sequence, positions: int) -> int:
        """How many blocks among its first `positions` may be read from the prefix cache or put in it."""
        if self.caching == "none":
            return 0
        if self.caching == "prompts":
            positions = min(positions, sequence.prompt_length)
        return positions // self.block_size

    def _seal(self, sequence: Sequence, end: int) -> None:
        # A sequence that was preempted in the meantime has no blocks.
        full = min(self._cacheable_blocks(sequence, end), len(sequence.blocks))
        for index in range(sequence.sealed, full):
            self.pool.seal(sequence.blocks[index], sequence.block_key(index, self.block_size))
        sequence.sealed = end // self.block_size

    def _extend(self, sequence: Sequence, token: int, logprobs: TokenLogprobs | None) -> Update:
        sampling, tokens = sequence.sampling, sequence.tokens
        position = len(tokens)
        if sampling.max_tokens == 0:
            update = Update(sequence.id, [], None if logprobs is None else [], finish_reason="length")
        elif token < 0:
            return self._fail(sequence)
        else:
            tokens.append(token)
            update = Update(sequence.id, [token], None if logprobs is None else [logprobs])
            if token in sequence.stop_token_ids:
                update.finish_reason = "stop"
            elif position == sequence.positions or (
                sequence.expected and token != sequence.expected[position - sequence.prompt_length]
            ):
                update.finish_reason = "length"
        if position == sequence.prompt_length:
            update.cached_tokens = sequence.cached_tokens or 0
            if sampling.prompt_logprobs is not None:
                update.prompt_logprobs = sequence.prompt_logprobs
        if update.finish_reason:
            self._finish(sequence)
        return update

    def _fail(self, sequence: Sequence) -> Update:
        self._finish(sequence)
        return Update(
            sequence.id,
            finish_reason="error",
            error=(sequence.grammar_state and sequence.grammar_state.error) or FAULT,
        )

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        del (self.running if sequence.blocks else self.waiting)[sequence.id]
        self._release(sequence)
        assert self.running or self.pool.free == self.pool.size, "a cache block has leaked"

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.computed = 0
