"""What the scheduler asks of a step, and what it gets back."""

from array import array
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from samebits.workers.messages import TokenLogprobs
from samebits.workers.scheduling.sequence import Sequence


class Scoring(NamedTuple):
    """Consecutive rows whose logits score prompt tokens."""

    batch_index: int
    first_row: int
    targets: list[int]


class Draft(NamedTuple):
    """Guessed tokens, in the rows that follow a sequence's known ones."""

    batch_index: int
    first_row: int
    tokens: list[int]


class Batch:
    """A run of consecutive positions from each of some sequences. Each position is a row.

    A token is drawn after each sequence's last known row, and then after each row of each draft.
    """

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.sequences: list[Sequence] = []
        self.starts: list[int] = []
        self.ends: list[int] = []  # without drafts
        self.blocks = array("i")  # each sequence's in turn, up to its last row
        self.token_ids: list[int] = []
        # The rows whose tokens the step before is still drawing, and their sequences' places in that step.
        self.awaiting_rows: list[int] = []
        self.awaited_indexes: list[int] = []
        self.scoring: list[Scoring] = []
        self.drafts: list[Draft] = []

    @cached_property
    def drawing(self) -> list[Sequence]:
        """The sequence of each draw."""
        return self.sequences + [self.sequences[d.batch_index] for d in self.drafts for _ in d.tokens]

    @cached_property
    def drawn_positions(self) -> list[int]:
        """The position of the token that each draw gives."""
        ends = self.ends
        return ends + [ends[d.batch_index] + 1 + i for d in self.drafts for i in range(len(d.tokens))]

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

    def add_draft(self, tokens: list[int]) -> None:
        """Go on with the sequence that was added last. It must have the blocks."""
        size, end = self.block_size, self.ends[-1]
        self.drafts.append(Draft(len(self.sequences) - 1, len(self.token_ids), tokens))
        self.token_ids += tokens
        self.blocks += self.sequences[-1].blocks[-(-end // size) : -(-(end + len(tokens)) // size)]

    def _advance(self, sequence: Sequence, end: int) -> None:
        sequence.batch_index = len(self.sequences)
        self.sequences.append(sequence)
        self.starts.append(sequence.computed)
        self.ends.append(end)
        sequence.computed = end


@dataclass(frozen=True)
class Outcome:
    # For each draw. It means nothing in the middle of a prompt, and is negative after a draft's faulty row.
    tokens: list[int]
    logprobs: list[TokenLogprobs | None]
    scores: list[list[TokenLogprobs]]  # for each of the batch's `scoring`
    faulty: list[int]  # the places of sequences whose known rows had a key, value or score that was no number
