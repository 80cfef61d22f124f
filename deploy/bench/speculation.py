"""What n-gram speculation gains when a model corrects the spelling of real text, with equal answers."""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from samebits.cluster.text.tokenizer import Tokenizer
from samebits.deploy.bench.command import count
from samebits.deploy.bench.machine import device_name
from samebits.errors import SamebitsError, StartupError
from samebits.workers.checkpoints.locate import locate
from samebits.workers.config import EngineConfig
from samebits.workers.engine import Engine
from samebits.workers.messages import Request, Sampling

_NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
_WORDS = range(40, 121)  # in a paragraph
_GIVEN_WORDS = 3  # of the corrected text, so that a small model starts on the task


class Run(NamedTuple):
    answers: list[list[tuple[int, str]]]  # each token, with the exact digits of its logprob
    seconds: float
    steps: int
    drafted: int
    accepted: int


def _paragraphs(files: list[Path], wanted: int) -> list[list[str]]:
    try:
        texts = [file.read_text("utf-8-sig") for file in files]
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"Cannot read the text ({error}). Give UTF-8 files with --text.") from None
    blocks = (block.split() for text in texts for block in re.split(r"\n\s*\n", text))
    prose = [words for words in blocks if len(words) in _WORDS and words[0].isalpha()]
    if len(prose) < wanted:
        raise StartupError(
            f"The text has {len(prose)} paragraphs of {_WORDS[0]} to {_WORDS[-1]} words. "
            "Lower --requests, or give more with --text."
        )
    return prose[:wanted]


def _request(index: int, words: list[str], tokenizer: Tokenizer) -> Request:
    """The answer is as long as the paragraph, every twelfth word of which has lost a letter."""
    spoiled = [word[:2] + word[3:] if place % 12 == 11 else word for place, word in enumerate(words)]
    prompt = f"Draft:\n{' '.join(spoiled)}\n\nThe same text, with its spelling corrected:\n"
    prompt += " ".join(words[:_GIVEN_WORDS])
    length = len(tokenizer.encode(" ".join(words[_GIVEN_WORDS:])).token_ids)
    return Request(index, tokenizer.encode(prompt).token_ids, Sampling(max_tokens=length, logprobs=0))


def _run(engine: Engine, requests: list[Request], at_once: int) -> Run:
    answers: list[list[tuple[int, str]]] = [[] for _ in requests]
    before, steps, start = engine.stats, 0, time.perf_counter()
    for first in range(0, len(requests), at_once):
        for request in requests[first : first + at_once]:
            engine.add(request)
        while engine.busy:
            steps += 1
            for update in engine.step():
                digits = [entry.logprob.hex() for entry in update.logprobs or []]
                answers[update.id] += zip(update.token_ids, digits, strict=True)
    seconds, after = time.perf_counter() - start, engine.stats
    drafted = after.drafted_tokens - before.drafted_tokens
    return Run(answers, seconds, steps, drafted, after.accepted_tokens - before.accepted_tokens)


def _measure(model: str, files: list[Path], wanted: int, runs: int) -> int:
    paragraphs = _paragraphs(files, wanted)
    tokenizer = Tokenizer(locate(model, weights=False))
    requests = [_request(index, words, tokenizer) for index, words in enumerate(paragraphs)]
    longest = max(len(request.prompt) + request.sampling.max_tokens for request in requests)
    cells: dict[tuple[int, bool], list[Run]] = {}
    for speculating in (False, True):
        config = EngineConfig(
            model=model,
            max_num_seqs=wanted,
            max_model_len=longest,
            enable_prefix_caching=False,
            speculative_config=_NGRAM if speculating else None,
        )
        with closing(Engine(config)) as engine:
            for at_once in {1, wanted}:
                cells[at_once, speculating] = [_run(engine, requests, at_once) for _ in range(runs)]

    expected = cells[1, False][0].answers
    tokens = sum(map(len, expected))
    print(f"{model} on {device_name(engine.info.device)}: {wanted} paragraphs, {tokens} tokens\n")
    print("at once  speculation  tokens/s  steps  drafted  accepted")
    for (at_once, speculating), cell in sorted(cells.items()):
        rate, run = tokens / statistics.median(run.seconds for run in cell), cell[0]
        switch = "on" if speculating else "off"
        print(
            f"{at_once:>7}  {switch:<11}  {rate:>8.1f}  {run.steps:>5}  {run.drafted:>7}  {run.accepted:>8}"
        )
    same = all(run.answers == expected for cell in cells.values() for run in cell)
    print("\nEvery token and logprob is the same." if same else "\nerror: the answers differ.")
    return 0 if same else 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--text", type=Path, nargs="+", metavar="FILE", help="default: docs/**/*.md")
    add("--requests", type=count, default=16, metavar="N", help="paragraphs to correct (default: 16)")
    add("--runs", type=count, default=3, metavar="N", help="report the median of this many (default: 3)")
    args = parser.parse_args(argv)
    try:
        return _measure(args.model, args.text or sorted(Path("docs").rglob("*.md")), args.requests, args.runs)
    except SamebitsError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
