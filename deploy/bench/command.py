"""`samebits bench`: its flags and presets."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import get_args

from samebits.deploy.bench.layout_names import layout_name, layout_options
from samebits.deploy.bench.report import check_path
from samebits.deploy.bench.workloads import USUAL, WORKLOADS
from samebits.errors import StartupError
from samebits.workers.config import EngineConfig
from samebits.workers.parallel.rank_info import LinkName

PRESETS = {
    path.parent.name: path.parent for path in sorted(Path(__file__).parent.glob("presets/*/config.json"))
}
# The others are for layouts of several GPUs.
ONE_GPU_PRESETS = [name for name in PRESETS if not name.startswith(("deepseek-r1", "qwen3-32b"))]
_BATCHED_TOKENS = 8192


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"MODEL may also be a preset, which has random weights: {', '.join(PRESETS)}."
    group = parser.add_argument_group("benchmark")
    add, add_mode = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add(
        "--workloads",
        nargs="+",
        type=_workload_names,
        metavar="NAME",
        help=f"any of {', '.join(WORKLOADS)} (default: those of the first five that fit the model)",
    )
    add("--runs", type=count, default=3, metavar="N", help="report the median of this many (default: 3)")
    add("--json", type=Path, metavar="FILE", help="also write each run's figure, the device and the versions")
    add_mode(
        "--layouts",
        nargs="*",
        type=layout_options,
        metavar="NAME",
        help="compare the bits of layouts such as tp8 or dp8-ep, and time each (default: all for these GPUs)",
    )
    add_mode("--one-rank", action="store_true", help="rehearse rank 0 of the layout, with stand-in peers")
    add("--link", choices=get_args(LinkName), help="what a rehearsal's collectives cost (default: none)")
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
    names = list(dict.fromkeys(name for word in args.workloads or [] for name in word)) or None
    check_path(args.json)
    if args.link and not args.one_rank:
        raise StartupError("--link models the link of a rehearsal. Add --one-rank, or leave it out.")
    if args.layouts is not None and layout_name(config) != "tp1":
        raise StartupError(
            f"--layouts chooses the layouts itself. Leave out the flags for {layout_name(config)}, and give "
            "that name after --layouts."
        )
    model, config = config.model, configure(config, names or list(USUAL))
    # These load torch, which `samebits --help` does without.
    if args.layouts is not None:
        from samebits.deploy.bench.layouts import compare_layouts

        return 0 if compare_layouts(config, model, args.layouts, names, args.runs, args.json) else 1
    if args.one_rank:
        from samebits.deploy.bench.rehearsal import rehearse

        rehearse(config, model, args.link or "none", names, args.runs, args.json)
    else:
        from samebits.deploy.bench.throughput import measure

        measure(config, model, names, args.runs, args.json)
    return 0
