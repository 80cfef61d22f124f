"""What replay or diff found, for a reader and for a program."""

import json
import logging
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TextIO

from tqdm import tqdm

from samebits.deploy.replay.verdicts import Verdict
from samebits.errors import SamebitsError

logger = logging.getLogger(__name__)

FORMAT = 1
_MOST_NOTES = 100  # a note may quote the file, so there could be one for each line


class Finding(NamedTuple):
    path: Path
    place: str
    line: int
    choice: int | None
    custom_id: str | None
    verdict: Verdict


class Words(NamedTuple):
    """How a command names each kind of verdict."""

    kinds: dict[str, str]
    summary: str  # with places for the three counts


def report(findings: Iterable[Finding], words: Words, file: TextIO | None = None) -> int:
    """0 if all match, 1 if any does not, and otherwise 2. No failure of our own may pass for a 1."""
    counts: Counter[str] = Counter()
    notes: Counter[str] = Counter()
    failure: str | None = "It was interrupted."
    written = _JsonReport(file)
    try:
        for finding in findings:
            kind, reason, its_notes = finding.verdict
            counts[kind] += 1
            notes.update({note for note in its_notes if note in notes or len(notes) < _MOST_NOTES})
            if kind != "match":
                _say(f"{finding.path}, {finding.place}: {words.kinds[kind]}. {reason}", sys.stdout)
                written.add(finding)
        failure = None
    except SamebitsError as error:
        failure = str(error)
        _say(f"samebits: error: {error}", sys.stderr)
    except Exception as error:
        failure = repr(error)
        logger.exception("It met an error of samebits' own.")
    finally:
        status = 1 if counts["mismatch"] else 2 if failure or counts.keys() != {"match"} else 0
        written.finish(counts, notes, failure, status)
    if failure is None:
        for note, count in sorted(notes.items()):
            _say(f"Not checked in {count} {'answer' if count == 1 else 'answers'}: {note}.", sys.stderr)
        print(words.summary.format(counts["match"], counts["mismatch"], counts["cannot check"]))
    return status


def _say(line: str, stream: TextIO) -> None:
    """A message may quote a file, whose control characters must not reach the terminal."""
    line = "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)
    encoding = stream.encoding or "utf-8"
    tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), stream)


class _JsonReport:
    """One object, written as the findings come."""

    def __init__(self, file: TextIO | None) -> None:
        self._file, self._separator = file, "\n"
        self._write(f'{{"samebits_report": {FORMAT}, "findings": [')

    def add(self, finding: Finding) -> None:
        path, _, line, choice, custom_id, (kind, reason, _) = finding
        fields = {"file": str(path), "line": line, "choice": choice, "custom_id": custom_id}
        self._write(self._separator + json.dumps(fields | {"verdict": kind, "reason": reason}))
        self._separator = ",\n"

    def finish(self, counts: Counter[str], notes: Counter[str], failure: str | None, status: int) -> None:
        rest = {
            "matched": counts["match"],
            "differed": counts["mismatch"],
            "unchecked": counts["cannot check"],
            "not_checked": [{"what": note, "answers": count} for note, count in sorted(notes.items())],
            "error": failure,
            "exit_status": status,
        }
        self._write(f"\n], {json.dumps(rest)[1:]}\n")

    def _write(self, text: str) -> None:
        try:
            if self._file:
                print(text, end="", file=self._file, flush=True)
        except OSError as error:
            raise SamebitsError(f"Cannot write {self._file and self._file.name}: {error.strerror}.") from None


@contextmanager
def open_report(path: Path | None, inputs: Iterable[Path | None]) -> Iterator[TextIO | None]:
    if path is None:
        yield None
        return
    for each in filter(None, inputs):
        with suppress(OSError):
            if os.path.realpath(each) == os.path.realpath(path) or each.samefile(path):
                raise SamebitsError(f"The report would replace {each}. Give --json another file.")
    try:
        file = path.open("w", encoding="utf-8")
    except OSError as error:
        raise SamebitsError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        yield file
    finally:
        with suppress(OSError):  # every write was flushed, and has reported its own failure
            file.close()
