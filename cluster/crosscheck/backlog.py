"""The stretches that wait for their checks, within a bound on memory."""

from collections import defaultdict, deque

from samebits.cluster.crosscheck.stretches import Stretch


class Backlog:
    """Each author has a queue of its own, so that a busy replica holds up no check that another could do."""

    def __init__(self) -> None:
        self.queues: defaultdict[int, deque[Stretch]] = defaultdict(deque)  # by DP rank, the oldest first
        self.nbytes = self.count = 0  # with those that have left their queues, and are not yet `done`

    def add(self, stretch: Stretch) -> None:
        self.queues[stretch.author.rank].append(stretch)
        self.nbytes += stretch.nbytes
        self.count += 1

    def done(self, stretch: Stretch) -> None:
        self.nbytes -= stretch.nbytes
        self.count -= 1

    def shrink_to(self, nbytes: int) -> int:
        """Drops the oldest of the longest queue, and returns how many."""
        before = self.count
        while self.nbytes > nbytes and (longest := max(self.queues.values(), key=len, default=None)):
            self.done(longest.popleft())
        return before - self.count
