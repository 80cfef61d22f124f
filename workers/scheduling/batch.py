"""What the scheduler asks of a step, and what it gets back."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from samebits.workers.messages import TokenLogprobs
from samebits.workers.scheduling.sequence import Sequence

# What is reported of a draw. Bytes are for `Update.packed_logprobs`.
Reported = TokenLogprobs | bytes | None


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

    def __init__(self, block_size: int, awaiting: Iterable[Sequence] = ()) -> None:
        """The first rows go to `awaiting`: sequences whose next token the step before is still drawing."""
        self.block_size = block_size
        self.sequences = sequences = list(awaiting)
        self.awaited_indexes = [sequence.batch_index for sequence in sequences]  # their places in that step
        self.starts = [sequence.computed for sequence in sequences]
        self.ends = [start + 1 for start in self.starts]  # without drafts
        # Each sequence's in turn, up to its last row.
        self.blocks = array("i", b"".join([sequence.blocks for sequence in sequences]))
        self.token_ids = [0] * len(sequences)
        for index, sequence in enumerate(sequences):
            sequence.batch_index = index
            sequence.computed += 1
        self.scoring: list[Scoring] = []
        self.drafts: list[Draft] = []
        self.copies: list[tuple[int, int]] = []  # blocks to copy first, each with its target
        # For a model with several kinds of layer: `blocks` of the other groups, and each sequence's state.
        self.more_blocks: list[array[int]] = []
        self.states: list[tuple[list[int], int, int]] = []  # as in StateLayout

    @cached_property
    def drawing(self) -> list[Sequence]:
        """The sequence of each draw."""
        return self.sequences + [self.sequences[d.batch_index] for d in self.drafts for _ in d.tokens]

    @cached_property
    def drawn_positions(self) -> list[int]:
        """The position of the token that each draw gives."""
        ends = self.ends
        return ends + [ends[d.batch_index] + 1 + i for d in self.drafts for i in range(len(d.tokens))]

    @cached_property
    def ends_with_drafts(self) -> list[int]:
        ends = self.ends.copy()
        for draft in self.drafts:
            ends[draft.batch_index] += len(draft.tokens)
        return ends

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
        sequence.batch_index, sequence.computed = len(self.sequences), end
        self.sequences.append(sequence)
        self.starts.append(start)
        self.ends.append(end)

    def add_draft(self, tokens: list[int]) -> None:
        """Go on with the sequence that was added last. It must have the blocks."""
        size, end = self.block_size, self.ends[-1]
        self.drafts.append(Draft(len(self.sequences) - 1, len(self.token_ids), tokens))
        self.token_ids += tokens
        self.blocks += self.sequences[-1].blocks[-(-end // size) : -(-(end + len(tokens)) // size)]


@dataclass(frozen=True)
class Outcome:
    # For each draw. It means nothing in the middle of a prompt, and is negative after a draft's faulty row.
    tokens: list[int]
    logprobs: list[Reported]
    scores: list[list[TokenLogprobs]]  # for each of the batch's `scoring`
    faulty: list[int]  # the places of sequences whose known rows had a key, value or score that was no number
