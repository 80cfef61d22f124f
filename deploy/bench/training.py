"""A forward and backward pass after make_exact, against transformers' own in bf16 with SDPA, in one run.

Both have the same random bf16 parameters, and get the same token ids as `input_ids` and as `labels`.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samebits.deploy.bench.command import PRESETS, count
from samebits.deploy.bench.machine import device_name, versions
from samebits.errors import SamebitsError, StartupError
from samebits.workers.checkpoints.locate import locate
from samebits.workers.training.exact import make_exact

_WARM_UPS = 2


def _one_pass(model: Any, ids: Tensor) -> tuple[float, float]:
    """Its seconds and its loss."""
    model.zero_grad()
    torch.get_device_module(ids.device).synchronize()
    start = time.perf_counter()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    torch.get_device_module(ids.device).synchronize()
    return time.perf_counter() - start, loss.item()


def _measure(model: Any, ids: Tensor, runs: int) -> dict[str, Any]:
    for _ in range(_WARM_UPS):
        _one_pass(model, ids)
    if ids.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    seconds, losses = zip(*(_one_pass(model, ids) for _ in range(runs)), strict=True)
    return {
        "tokens_per_second": ids.numel() / statistics.median(seconds),
        "peak_bytes": torch.cuda.max_memory_allocated() if ids.is_cuda else None,
        "loss": losses[-1],
        "seconds": seconds,
    }


def _compare(args: argparse.Namespace) -> dict[str, Any]:
    if find_spec("transformers") is None:
        raise StartupError("This comparison needs transformers: pip install transformers.")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise StartupError("torch sees no GPU. Use --device cpu.")
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(PRESETS.get(args.model) or locate(args.model, weights=False))
    torch.manual_seed(0)
    build: Any = AutoModelForCausalLM.from_config
    with torch.device(args.device):
        model = build(config, dtype=torch.bfloat16, attn_implementation="sdpa").train()
        ids = torch.randint(config.vocab_size, (args.sequences, args.length))
    theirs = _measure(model, ids, args.runs)
    return {"transformers": theirs, "samebits": _measure(make_exact(model), ids, args.runs)}


def _print(results: dict[str, Any]) -> None:
    print(f"{'':<12}  {'tokens/s':>9}  {'peak GiB':>8}  {'loss':>7}  seconds")
    for name, result in results.items():
        peak = "-" if result["peak_bytes"] is None else f"{result['peak_bytes'] / 2**30:.1f}"
        runs = "  ".join(f"{seconds:.3f}" for seconds in result["seconds"])
        print(f"{name:<12}  {result['tokens_per_second']:>9,.0f}  {peak:>8}  {result['loss']:>7.3f}  {runs}")
    speed, memory = (
        f"{results['samebits'][key] / theirs:.2f}" if (theirs := results["transformers"][key]) else "-"
        for key in ("tokens_per_second", "peak_bytes")
    )
    print(f"{'ratio':<12}  {speed:>9}  {memory:>8}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="qwen3-1.7b", help="a preset, name or folder (default: %(default)s)")
    add("--sequences", type=count, default=4, metavar="N", help="in the batch (default: 4)")
    add("--length", type=count, default=2048, metavar="N", help="tokens in each (default: 2048)")
    add("--runs", type=count, default=5, metavar="N", help="report the median of this many (default: 5)")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--json", type=Path, metavar="FILE", help="also write the figures, the device and the versions")
    args = parser.parse_args(argv)
    try:
        results, device = _compare(args), device_name(args.device)
        print(f"{args.model}, {args.sequences} x {args.length} tokens, on {device}\n")
        _print(results)
        if args.json:
            setup = {"model": args.model, "sequences": args.sequences, "length": args.length}
            report = setup | {"device": device, "versions": versions()} | results
            args.json.write_text(json.dumps(report, indent=2) + "\n")
    except (SamebitsError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
