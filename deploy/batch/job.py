"""A batch, from its input and what earlier runs left to a finished output. It knows nothing of models."""

import asyncio
import json
import logging
import os
import sqlite3
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from samebits.deploy.batch.json_lines import Json
from samebits.deploy.batch.output import ELSEWHERE, Output, open_output
from samebits.deploy.batch.progress import Progress
from samebits.deploy.batch.records import Origin, answer_line, error_line
from samebits.deploy.batch.requests import BadLine, BatchRequest, read_requests
from samebits.errors import SamebitsError

logger = logging.getLogger(__name__)

Respond = Callable[[str, Json], Awaitable[tuple[int, Json]]]  # from a route and a body, a status and a body

_ERRORS_LOGGED = 20


class Job:
    def __init__(self, source: Path, output: Output, progress: Progress, settings: Json) -> None:
        """Reads both files, and refuses an output that belongs to another batch."""
        self._source, self._output, self._progress, self._settings = source, output, progress, settings
        self.lines = self.answered = self.failed = 0
        self._earlier_fingerprints: set[str | None] = set()
        first_faults = self._take_input()
        self._take_earlier_answers()
        for bad in first_faults:  # only now: they are noise if the whole file is refused
            self._log(bad)

    @property
    def missing(self) -> int:
        return self.lines - self.answered - self.failed

    def _take_input(self) -> list[BadLine]:
        first_faults = []
        for entry in read_requests(self._source):
            self.lines += 1
            if bad := entry if isinstance(entry, BadLine) else self._progress.add(entry):
                self._progress.settle(bad.line, error_line(bad))
                self.failed += 1
                if self.failed <= _ERRORS_LOGGED:
                    first_faults.append(bad)
        return first_faults

    def _take_earlier_answers(self) -> None:
        for stored, span in self._output.stored():
            holds = f"{self._output.path} holds an answer to {stored.custom_id!r}"
            if (found := self._progress.find(stored.custom_id)) is None:
                raise SamebitsError(f"{holds}, and no valid line of {self._source} has that id. {ELSEWHERE}")
            line, digest = found
            if digest != stored.digest:
                raise SamebitsError(
                    f"{holds}, and line {line} of {self._source} has changed since. {ELSEWHERE}"
                )
            if stored.origin.settings != self._settings:
                then, now = json.dumps(stored.origin.settings), json.dumps(self._settings)
                raise SamebitsError(f"{holds} with the settings {then}, and this run has {now}. {ELSEWHERE}")
            self._earlier_fingerprints.add(stored.origin.fingerprint)
            self.answered += self._progress.settle(line, span)

    async def run(self, respond: Respond, fingerprint: str | None, at_once: int) -> None:
        """Answers what is missing. Each answer is in the file as soon as it is whole."""
        for other in self._earlier_fingerprints - {fingerprint}:
            raise SamebitsError(
                f"{self._output.path} holds answers with the fingerprint {other}, and this model has "
                f"{fingerprint}: its weights or its arithmetic are not the same. {ELSEWHERE}"
            )
        self._output.mend()
        origin, requests = Origin(fingerprint, self._settings), self._progress.unsettled()
        interval = 0.1 if sys.stderr.isatty() else 10

        async def work() -> None:
            for request in requests:
                await self._answer(request, respond, origin)
                bar.update()

        with tqdm(
            total=self.lines, initial=self.lines - self.missing, unit="line", mininterval=interval
        ) as bar:
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(min(at_once, self.missing)):
                        workers.create_task(work())
            except* (SamebitsError, sqlite3.Error) as errors:
                raise errors.exceptions[0] from None

    async def _answer(self, request: BatchRequest, respond: Respond, origin: Origin) -> None:
        seed = request.seed(self._settings.get("seed"))
        try:
            status, body = await respond(request.url, request.body | {"seed": seed})
        except Exception as fault:  # or this line would stop every run of the batch
            logger.exception("Line %d met an error of samebits' own.", request.line)
            status, body = 500, {"error": {"message": repr(fault), "type": "server_error", "code": None}}
        if status == 200:
            self._progress.settle(request.line, self._output.append(answer_line(request, origin, seed, body)))
            self.answered += 1
            return
        error = body["error"]
        if status == 503:  # no fault of this line's
            raise SamebitsError(f"{error['message']} Run the same command again to finish the batch.")
        bad = BadLine(request.line, request.custom_id, error["code"] or error["type"], error["message"])
        self._progress.settle(bad.line, error_line(bad, (status, body)))
        self.failed += 1
        if self.failed <= _ERRORS_LOGGED:
            with tqdm.external_write_mode(sys.stderr):
                self._log(bad)

    def finish(self) -> None:
        """Leaves one line for each of the input's, in its order."""
        assert not self.missing
        self._output.replace(
            outcome
            if isinstance(outcome, bytes)
            else self._output.read(outcome).removeprefix(b"\xef\xbb\xbf").strip() + b"\n"
            for outcome in self._progress.outcomes()
        )

    def _log(self, bad: BadLine) -> None:
        logger.error("%s, line %d: %s", self._source, bad.line, bad.message)


@contextmanager
def open_job(source: Path, target: Path, settings: Json) -> Iterator[Job]:
    with suppress(OSError):
        if os.path.realpath(source) == os.path.realpath(target) or source.samefile(target):
            raise SamebitsError(f"The input and the output are the same file, {source}. Name another output.")
    try:
        with open_output(target) as output, closing(Progress()) as progress:
            yield Job(source, output, progress, settings)
    except sqlite3.Error as error:
        raise SamebitsError(
            f"The batch's scratch file failed: {error}. Point TMPDIR at a disk with room."
        ) from None
