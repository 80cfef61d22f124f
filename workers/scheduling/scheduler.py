"""Continuous batching: which sequences run, and which of their rows each step computes.

A batch may be scheduled while the one before it is in flight, but that one must be recorded before the next
is scheduled. Batches run in order, so a block can be handed on while a step in flight still writes to it.
While the scheduler is `drafting`, a batch must be recorded before the next is scheduled.
"""

from collections import Counter
from itertools import groupby, islice
from operator import attrgetter

from samebits.errors import RequestError
from samebits.kernels.attention.groups import ALL_KEYS, CacheGroups
from samebits.workers.config import Speculation
from samebits.workers.grammars import GrammarState
from samebits.workers.messages import Request, Update
from samebits.workers.scheduling.batch import Batch, Outcome, Reported
from samebits.workers.scheduling.blocks import BlockPool
from samebits.workers.scheduling.ngram import NgramDrafter
from samebits.workers.scheduling.sequence import Sequence
from samebits.workers.scheduling.sharing import Caching, SharedBlocks
from samebits.workers.scheduling.tables import BlockTables
from samebits.workers.scheduling.waiting import Parent, Standing, WaitingQueue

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
        groups: CacheGroups = ALL_KEYS,
    ) -> None:
        self.pool = pool
        self.block_size = block_size
        self.max_sequences = min(max_sequences, max_tokens)
        self.max_tokens = max_tokens
        self.caching = caching
        self.tables = BlockTables(pool, block_size, groups, max_tokens)
        self.blocks = SharedBlocks(self.tables, caching)
        self.speculation = speculation
        # Set when a sequence has a guess, since a draft can only follow a token that has reached the host.
        self.drafting = False
        self._guessing = speculation is not None  # or once a request has expected an answer
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting = WaitingQueue(self.max_sequences)
        self.held: dict[int, Sequence] = {}  # until their grammars are compiled
        self.slow: dict[int, Sequence] = {}  # running or waiting ones whose masks are computed ahead
        self.preemptions = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting or self.held)

    def add(self, request: Request, grammar_state: GrammarState | None = None) -> None:
        """A request with a grammar is held until its `release`."""
        if request.id in self.running or self.waiting.get(request.id) or request.id in self.held:
            raise RequestError(f"Request {request.id} is still open. Give each request its own id.", "id")
        self._guessing |= bool(request.expected)
        if grammar_state:
            self.held[request.id] = Sequence(request, grammar_state)
        else:
            self._queue(Sequence(request, None, self.speculation and NgramDrafter(self.speculation)))

    def release(self, request_id: int) -> None:
        self._queue(self.held.pop(request_id))

    def set_slow(self, request_id: int) -> None:
        """It keeps its blocks, but gets rows only after a `mask_ready` for each token."""
        self.slow[request_id] = self.running[request_id]

    def mask_ready(self, request_id: int, *, still_slow: bool) -> None:
        sequence = self.slow[request_id] if still_slow else self.slow.pop(request_id)
        sequence.masked = len(sequence.tokens)

    def abort(self, request_id: int) -> None:
        if (held := self.held.pop(request_id, None)) and held.grammar_state:
            held.grammar_state.cancel()
        elif sequence := self.running.get(request_id) or self.waiting.get(request_id):
            self._finish(sequence)

    def schedule(self) -> Batch:
        size, preemptions, windowed = self.block_size, self.preemptions, self.tables.windowed
        for sequence in list(self.running.values()):
            # One that has computed all its positions has its last step in flight.
            if sequence.positions > sequence.computed == len(sequence.blocks) * size or (
                windowed and sequence.starting
            ):
                self._grow(sequence)
        # A sequence that was just preempted must see its step in flight come back before it runs again.
        if self.waiting and self.preemptions == preemptions:
            self._admit()
        decoding: list[Sequence] = []
        prefilling: list[Sequence] = []
        for sequence in filter(self._has_mask, self.running.values()) if self.slow else self.running.values():
            if len(sequence.tokens) - sequence.computed > 1:
                prefilling.append(sequence)
            elif sequence.computed < sequence.positions:
                decoding.append(sequence)
        if prefilling:
            self._leave_rows_for(prefilling, decoding)
        batch = Batch(size, [each for each in decoding if each.computed == len(each.tokens)])
        for sequence in [each for each in decoding if each.computed < len(each.tokens)]:
            batch.add_known(sequence, self.max_tokens)
            if self.drafting and sequence.draft:
                self._draft(sequence, batch)
        for sequence, rows in _divide_rows(prefilling, self.max_tokens - len(batch.token_ids)).items():
            batch.add_known(sequence, len(batch.token_ids) + rows)
        if batch.sequences:
            self.tables.complete(batch)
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
                self.blocks.seal(sequence, end)
            if end == sequence.cut:
                self.blocks.reached_cut(sequence)
            elif end == len(sequence.tokens):
                if sequence.starting:
                    sequence.starting = False
                    self.blocks.caught_up(sequence)
                updates.append(self._extend(sequence, token, logprobs))
        for draft in batch.drafts:
            sequence = batch.sequences[draft.batch_index]
            updates += self._verify(sequence, draft.tokens, list(islice(draws, len(draft.tokens))))
        if self._guessing:
            self._guess(batch.sequences)
        return updates

    def _has_mask(self, sequence: Sequence) -> bool:
        return sequence.id not in self.slow or sequence.masked == len(sequence.tokens) > sequence.computed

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
        end = sequence.computed
        others = len(self.running) - len(batch.sequences)
        count = min(
            len(sequence.draft),
            sequence.positions - end,
            self.max_tokens - len(batch.token_ids) - others,
            most_drafted(self.max_tokens) - (len(batch.token_ids) - len(batch.sequences)),
            self.tables.room_for_draft(sequence),
        )
        if count > 0:
            self.tables.extend(sequence, end + count)
            batch.add_draft(sequence.draft[:count])
            self.drafted_tokens += count

    def _verify(
        self, sequence: Sequence, draft: list[int], draws: list[tuple[int, Reported]]
    ) -> list[Update]:
        """A draft's row is just the row that would have come next, if its token is the one that was drawn."""
        updates = []
        for guessed, (token, logprobs) in zip(draft, draws, strict=True):
            if sequence.finished or guessed != sequence.tokens[-1]:
                break
            self.accepted_tokens += 1
            sequence.computed += 1
            if token >= 0:
                self.blocks.seal(sequence, sequence.computed)
            updates.append(self._extend(sequence, token, logprobs))
        self.tables.drop_rejected(sequence)
        return updates

    def _leave_rows_for(self, prefilling: list[Sequence], decoding: list[Sequence]) -> None:
        """Where decodes would fill the step, those that stand behind a prompt sit it out."""
        wanted = min(sum(map(_rows_left, prefilling)), self.max_tokens // 2)
        if (excess := len(decoding) + wanted - self.max_tokens) > 0:
            best = min(map(self.waiting.standing, prefilling))
            behind = [each for each in decoding if self.waiting.standing(each) > best]
            for sequence in sorted(behind, key=self.waiting.standing)[-excess:]:
                decoding.remove(sequence)

    def _queue(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        self.blocks.queued(sequence)

    def _grow(self, sequence: Sequence) -> None:
        """Give it blocks for its next step, at the cost of others. It may be the one that gives way."""
        rows = min(max(len(sequence.tokens) - sequence.computed, 1), self.max_tokens)
        end = min(sequence.computed + rows, sequence.positions)
        while sequence.blocks and not self.tables.extend(sequence, end):
            if not self.blocks.release_held():
                victim = max(reversed(self.running.values()), key=self.waiting.standing)
                self._preempt(victim)
                self.waiting.preempted(victim)

    def _admit(self) -> None:
        """A sequence that waits for another's blocks keeps its place among the running ones meanwhile."""
        active = [each for each in self.running.values() if each.computed < each.positions]
        places = self.max_sequences - len(active)
        backlog: Counter[Parent] = Counter()  # rows of prompts
        for sequence in active:
            if sequence.starting:
                backlog[self.waiting.parent(sequence)] += _rows_left(sequence)
        started: list[Sequence] = []
        victims: list[Sequence] = []
        leaving: Counter[tuple[int, int]] = Counter()

        def standing_of(sequence: Sequence) -> Standing:
            return self.waiting.standing(sequence, leaving[sequence.parent])

        def make_room(standing: Standing) -> bool:
            nonlocal places
            victim = max(reversed(active), key=standing_of, default=None)
            if victim is None or standing_of(victim) <= standing:
                return False
            active.remove(victim)
            self._preempt(victim)
            victims.append(victim)
            leaving[victim.parent] += 1
            places += 1
            return True

        for sequence, standing in self.waiting.turns(lambda parent: backlog[parent] >= self.max_tokens):
            if places == 0 and not make_room(standing):
                break
            while (outcome := self.blocks.allocate(sequence)) == "full":
                if not (make_room(standing) or (not self.running and self.blocks.release_held())):
                    break
            if outcome == "full":
                break
            places -= 1
            if outcome == "done":
                self.running[sequence.id] = sequence
                self.blocks.dequeued(sequence)
                backlog[self.waiting.parent(sequence)] += _rows_left(sequence)
                started.append(sequence)
        for sequence in started:
            self.waiting.started(sequence)
        for sequence in victims:
            self.waiting.preempted(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        del self.running[sequence.id]
        self.blocks.queued(sequence)
        self.blocks.release(sequence)
        self.preemptions += 1

    def _extend(self, sequence: Sequence, token: int, logprobs: Reported) -> Update:
        sampling, tokens = sequence.sampling, sequence.tokens
        position = len(tokens)
        if sampling.max_tokens == 0:
            update = Update(sequence.id, [], None if logprobs is None else [], finish_reason="length")
        elif token < 0:
            return self._fail(sequence)
        else:
            tokens.append(token)
            update = Update(sequence.id, [token])
            if isinstance(logprobs, bytes):
                update.packed_logprobs = logprobs
            elif logprobs is not None:
                update.logprobs = [logprobs]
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
            self.blocks.answered(sequence)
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
        if self.slow.pop(sequence.id, None) and sequence.grammar_state:
            sequence.grammar_state.cancel()
        if self.running.pop(sequence.id, None):
            self.blocks.release(sequence)
        else:
            self.blocks.dequeued(sequence)
        self.waiting.finished(sequence)
        assert self.running or self.waiting or self.pool.free == self.pool.size, "a cache block has leaked"


def _rows_left(sequence: Sequence) -> int:
    return (sequence.cut or len(sequence.tokens)) - sequence.computed


def _divide_rows(sequences: list[Sequence], budget: int) -> dict[Sequence, int]:
    """Within a priority, half of the rows go to the shortest prompts, and the rest to the oldest."""
    rows: Counter[Sequence] = Counter()
    by_priority = attrgetter("priority")
    for _, equals in groupby(sorted(sequences, key=by_priority), by_priority):
        oldest_first = list(equals)
        for order, reserved in ((sorted(oldest_first, key=_rows_left), (budget + 1) // 2), (oldest_first, 0)):
            for sequence in order:
                if more := min(_rows_left(sequence) - rows[sequence], budget - reserved):
                    rows[sequence] += more
                    budget -= more
    return rows
