"""What replay or diff can find out about an answer."""

from collections.abc import Iterable
from typing import Literal, NamedTuple


class Verdict(NamedTuple):
    kind: Literal["match", "mismatch", "cannot check"]
    reason: str = ""
    notes: tuple[str, ...] = ()  # each names a part of a match that was not checked, and why


MATCH = Verdict("match")


def match_but(*notes: str) -> Verdict:
    return Verdict("match", notes=notes)


def mismatch(reason: str) -> Verdict:
    return Verdict("mismatch", reason)


def unchecked(reason: str) -> Verdict:
    return Verdict("cannot check", reason)


def damaged(cause: str) -> Verdict:
    return unchecked(f"The receipt is damaged: {cause}")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The first mismatch, or else the first that could not be checked, or else a match with every note."""
    listed = list(verdicts)
    first = min(listed, key=lambda verdict: ("mismatch", "cannot check", "match").index(verdict.kind))
    return match_but(*(note for each in listed for note in each.notes)) if first.kind == "match" else first
