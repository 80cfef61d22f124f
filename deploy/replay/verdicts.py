"""What replay can find out about a receipt."""

from collections.abc import Iterable
from typing import Literal, NamedTuple


class Verdict(NamedTuple):
    kind: Literal["match", "mismatch", "cannot check"]
    reason: str = ""


MATCH = Verdict("match")


def mismatch(reason: str) -> Verdict:
    return Verdict("mismatch", reason)


def unchecked(reason: str) -> Verdict:
    return Verdict("cannot check", reason)


def damaged(cause: str) -> Verdict:
    return unchecked(f"The receipt is damaged: {cause}")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The first mismatch, or else the first that could not be checked."""
    return min(verdicts, key=lambda verdict: ("mismatch", "cannot check", "match").index(verdict.kind))
