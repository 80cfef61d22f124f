"""`samebits replay`: a line for each receipt that fails, a summary, and an exit status."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from samebits.cluster.options.combined import Options
from samebits.cluster.receipts.receipt import Receipt, why_no_receipts
from samebits.cluster.requests.answer import Answer
from samebits.cluster.text.pretrained import has_tokenizer
from samebits.deploy.offline.llm import open_host
from samebits.deploy.replay import verification
from samebits.deploy.replay.reading import read_entries
from samebits.deploy.replay.verdicts import MATCH, Verdict
from samebits.errors import SamebitsError
from samebits.workers.models.description import describe_model

logger = logging.getLogger(__name__)

_AT_ONCE = 1024  # receipts whose logprobs are held
_SHORTEST_CONTEXT = 256


def replay(options: Options, path: Path) -> int:
    """0 if all match, 1 if any does not, and otherwise 2. No failure of replay's own may pass for a 1."""
    counts: Counter[str] = Counter()
    try:
        for place, verdict in _verdicts(options, path):
            counts[verdict.kind] += 1
            if verdict != MATCH:
                line = f"{path}, {place}: {verdict.kind}. {verdict.reason}"
                tqdm.write(line.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    except SamebitsError as error:
        print(f"samebits: error: {error}", file=sys.stderr)
    except Exception:
        logger.exception("Replay met an error of samebits' own.")
    else:
        print(
            f"{counts['match']} matched, {counts['mismatch']} differed, {counts['cannot check']} unchecked."
        )
        if counts.keys() == {"match"}:
            return 0
    return 1 if counts["mismatch"] else 2


def _verdicts(options: Options, path: Path) -> Iterator[tuple[str, Verdict]]:
    """The file is read before the model loads. The logprobs mode is an engine's, so each mode gets one."""
    if not options.engine.invariant:
        raise SamebitsError("Replay needs invariance. Leave out --no-invariant and VLLM_BATCH_INVARIANT=0.")
    by_mode: dict[str, list[tuple[str, Receipt]]] = {}
    for place, content in list(read_entries(path)):  # a fault of the whole file comes after its last line
        if isinstance(content, Verdict):
            yield place, content
        else:
            by_mode.setdefault(content.logprobs_mode, []).append((place, content))
    for entries in by_mode.values():
        places, receipts = zip(*entries, strict=True)
        yield from zip(places, _recompute(options, list(receipts)), strict=True)


def _recompute(options: Options, receipts: list[Receipt]) -> Iterator[Verdict]:
    with (
        closing(open_host(_fitted(options, receipts))) as host,
        tqdm(total=len(receipts), unit="receipt", leave=False, disable=None) as progress,
    ):
        info, tokenizer = host.info, host.intake.tokenizer
        if why := why_no_receipts(info):
            raise SamebitsError(f"{why} Leave that flag out.")
        for start in range(0, len(receipts), _AT_ONCE):
            some = receipts[start : start + _AT_ONCE]
            begun = [
                verification.begin(start + i, receipt, info, tokenizer) for i, receipt in enumerate(some)
            ]
            answers = [each for each in begun if isinstance(each, Answer)]
            progress.update(len(some) - len(answers))
            host.run(answers, progress.update)
            for receipt, each in zip(some, begun, strict=True):
                yield verification.judge(receipt, each, info, tokenizer) if isinstance(each, Answer) else each


def _fitted(options: Options, receipts: list[Receipt]) -> Options:
    """In the receipts' mode, with a context that holds the longest, and a tokenizer if the model has one."""
    model = describe_model(options.engine)
    longest = min(max(_SHORTEST_CONTEXT, *map(verification.length, receipts)), model.spec.max_positions)
    no_text = options.front.skip_tokenizer_init or not has_tokenizer(model.folder)
    return options._replace(
        engine=replace(
            options.engine,
            revision=model.commit,
            logprobs_mode=receipts[0].logprobs_mode,
            max_model_len=options.engine.max_model_len or longest,
        ),
        front=replace(options.front, skip_tokenizer_init=no_text),
    )
