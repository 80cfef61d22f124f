"""`samebits bench`: offline throughput, through `LLM`."""

import argparse
import json
import logging
import statistics
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from samebits.deploy.bench.workloads import USUAL, WORKLOADS, throughputs
from samebits.errors import StartupError
from samebits.workers.config import EngineConfig

logger = logging.getLogger(__name__)

PRESETS = {
    path.parent.name: path.parent for path in sorted(Path(__file__).parent.glob("presets/*/config.json"))
}
_BATCHED_TOKENS = 8192
_ROW = "{:<9}  {:>8}  {:>9}  {:>10}  {:>10}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"MODEL may also be a preset, which has random weights: {', '.join(PRESETS)}."
    add = parser.add_argument_group("benchmark").add_argument
    add(
        "--workloads",
        nargs="+",
        type=_workload_names,
        metavar="NAME",
        help=f"any of {', '.join(WORKLOADS)} (default: those of the first five that fit the model)",
    )
    add("--runs", type=count, default=3, metavar="N", help="report the median of this many (default: 3)")
    add("--json", type=Path, metavar="FILE", help="also write each run's figure, the device and the versions")
    add("--skip-tokenizer-init", action="store_true", help="always on: the prompts are token ids")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _workload_names(text: str) -> list[str]:
    names = text.split(",")
    if not WORKLOADS.keys() >= set(names):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(WORKLOADS)}, not {text!r}")
    return names


def configure(config: EngineConfig, names: list[str]) -> EngineConfig:
    """Fills in what the method and a preset imply, where the user left it open."""
    config = replace(config, max_num_batched_tokens=config.max_num_batched_tokens or _BATCHED_TOKENS)
    if config.model not in PRESETS:
        return config
    length = config.max_model_len or max(WORKLOADS[name].length for name in names)
    return replace(config, model=str(PRESETS[config.model]), load_format="dummy", max_model_len=length)


def run(config: EngineConfig, args: argparse.Namespace) -> int:
    from samebits.deploy.bench import machine  # these load torch, which `samebits --help` does without
    from samebits.deploy.offline.llm import LLM

    names = list(dict.fromkeys(name for word in args.workloads or [USUAL] for name in word))
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        raise StartupError(f"--json {args.json} must name a file in a folder that exists.")
    options = asdict(configure(config, names))
    start = time.perf_counter()
    with LLM(**options, skip_tokenizer_init=True) as llm:
        startup_seconds, info = time.perf_counter() - start, llm.info
        names = _fitting(names, info.max_model_len, asked=bool(args.workloads))
        report: dict[str, Any] = {
            "model": config.model,
            "device": machine.device_name(info.device),
            "versions": machine.versions(),
            "options": options | {"model": config.model},
            "attention_backend": info.attention_backend,
            "block_size": info.block_size,
            "fingerprint": info.fingerprint,
            "weight_bytes": info.weight_bytes,
            "startup_seconds": startup_seconds,
            "workloads": {},
        }
        _save(report, args.json)
        print(
            f"{config.model} on {report['device']}\n"
            f"{'invariant' if config.invariant else 'not invariant'}, {info.attention_backend}, "
            f"{info.weight_bytes / 2**30:.2f} GiB of weights, started in {startup_seconds:.1f} s\n"
        )
        print(_ROW.format("workload", "requests", "tokens in", "tokens out", "tokens/s", "runs"), flush=True)
        for name in names:
            workload = WORKLOADS[name]
            runs = throughputs(llm, workload, args.runs)
            median = statistics.median(runs)
            each = "  ".join(f"{figure:,.1f}" for figure in runs)
            requests = (
                f"{workload.requests}x{workload.samples}" if workload.samples > 1 else workload.requests
            )
            sizes = requests, workload.tokens_in, workload.tokens_out
            print(_ROW.format(name, *sizes, f"{median:,.1f}", each), flush=True)
            report["workloads"][name] = asdict(workload) | {"tokens_per_second": median, "runs": runs}
            _save(report, args.json)  # after each row, so that a run that is cut short keeps its figures
    return 0


def _fitting(names: list[str], max_length: int, *, asked: bool) -> list[str]:
    """A workload that is too long is refused if the user asked for it, and otherwise left out."""
    fitting = [name for name in names if WORKLOADS[name].length <= max_length]
    for name in names:
        if name not in fitting:
            problem = f"Workload {name} needs {WORKLOADS[name].length} positions, and there are {max_length}."
            if asked or not fitting:
                raise StartupError(f"{problem} Raise --max-model-len, or choose other --workloads.")
            logger.warning("%s It is left out.", problem)
    return fitting


def _save(report: dict[str, Any], path: Path | None) -> None:
    if path is None:
        return
    try:
        path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise StartupError(f"--json {path} cannot be written: {error.strerror}. Name another file.") from None
