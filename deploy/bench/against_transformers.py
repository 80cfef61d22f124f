"""One stream's decode rate on a CPU, against transformers' `generate`, in one run.

A rate leaves prefill out: it comes from the time that a long answer takes beyond an answer of one token.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from samebits.deploy.bench.command import count
from samebits.deploy.bench.machine import device_name
from samebits.deploy.bench.workloads import Workload, seconds
from samebits.deploy.offline.llm import LLM
from samebits.errors import SamebitsError, StartupError
from samebits.workers.checkpoints.locate import locate

_PROMPT_TOKENS = 16

Timer = Callable[[Workload], float]


def _transformers_timer(folder: Path, dtype: torch.dtype) -> Timer:
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    def timer(workload: Workload) -> float:
        prompts = torch.tensor(workload.prompts(model.config.vocab_size))
        start = time.perf_counter()
        model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            max_new_tokens=workload.tokens_out,
            min_new_tokens=workload.tokens_out,
            pad_token_id=0,
        )
        return time.perf_counter() - start

    return timer


def _decode_rate(timer: Timer, tokens: int) -> float:
    return tokens / (timer(Workload(1, _PROMPT_TOKENS, 1 + tokens)) - timer(Workload(1, _PROMPT_TOKENS, 1)))


def _measure(model: str, tokens: int, runs: int) -> dict[str, list[float]]:
    if find_spec("transformers") is None:
        raise StartupError("This comparison needs transformers: pip install transformers.")
    folder = locate(model, weights=True)
    with LLM(folder, device="cpu", invariant=True, skip_tokenizer_init=True) as llm:
        timers: dict[str, Timer] = {
            "samebits": partial(seconds, llm),
            "transformers bf16": _transformers_timer(folder, torch.bfloat16),
            "transformers fp32": _transformers_timer(folder, torch.float32),
        }
        for timer in timers.values():
            timer(Workload(1, _PROMPT_TOKENS, 4))
        # They take turns, so that a change in the machine's load falls on all of them.
        rounds = [[_decode_rate(timer, tokens) for timer in timers.values()] for _ in range(runs)]
    return dict(zip(timers, map(list, zip(*rounds, strict=True)), strict=True))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--tokens", type=count, default=64, metavar="N", help="decoded in each run (default: 64)")
    add("--runs", type=count, default=3, metavar="N", help="report the median of this many (default: 3)")
    args = parser.parse_args(argv)
    try:
        rates = _measure(args.model, args.tokens, args.runs)
    except SamebitsError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"{args.model} on {device_name('cpu')}\n\n{'':<17}  {'tokens/s':>8}  runs")
    for name, runs in rates.items():
        print(f"{name:<17}  {statistics.median(runs):>8.1f}  {'  '.join(f'{rate:.1f}' for rate in runs)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
