"""What ranks tell each other before each step, on the host.

A replica's ranks run the same scheduler and sampler, so its leader only passes on its orders. With EP,
replicas also take their steps together, since each one's experts serve the others.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from samebits.workers.execution.expert_steps import ExpertSteps
from samebits.workers.execution.order_encoding import decode, encode
from samebits.workers.orders import Order
from samebits.workers.parallel.ranks import Ranks
from samebits.workers.scheduling.batch import Batch

_CLOSING = -1


class Lockstep:
    """On a rank that is alone, nothing here does anything."""

    def __init__(self, ranks: Ranks, expert_steps: ExpertSteps | None) -> None:
        self.ranks = ranks
        self.awake = False  # whether other replicas count on this one's next step
        self._steps = expert_steps if ranks.everyone.size > ranks.replica.size else None
        self.follows = ranks.replica.index > 0
        self._has_followers = ranks.replica.size > 1 and not self.follows
        self._unsent: list[bytes] = []
        self._heard = 0
        self._in_step = False  # stays set if a step raises

    def note(self, order: Order) -> None:
        """Keep an order that this rank has carried out, for its followers."""
        if self._has_followers:
            self._unsent.append(encode(order))

    def heard(self, number: int) -> None:
        self._heard, self.awake = number, self._steps is not None

    @contextmanager
    def step(self) -> Iterator[None]:
        """Goes around each step. A leader wakes its followers here."""
        self._in_step = True
        self.wake_followers()
        yield
        self._in_step = False

    def wake_followers(self) -> None:
        """Send them the orders that were noted."""
        if self._has_followers:
            text = bytearray(b"\n".join(self._unsent))
            self._unsent.clear()
            self.ranks.replica.broadcast_(torch.tensor([len(text), self._heard]))
            if text:
                self.ranks.replica.broadcast_(torch.frombuffer(text, dtype=torch.uint8))

    def orders(self) -> Iterator[list[Order]]:
        """On a follower: sleeps until the leader steps, and gives what it did before. Ends when it closes."""
        replica = self.ranks.replica
        assert self.follows, "a leader follows nobody"
        while True:
            length, self._heard = replica.broadcast_(torch.zeros(2, dtype=torch.int64)).tolist()
            if length == _CLOSING:
                return
            text = (
                replica.broadcast_(torch.empty(length, dtype=torch.uint8)).numpy().tobytes()
                if length
                else b""
            )
            yield [decode(line) for line in text.splitlines()]

    def agree(self, batch: Batch, *, working: bool) -> None:
        """Call this once in each step, before the batch is launched. For an empty one, it serves the others.

        A replica is `working` if it may need another step. All sleep only when none is and all have heard the
        same message, because the next message then wakes them all.
        """
        if self._steps is None:
            return
        tokens = len(batch.token_ids)
        report = torch.tensor([tokens, tokens == len(batch.sequences), working, self._heard])
        loads, decoding, at_work, numbers = self.ranks.everyone.gather(report).T.tolist()
        self.awake = any(at_work) or len(set(numbers)) > 1
        if any(loads):
            self._steps.expect(max(loads), decoding=all(decoding))
            if not tokens:
                self._steps.run_empty()

    def close(self) -> None:
        """Free every CUDA graph first: NCCL waits for those that hold its collectives."""
        self._steps = None
        if self._has_followers and not self._in_step:
            with suppress(RuntimeError):  # they are gone already
                self.ranks.replica.broadcast_(torch.tensor([_CLOSING, 0]))
        self.ranks.close(in_collective=self._in_step)
