"""A scheduler on a simulated device, whose cache slots hold the tokens that led up to them."""

import zlib
from collections import defaultdict

from samebits.kernels.attention.groups import ALL_KEYS, NO_BLOCK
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
        self,
        blocks=32,
        block_size=2,
        max_sequences=8,
        max_tokens=16,
        caching="all",
        speculation=None,
        groups=ALL_KEYS,
    ):
        self.scheduler = Scheduler(
            BlockPool(blocks),
            block_size=block_size,
            max_sequences=max_sequences,
            max_tokens=max_tokens,
            caching=caching,
            speculation=speculation,
            groups=groups,
        )
        self.groups = groups
        self.blocks = defaultdict(dict)  # by offset; or, of a state, its prefix and its ring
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
        running = self.scheduler.running.values()
        held = {block for each in running for table in (*each.tables, each.state) for block in table} - {
            NO_BLOCK
        }
        assert len(held | self.scheduler.blocks.held) + self.scheduler.pool.free == self.scheduler.pool.size

    def drain(self):
        while self.scheduler.busy or self.pending:
            self.step()

    def execute(self, batch):
        ids, size = list(batch.token_ids), batch.block_size
        blocks = [list(each) for each in (batch.blocks, *batch.more_blocks)]
        for source, target in batch.copies:
            self.blocks[target] = self.blocks[source].copy()
        for row, index in enumerate(batch.awaited_indexes):
            ids[row] = max(self.pending[1].tokens[index], 0)
        rows, tokens, faulty, after_drafts = [], [], [], []
        drafted = {draft.batch_index: len(draft.tokens) for draft in batch.drafts}
        for index, (sequence, start, end) in enumerate(
            zip(batch.sequences, batch.starts, batch.ends, strict=True)
        ):
            assert start < end
            stop = end + drafted.get(index, 0)
            own, *others = (
                self.attend(
                    group,
                    [table.pop(0) for _ in range(-(-stop // size))],
                    sequence,
                    start,
                    ids[len(rows) :][: stop - start],
                )
                for group, table in enumerate(blocks)
            )
            assert all(each == own for each in others)
            if self.groups.state_blocks:
                self.advance(*batch.states[index], start, own)
            rows += own
            known, draft = own[: end - start], own[end - start :]
            tokens.append(next_token(known[-1]))
            after_drafts += [-1 if is_faulty(row) else next_token(row) for row in draft]
            if any(map(is_faulty, known)):
                faulty.append(index)
        tokens += after_drafts
        assert not any(blocks)
        scores = [list(map(score, rows[s.first_row :], s.targets)) for s in batch.scoring]
        return Outcome(tokens, [None] * len(tokens), scores, faulty)

    def attend(self, group, table, sequence, start, ids):
        """The prefix that each row finds."""
        size, window, rows = self.scheduler.block_size, self.groups.windows[group], []
        prefix = None
        for position in range(self.groups.first_block(window, start, size) * size, start + len(ids)):
            assert table[position // size] != NO_BLOCK
            block, offset = self.blocks[table[position // size]], position % size
            # Where decode differs from prefill, a slot is only good for the phase that wrote it.
            phase = self.scheduler.caching == "prompts" and position >= sequence.prompt_length
            prefix = sequence.tokens[:position] if prefix is None else prefix
            if position >= start:
                block.pop("state", None)
                block[offset] = ([*prefix, ids[position - start]], group, phase)
                rows.append(block[offset][0])
            assert (block[offset][0][:-1], *block[offset][1:]) == (prefix, group, phase)
            prefix = block[offset][0]
        return rows

    def advance(self, state, before, after, start, rows):
        """Each block of a state must hold its own part, at the right position, and the inputs since then."""
        lag, whole = self.groups.state_lag, rows[-1]
        assert before <= start and before <= after < len(whole) <= after + lag
        assert after % self.groups.state_span == 0
        for part, number in enumerate(state):
            block = self.blocks[number]
            assert before == 0 or block["state"] == (whole[:before], part)
            for position in range(max(before - 1, 0), start):  # as for a convolution of two taps
                assert block["ring", position % (lag + 1)] == whole[: position + 1]
            for key in [key for key in block if isinstance(key, int)]:
                del block[key]
            block["state"] = whole[:after], part
            block.update((("ring", (len(row) - 1) % (lag + 1)), row) for row in rows)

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
