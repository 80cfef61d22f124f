"""`samebits diff`: pairing the answers of two files."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from samebits.cluster.receipts.receipt import Receipt
from samebits.deploy.batch.json_lines import read_objects
from samebits.deploy.replay.causes import Side, compare
from samebits.deploy.replay.differences import shown
from samebits.deploy.replay.reading import NO_RECEIPT, Entry, Line, read_line
from samebits.deploy.replay.report import Finding, Words, report
from samebits.deploy.replay.scratch import Table, open_scratch
from samebits.deploy.replay.verdicts import Verdict, mismatch, unchecked

_WORDS = Words(
    {"mismatch": "different", "cannot check": "cannot tell"}, "{} equal, {} different, {} unknown."
)


class _Answer(NamedTuple):
    position: int  # among the file's answers
    place: str
    line: int
    choice: int
    custom_id: str | None
    content: Side | Verdict


class _File:
    def __init__(self, path: Path, database: sqlite3.Connection, name: str) -> None:
        self.path = path
        self.answers: Table[_Answer] = Table(database, name)
        self._positions: Table[int] = Table(database, f"{name}_by_id")
        self.has_ids = False
        self.first_gap: int | None = None  # the first line that may hide any number of answers
        self._first_without_id: int | None = None
        count = 0
        for number, found in read_objects(path, "A file of answers", "answer"):
            line = read_line(number, found)
            self.has_ids |= line.custom_id is not None
            for choice, entry in enumerate(line.entries):
                content = _side(line, entry)
                if isinstance(content, Verdict) and not line.response:
                    self.first_gap = self.first_gap or number
                if line.custom_id is None:
                    self._first_without_id = self._first_without_id or number
                elif not self._positions.add([line.custom_id, choice], count):
                    content = unchecked(f"An earlier line has the `custom_id` {shown(line.custom_id)}.")
                self.answers.add(count, _Answer(count, entry.place, number, choice, line.custom_id, content))
                count += 1

    def partner(self, answer: _Answer, by_id: bool) -> _Answer | None:
        position = self._positions.get([answer.custom_id, answer.choice]) if by_id else answer.position
        return self.answers.get(position)

    def is_partner(self, own: _Answer, other: _Answer, by_id: bool) -> bool:
        """Not if `own` repeats an earlier line's id."""
        return not by_id or self._positions.get([other.custom_id, other.choice]) == own.position

    def lacks(self, answer: _Answer, by_id: bool) -> Verdict:
        """It has no partner for `answer`, unless a line that could not be read is one."""
        hiding = self._first_without_id if by_id else self.first_gap
        if by_id and (first := self.partner(answer._replace(choice=0), True)):
            hiding = first.line if isinstance(first.content, Verdict) else None
        if hiding:
            return unchecked(f"{self.path} has no such answer, unless it is on line {hiding}.")
        return mismatch(f"{self.path} has no such answer.")


def diff(first: Path, second: Path) -> int:
    return report(_findings(first, second), _WORDS)


def _findings(first: Path, second: Path) -> Iterator[Finding]:
    with open_scratch() as database:
        a, b = _File(first, database, "a"), _File(second, database, "b")
        by_id = a.has_ids and b.has_ids
        for own, other in ((a, b), (b, a)):
            for answer in own.answers:
                content = answer.content
                if by_id and answer.custom_id is None and isinstance(content, Side):
                    content = unchecked("It has no `custom_id`, and the other lines are paired by theirs.")
                partner = other.partner(answer, by_id)
                place = answer.place + (f" ({shown(answer.custom_id)})" if answer.custom_id else "")
                if own is b and partner and own.is_partner(answer, partner, by_id):
                    continue  # the pair has been judged
                if isinstance(content, Verdict):
                    verdict = content
                elif partner is None:
                    verdict = other.lacks(answer, by_id)
                else:
                    place += f", and {other.path}, {partner.place}"
                    shifted = not by_id and (_after_gap(own, answer) or _after_gap(other, partner))
                    verdict = _judge(content, partner.content, shifted)
                yield Finding(own.path, place, answer.line, answer.choice, answer.custom_id, verdict)


def _judge(own: Side, other: Side | Verdict, shifted: bool) -> Verdict:
    if isinstance(other, Verdict):
        return unchecked(f"In B: {other.reason}")
    if (verdict := compare(own, other)).kind == "mismatch" and shifted:
        return unchecked(f"After a line without an answer, the two may not be a pair. {verdict.reason}")
    return verdict


def _after_gap(file: _File, answer: _Answer) -> bool:
    return file.first_gap is not None and file.first_gap < answer.line


def _side(line: Line, entry: Entry) -> Side | Verdict:
    if isinstance(receipt := entry.content, Receipt):
        names = " then ".join(span.fingerprint for span in receipt.weight_spans)
        return Side(receipt, entry.choice, names, line.stamp)
    if receipt != NO_RECEIPT:
        return receipt
    return Side(None, entry.choice, line.response.get("system_fingerprint"), line.stamp)
