"""Running a file's receipts through the model, a few lines at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from samebits.cluster.receipts.receipt import Receipt
from samebits.cluster.requests.answer import Answer
from samebits.deploy.offline.llm import Host
from samebits.deploy.replay import verification
from samebits.deploy.replay.reading import Line
from samebits.deploy.replay.scratch import Table
from samebits.deploy.replay.verdicts import Verdict, worst
from samebits.workers.messages import Update

_Key = tuple[int, int, int]  # the numbers of a line, of an entry of it and of a span of that


class Recomputed(NamedTuple):
    verdict: Verdict
    update: Update | None = None  # all that the model gave, if that matches the receipt


def recompute(
    host: Host,
    lines: Table[Line],
    weights: Sequence[Path],
    earlier: Table[Recomputed],
    at_once: int,
    one_checked: Callable[[], object],
) -> Iterator[tuple[Line, list[Recomputed]]]:
    """Each version of the weights is loaded once, and checks the spans that name it."""
    fingerprints: list[str | None] = []
    ids = count()
    for version, folder in enumerate([None, *weights]):
        if folder is not None:
            host.update_weights(folder)
        fresh = host.info.fingerprint not in fingerprints
        fingerprints.append(host.info.fingerprint)
        for some in _groups(lines, at_once):
            found = _check_spans(host, some, ids, one_checked) if fresh else {}
            if version < len(weights):
                for key, each in found.items():
                    earlier.add(key, each)
            else:
                for line in some:
                    yield line, list(_of_entries(line, found, earlier, fingerprints))


def _groups(lines: Iterable[Line], at_once: int) -> Iterator[list[Line]]:
    group: list[Line] = []
    answers = 0
    for line in lines:
        group.append(line)
        if (answers := answers + len(line.entries)) >= at_once:
            yield group
            group, answers = [], 0
    if group:
        yield group


def _check_spans(
    host: Host, lines: list[Line], ids: Iterator[int], one_checked: Callable[[], object]
) -> dict[_Key, Recomputed]:
    """Those of the weights that the host has now."""
    info, tokenizer = host.info, host.intake.tokenizer
    spans = {
        (line.number, index, number): (entry.content, span)
        for line in lines
        for index, entry in enumerate(line.entries)
        if isinstance(entry.content, Receipt)
        for number, span in enumerate(entry.content.weight_spans)
        if span.fingerprint == info.fingerprint
    }
    begun = {key: verification.begin(next(ids), *each, info, tokenizer) for key, each in spans.items()}
    host.run([each for each in begun.values() if isinstance(each, Answer)], one_checked)
    return {
        key: Recomputed(verification.judge(*spans[key], each, info, tokenizer), _update(each))
        if isinstance(each, Answer)
        else Recomputed(each)
        for key, each in begun.items()
    }


def _update(answer: Answer) -> Update:
    tokens, scores = list(answer.token_ids), list(answer.prompt_logprobs)
    return Update(0, tokens, list(answer.logprobs), scores, finish_reason=answer.finish_reason)


def _of_entries(
    line: Line, found: dict[_Key, Recomputed], earlier: Table[Recomputed], fingerprints: list[str | None]
) -> Iterator[Recomputed]:
    for index, (_, receipt, _) in enumerate(line.entries):
        if isinstance(receipt, Verdict):
            yield Recomputed(receipt)
            continue
        parts = [
            found.get((line.number, index, number))
            or earlier.get((line.number, index, number))
            or Recomputed(verification.other_weights(receipt, span, fingerprints))
            for number, span in enumerate(receipt.weight_spans)
        ]
        verdict = worst(part.verdict for part in parts)
        updates = [part.update for part in parts if part.update]
        yield Recomputed(verdict, _joined(updates) if verdict.kind == "match" else None)


def _joined(updates: list[Update]) -> Update:
    return Update(
        0,
        [token for each in updates for token in each.token_ids],
        [entry for each in updates for entry in each.logprobs or ()],
        updates[0].prompt_logprobs,
        finish_reason=updates[-1].finish_reason,
    )
