"""What the scheduler asks of a step, and what it gets back."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

from samebits.workers.messages import TokenLogprobs
from samebits.workers.scheduling.sequence import Sequence


class Scoring(NamedTuple):
    """Consecutive rows whose logits score prompt tokens."""

    batch_index: int
    first_row: int
    targets: list[int]


class Batch:
    """A run of consecutive positions from each of some sequences. Each position is a row."""

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.sequences: list[Sequence] = []
        self.starts: list[int] = []
        self.ends: list[int] = []
        self.blocks = array("i")  # each sequence's in turn, up to its end
        self.token_ids: list[int] = []
        # The rows whose tokens the step before is still drawing, and their sequences' places in that step.
        self.awaiting_rows: list[int] = []
        self.awaited_indexes: list[int] = []
        self.scoring: list[Scoring] = []

    def add_awaited(self, sequence: Sequence) -> None:
        """Add the position of a token that has not reached the host yet."""
        self.awaiting_rows.append(len(self.token_ids))
        self.awaited_indexes.append(sequence.batch_index)
        self.token_ids.append(0)
        self.blocks += sequence.blocks
        self._advance(sequence, sequence.computed + 1)

    def add_known(self, sequence: Sequence, budget: int) -> None:
        """Add the positions of known tokens, until the batch has `budget` rows."""
        start, row = sequence.computed, len(self.token_ids)
        end = min(len(sequence.tokens), start + budget - row)
        first, last = sequence.scored, min(end, sequence.prompt_length - 1)
        if first < last:
            targets = sequence.tokens[first + 1 : last + 1]
            self.scoring.append(Scoring(len(self.sequences), row + first - start, targets))
            sequence.scored = last
        self.token_ids += sequence.tokens[start:end]
        self.blocks += sequence.blocks[: -(-end // self.block_size)]
        self._advance(sequence, end)

    def _advance(self, sequence: Sequence, end: int) -> None:
        sequence.batch_index = len(self.sequences)
        self.sequences.append(sequence)
        self.starts.append(sequence.computed)
        self.ends.append(end)
        sequence.computed = end


@dataclass(frozen=True)
class Outcome:
    # For each sequence, the token drawn after its last row. It means nothing in the middle of a prompt.
    tokens: list[int]
    logprobs: list[TokenLogprobs | None]
    scores: list[list[TokenLogprobs]]  # for each of the batch's `scoring`
    faulty: list[int]  # the places of sequences with a key, value or score that was not a number
