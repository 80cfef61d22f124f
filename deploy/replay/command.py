"""`samebits replay`: a line for each answer that fails, a summary, and an exit status."""

import sqlite3
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from samebits.cluster.options.combined import Options
from samebits.cluster.receipts.receipt import Receipt, why_no_receipts
from samebits.cluster.receipts.source import Source
from samebits.cluster.text.pretrained import has_tokenizer
from samebits.deploy.batch.json_lines import read_objects
from samebits.deploy.offline.llm import open_host
from samebits.deploy.replay import verification
from samebits.deploy.replay.batch_input import BatchInput
from samebits.deploy.replay.lines import LineChecker, parsers_of
from samebits.deploy.replay.reading import Entry, Line, read_line, unknown_version
from samebits.deploy.replay.recomputing import Recomputed, recompute
from samebits.deploy.replay.report import Finding, Words, open_report, report
from samebits.deploy.replay.scratch import Table, open_scratch
from samebits.deploy.replay.verdicts import Verdict, damaged
from samebits.errors import SamebitsError
from samebits.kernels import arithmetic
from samebits.workers.messages import LogprobsMode
from samebits.workers.models.description import describe_model

_SHORTEST_CONTEXT = 256
_WORDS = Words(
    {"mismatch": "mismatch", "cannot check": "cannot check"}, "{} matched, {} differed, {} unchecked."
)


@dataclass
class _Run:
    """What one engine must be started with. The logprobs mode is an engine's, so each mode gets one."""

    mode: LogprobsMode
    parsers: Source
    longest: int = _SHORTEST_CONTEXT
    spans: int = 0


def replay(
    options: Options,
    path: Path,
    weights: Sequence[Path] = (),
    requests: Path | None = None,
    report_path: Path | None = None,
) -> int:
    with open_report(report_path, [path, requests]) as file:
        return report(_findings(options, path, weights, requests), _WORDS, file)


def _findings(
    options: Options, path: Path, weights: Sequence[Path], requests: Path | None
) -> Iterator[Finding]:
    """Both files are read before the model loads, since a fault of a whole file shows after its last line."""
    if not options.engine.invariant:
        raise SamebitsError("Replay needs invariance. Leave out --no-invariant and VLLM_BATCH_INVARIANT=0.")
    for folder in weights:
        if not folder.expanduser().is_dir():
            raise SamebitsError(f"{folder} is not a folder. Give --weights the folders of checkpoints.")
    with open_scratch() as database:
        batch = BatchInput(requests, database) if requests else None
        without_receipts: Table[Line] = Table(database, "without_receipts")
        runs: dict[LogprobsMode, tuple[_Run, Table[Line]]] = {}
        for number, found in read_objects(path, "A file of receipts", "receipt"):
            line = _replayable(read_line(number, found))
            if batch:
                batch.note_answer(line)
            if line.receipts:
                _add_to_its_run(line, runs, database, options)
            else:
                without_receipts.add(number, line)
        for line in without_receipts:
            yield from _of_line(
                path, line, [each for _, each, _ in line.entries if isinstance(each, Verdict)]
            )
        if batch:
            for number, custom_id, verdict in batch.unanswered():
                yield Finding(batch.path, f"line {number}", number, None, custom_id, verdict)
        earlier: Table[Recomputed] = Table(database, "spans")
        for run, lines in runs.values():
            for line, verdicts in _check(options, run, lines, weights, earlier, batch):
                yield from _of_line(path, line, verdicts)


def _replayable(line: Line) -> Line:
    """With a verdict in the place of each receipt that no engine of this release could take."""

    def vetted(entry: Entry) -> Entry:
        if not isinstance(receipt := entry.content, Receipt):
            return entry
        if receipt.arithmetic != arithmetic.VERSION:
            needed, own = receipt.arithmetic, arithmetic.VERSION
            cause = f"it needs arithmetic {needed}, and this release has arithmetic {own}"
            return entry._replace(content=unknown_version(cause))
        if receipt.logprobs_mode != first.logprobs_mode:
            return entry._replace(content=damaged("its `logprobs_mode` is not that of the first choice."))
        return entry

    if not line.receipts:
        return line
    first = line.receipts[0]
    return replace(line, entries=list(map(vetted, line.entries)))


def _add_to_its_run(
    line: Line,
    runs: dict[LogprobsMode, tuple[_Run, Table[Line]]],
    database: sqlite3.Connection,
    options: Options,
) -> None:
    receipts, front = line.receipts, options.front
    if (mode := receipts[0].logprobs_mode) not in runs:
        parsers = parsers_of(line, receipts[0], front.reasoning_parser, front.tool_call_parser)
        runs[mode] = _Run(mode, parsers if isinstance(parsers, Source) else Source()), Table(database, mode)
    run, lines = runs[mode]
    run.longest = max(run.longest, *map(verification.length, receipts))
    run.spans += sum(len(receipt.weight_spans) for receipt in receipts)
    lines.add(line.number, line)


def _check(
    options: Options,
    run: _Run,
    lines: Table[Line],
    weights: Sequence[Path],
    earlier: Table[Recomputed],
    batch: BatchInput | None,
) -> Iterator[tuple[Line, list[Verdict]]]:
    at_once = options.engine.max_num_seqs * options.engine.data_parallel_size
    waits = {} if sys.stderr.isatty() else {"mininterval": 10, "delay": 10}  # a log gets few lines
    with (
        closing(open_host(_fitted(options, run))) as host,
        tqdm(total=run.spans, unit="answer", leave=False, **waits) as progress,
    ):
        if why := why_no_receipts(host.info):
            raise SamebitsError(f"{why} Leave that flag out.")
        checker = LineChecker(host, options, batch)
        for line, found in recompute(host, lines, weights, earlier, at_once, progress.update):
            yield line, checker.check(line, found)


def _of_line(path: Path, line: Line, verdicts: list[Verdict]) -> Iterator[Finding]:
    for index, (entry, verdict) in enumerate(zip(line.entries, verdicts, strict=True)):
        yield Finding(
            path, entry.place, line.number, index if line.response else None, line.custom_id, verdict
        )


def _fitted(options: Options, run: _Run) -> Options:
    """In the receipts' mode, with a context that holds the longest, and a tokenizer if the model has one."""
    model = describe_model(options.engine)
    no_text = options.front.skip_tokenizer_init or not has_tokenizer(model.tokenizer_folder)
    return options._replace(
        engine=replace(
            options.engine,
            revision=model.commit,
            logprobs_mode=run.mode,
            max_model_len=options.engine.max_model_len or min(run.longest, model.spec.max_positions),
        ),
        front=replace(
            options.front,
            skip_tokenizer_init=no_text,
            max_logprobs=-1,
            reasoning_parser=run.parsers.reasoning_parser,
            tool_call_parser=run.parsers.tool_call_parser,
        ),
    )
