"""A scheduler on a simulated device, whose cache slots hold the tokens that led up to them."""

import zlib
from collections import defaultdict

from samebits.workers.messages import Request, Sampling, TokenLogprobs
from samebits.workers.scheduling.batch import Outcome
from samebits.workers.scheduling.blocks import BlockPool
from samebits.workers.scheduling.scheduler import Scheduler


def digest(prefix):
    return zlib.adler32(bytes(prefix)) * 2654435761 >> 20


def next_token(prefix):
    return -1 if digest(prefix) % 101 == 0 else digest(prefix) % 2


def is_faulty(prefix):
    return digest(prefix) % 103 == 0


def score(prefix, target):
    return TokenLogprobs(digest([*prefix, target]), [], [])


def expected(request):
    """Tokens, prompt scores and finish reason, worked out with no cache and no batch."""
    prompt, sampling, answer = request.prompt, request.sampling, []
    if any(is_faulty(prompt[: end + 1]) for end in range(len(prompt))):
        return [], None, "error"
    reason = "length"
    while len(answer) < sampling.max_tokens and reason == "length":
        if is_faulty(prompt + answer) or next_token(prompt + answer) < 0:
            reason = "error"
        else:
            answer.append(next_token(prompt + answer))
            reason = "stop" if answer[-1] in sampling.stop_token_ids else reason
    scored = sampling.prompt_logprobs is not None and (answer or reason != "error")
    return answer, [score(prompt[:i], prompt[i]) for i in range(1, len(prompt))] if scored else None, reason


class Simulation:
    """Steps as the engine does: each batch runs before the one before it is recorded."""

    def __init__(
        self, blocks=32, block_size=2, max_sequences=8, max_tokens=16, caching="all", speculation=None
    ):
        self.scheduler = Scheduler(
            BlockPool(blocks),
            block_size=block_size,
            max_sequences=max_sequences,
            max_tokens=max_tokens,
            caching=caching,
            speculation=speculation,
        )
        self.slots = {}
        self.pending = None
        self.batches = []
        self.updates = defaultdict(list)

    def step(self):
        if self.scheduler.drafting:
            self.record(self.pending)
            self.pending = None
        batch = self.scheduler.schedule()
        assert len(batch.sequences) <= self.scheduler.max_sequences
        assert len(batch.token_ids) <= self.scheduler.max_tokens
        self.batches.append(batch)
        landing, self.pending = self.pending, (batch, self.execute(batch)) if batch.sequences else None
        assert landing or self.pending or not self.scheduler.busy, "the scheduler is stuck"
        self.record(landing)

    def record(self, landing):
        for update in self.scheduler.record(*landing) if landing else []:
            self.updates[update.id].append(update)
        held = {block for sequence in self.scheduler.running.values() for block in sequence.blocks}
        assert len(held | self.scheduler.blocks.held) + self.scheduler.pool.free == self.scheduler.pool.size

    def drain(self):
        while self.scheduler.busy or self.pending:
            self.step()

    def execute(self, batch):
        ids, blocks, size = list(batch.token_ids), list(batch.blocks), batch.block_size
        for source, target in batch.copies:
            for offset in range(size):
                self.slots[target, offset] = self.slots.get((source, offset))
        for row, index in enumerate(batch.awaited_indexes):
            ids[row] = max(self.pending[1].tokens[index], 0)
        rows, tokens, faulty, after_drafts = [], [], [], []
        drafted = {draft.batch_index: len(draft.tokens) for draft in batch.drafts}
        for index, (sequence, start, end) in enumerate(
            zip(batch.sequences, batch.starts, batch.ends, strict=True)
        ):
            assert start < end
            table = [blocks.pop(0) for _ in range(-(-(end + drafted.get(index, 0)) // size))]
            prefix, first_row = [], len(rows)
            for position in range(end + drafted.get(index, 0)):
                slot = table[position // size], position % size
                # Where decode differs from prefill, a slot is only good for the phase that wrote it.
                phase = self.scheduler.caching == "prompts" and position >= sequence.prompt_length
                if position >= start:
                    self.slots[slot] = ([*prefix, ids[len(rows)]], phase)
                    rows.append(self.slots[slot][0])
                assert (self.slots[slot][0][:-1], self.slots[slot][1]) == (prefix, phase)
                prefix = self.slots[slot][0]
            known, draft = rows[first_row:][: end - start], rows[first_row:][end - start :]
            tokens.append(next_token(known[-1]))
            after_drafts += [-1 if is_faulty(row) else next_token(row) for row in draft]
            if any(map(is_faulty, known)):
                faulty.append(index)
        tokens += after_drafts
        assert not blocks
        scores = [list(map(score, rows[s.first_row :], s.targets)) for s in batch.scoring]
        return Outcome(tokens, [None] * len(tokens), scores, faulty)

    def rows(self, request_id=None):
        """How many rows the steps so far have computed, of one request or of all."""
        spans = (span for b in self.batches for span in zip(b.sequences, b.starts, b.ends, strict=True))
        return sum(end - start for sequence, start, end in spans if request_id in (None, sequence.id))

    def answer(self, request_id):
        updates = self.updates[request_id]
        assert not any(update.finish_reason for update in updates[:-1])
        assert not any(update.prompt_logprobs or update.cached_tokens for update in updates[1:])
        tokens = [token for update in updates for token in update.token_ids]
        return tokens, updates[0].prompt_logprobs, updates[-1].finish_reason

    def serve(self, request_id, prompt, **sampling):
        """Run one request to its end, and return how many of its tokens were cached."""
        self.scheduler.add(Request(request_id, prompt, Sampling(**{"max_tokens": 1} | sampling)))
        self.drain()
        assert self.answer(request_id)[2] == "length"
        return self.updates[request_id][0].cached_tokens
