"""Whose turn it is to run, and who gives way.

Turns go by priority, and then first come, first served. But a parent request runs only its *share* of
sequences before later ones have had theirs, so that one with `n=512` holds up nobody. Equal turns for all
would be worse: they would run one sample of many prompts, which share nothing.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, groupby
from operator import attrgetter

from samebits.workers.scheduling.sequence import Sequence

# A priority, then how many whole shares the parent has besides. The lower goes first.
Standing = tuple[int, int]

_SHARES_IN_A_STEP = 8
_ORDER = attrgetter("priority", "arrival")


@dataclass(eq=False, slots=True)
class Parent:
    """The sequences that one request of a client gave rise to."""

    priority: int
    arrival: int
    running: int = 0
    waiting: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)


class WaitingQueue:
    """Holds the sequences that wait, by id, and counts those that run."""

    def __init__(self, max_sequences: int) -> None:
        self._share = max(max_sequences // _SHARES_IN_A_STEP, 1)
        self._sequences: dict[int, Sequence] = {}
        self._parents: dict[tuple[int, int], Parent] = {}
        self._queued: list[Parent] = []  # those that have a waiting sequence, in order
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[int]:
        return iter(self._sequences)

    def get(self, request_id: int) -> Sequence | None:
        return self._sequences.get(request_id)

    def parent(self, sequence: Sequence) -> Parent:
        return self._parents[sequence.parent]

    def add(self, sequence: Sequence) -> None:
        if sequence.parent not in self._parents:
            self._parents[sequence.parent] = Parent(sequence.priority, next(self._arrivals))
        parent = self.parent(sequence)
        if not parent.waiting:
            insort(self._queued, parent, key=_ORDER)
        parent.waiting[sequence.id] = self._sequences[sequence.id] = sequence

    def started(self, sequence: Sequence) -> None:
        self.parent(sequence).running += 1
        self._remove(sequence)

    def preempted(self, sequence: Sequence) -> None:
        self.add(sequence)
        self.parent(sequence).running -= 1
        self.parent(sequence).waiting.move_to_end(sequence.id, last=False)

    def finished(self, sequence: Sequence) -> None:
        parent = self.parent(sequence)
        if sequence.id in parent.waiting:
            self._remove(sequence)
        else:
            parent.running -= 1
        if not (parent.running or parent.waiting):
            del self._parents[sequence.parent]

    def standing(self, sequence: Sequence, leaving: int = 0) -> Standing:
        """Of a running sequence, once so many of its siblings have left."""
        parent = self.parent(sequence)
        return parent.priority, (parent.running - leaving - 1) // self._share

    def turns(self, has_enough: Callable[[Parent], bool]) -> Iterator[tuple[Sequence, Standing]]:
        """Each waiting sequence, as if all before it had started. The queue must not change meanwhile."""
        for priority, parents in groupby(self._queued, attrgetter("priority")):
            entries: Iterator[tuple[Parent, Iterator[tuple[int, Sequence]]]]
            entries = ((each, enumerate(each.waiting.values(), each.running)) for each in parents)
            for shares in count():
                unfinished = []
                for parent, sequences in entries:
                    if parent.running // self._share > shares:
                        unfinished.append((parent, sequences))
                        continue
                    for place, sequence in sequences:
                        if has_enough(parent):
                            break
                        yield sequence, (priority, shares)
                        if (place + 1) % self._share == 0:
                            unfinished.append((parent, sequences))
                            break
                if not unfinished:
                    break
                entries = iter(unfinished)

    def _remove(self, sequence: Sequence) -> None:
        parent = self.parent(sequence)
        del parent.waiting[sequence.id], self._sequences[sequence.id]
        if not parent.waiting:
            del self._queued[bisect_left(self._queued, _ORDER(parent), key=_ORDER)]
