"""`samebits replay`: a line for each receipt that fails, a summary, and an exit status."""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count
from pathlib import Path

from tqdm import tqdm

from samebits.cluster.options.combined import Options
from samebits.cluster.receipts.receipt import Receipt, Span, why_no_receipts
from samebits.cluster.requests.answer import Answer
from samebits.cluster.text.pretrained import has_tokenizer
from samebits.deploy.offline.llm import Host, open_host
from samebits.deploy.replay import verification
from samebits.deploy.replay.reading import read_entries
from samebits.deploy.replay.verdicts import MATCH, Verdict, worst
from samebits.errors import SamebitsError
from samebits.workers.models.description import describe_model

logger = logging.getLogger(__name__)

_AT_ONCE = 1024  # receipts whose logprobs are held
_SHORTEST_CONTEXT = 256


def replay(options: Options, path: Path, weights: Sequence[Path] = ()) -> int:
    """0 if all match, 1 if any does not, and otherwise 2. No failure of replay's own may pass for a 1."""
    counts: Counter[str] = Counter()
    try:
        for place, verdict in _verdicts(options, path, weights):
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


def _verdicts(options: Options, path: Path, weights: Sequence[Path]) -> Iterator[tuple[str, Verdict]]:
    """The file is read before the model loads. The logprobs mode is an engine's, so each mode gets one."""
    if not options.engine.invariant:
        raise SamebitsError("Replay needs invariance. Leave out --no-invariant and VLLM_BATCH_INVARIANT=0.")
    for folder in weights:
        if not folder.expanduser().is_dir():
            raise SamebitsError(f"{folder} is not a folder. Give --weights the folders of checkpoints.")
    by_mode: dict[str, list[tuple[str, Receipt]]] = {}
    for place, content in list(read_entries(path)):  # a fault of the whole file comes after its last line
        if isinstance(content, Verdict):
            yield place, content
        else:
            by_mode.setdefault(content.logprobs_mode, []).append((place, content))
    for entries in by_mode.values():
        places, receipts = zip(*entries, strict=True)
        yield from zip(places, _recompute(options, list(receipts), weights), strict=True)


def _recompute(options: Options, receipts: list[Receipt], weights: Sequence[Path]) -> Iterator[Verdict]:
    """Each version of the weights is loaded once, and checks the spans that name it."""
    found: dict[tuple[int, Span], Verdict] = {}  # by a receipt's number and its span
    fingerprints: list[str | None] = []
    total = sum(len(receipt.weight_spans) for receipt in receipts)
    with (
        closing(open_host(_fitted(options, receipts))) as host,
        tqdm(total=total, unit="answer", leave=False, disable=None) as progress,
    ):
        if why := why_no_receipts(host.info):
            raise SamebitsError(f"{why} Leave that flag out.")
        ids = count()
        for version, folder in enumerate([None, *weights]):
            if folder is not None:
                host.update_weights(folder)
            fingerprints.append(host.info.fingerprint)
            for start in range(0, len(receipts), _AT_ONCE):
                some = dict(enumerate(receipts[start : start + _AT_ONCE], start))
                if fingerprints.count(host.info.fingerprint) == 1:
                    found |= _check_spans(host, some, ids, progress.update)
                for number, receipt in some.items() if version == len(weights) else ():
                    yield worst(
                        found.get((number, span)) or verification.other_weights(receipt, span, fingerprints)
                        for span in receipt.weight_spans
                    )


def _check_spans(
    host: Host, receipts: dict[int, Receipt], ids: Iterator[int], one_checked: Callable[[], object]
) -> dict[tuple[int, Span], Verdict]:
    """Those of the weights that the host has now."""
    info, tokenizer = host.info, host.intake.tokenizer
    begun = {
        (number, span): verification.begin(next(ids), receipt, span, info, tokenizer)
        for number, receipt in receipts.items()
        for span in receipt.weight_spans
        if span.fingerprint == info.fingerprint
    }
    host.run([each for each in begun.values() if isinstance(each, Answer)], one_checked)
    return {
        (number, span): verification.judge(receipts[number], span, each, info, tokenizer)
        if isinstance(each, Answer)
        else each
        for (number, span), each in begun.items()
    }


def _fitted(options: Options, receipts: list[Receipt]) -> Options:
    """In the receipts' mode, with a context that holds the longest, and a tokenizer if the model has one."""
    model = describe_model(options.engine)
    longest = min(max(_SHORTEST_CONTEXT, *map(verification.length, receipts)), model.spec.max_positions)
    no_text = options.front.skip_tokenizer_init or not has_tokenizer(model.tokenizer_folder)
    return options._replace(
        engine=replace(
            options.engine,
            revision=model.commit,
            logprobs_mode=receipts[0].logprobs_mode,
            max_model_len=options.engine.max_model_len or longest,
        ),
        front=replace(options.front, skip_tokenizer_init=no_text),
    )
