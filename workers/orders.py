"""What a rank can be told to do: by the front, if it leads its replica, and otherwise by its leader."""

from dataclasses import dataclass

from samebits.workers.messages import Checkpoint, Request
from samebits.workers.sleep_levels import Part


@dataclass(frozen=True, slots=True)
class Add:
    request: Request


@dataclass(frozen=True, slots=True)
class Abort:
    id: int


@dataclass(frozen=True, slots=True)
class GrammarReady:
    """The leader has compiled this request's grammar, so every rank queues it in the same step."""

    id: int


@dataclass(frozen=True, slots=True)
class GrammarSlow:
    """This request's masks hold up the others. It sits out every step until a `MaskReady`."""

    id: int


@dataclass(frozen=True, slots=True)
class MaskReady:
    """The leader has the mask for this slow request's next token."""

    id: int
    still_slow: bool


@dataclass(frozen=True, slots=True)
class ResetCache:
    """Drop the prefix cache."""


@dataclass(frozen=True, slots=True)
class SelfCheck:
    """Digest the weights in memory, between steps. Like a request, it ends in an update or is aborted.

    The update's error is what was found wrong.
    """

    id: int
    self_test: bool  # whether to run that too


@dataclass(frozen=True, slots=True)
class StageWeights:
    """Read and check new weights, and write none yet."""

    checkpoint: Checkpoint


@dataclass(frozen=True, slots=True)
class CommitWeights:
    """Write the weights that were staged last."""


@dataclass(frozen=True, slots=True)
class Release:
    """Give up the device's memory for these parts, and hold all others."""

    parts: tuple[Part, ...]


# Each comes in the place of a step, and gets a report.
WeightOrder = StageWeights | CommitWeights | Release
Refusable = StageWeights | Release
Order = Add | Abort | GrammarReady | GrammarSlow | MaskReady | ResetCache | SelfCheck | WeightOrder
