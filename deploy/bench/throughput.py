"""Plain `samebits bench`: offline throughput, through `LLM`."""

import statistics
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from samebits.deploy.bench import machine
from samebits.deploy.bench.report import save
from samebits.deploy.bench.workloads import WORKLOADS, fitting, throughputs
from samebits.deploy.offline.llm import LLM
from samebits.workers.config import EngineConfig

_ROW = "{:<9}  {:>8}  {:>9}  {:>10}  {:>10}  {}"


def measure(config: EngineConfig, model: str, names: list[str] | None, runs: int, path: Path | None) -> None:
    """`model` is as the user named it."""
    options = asdict(config)
    start = time.perf_counter()
    with LLM(**options, skip_tokenizer_init=True) as llm:
        startup_seconds, info = time.perf_counter() - start, llm.info
        names = fitting(names, info.max_model_len)
        report: dict[str, Any] = {
            "model": model,
            "device": machine.device_name(info.device),
            "versions": machine.versions(),
            "options": options | {"model": model},
            "attention_backend": info.attention_backend,
            "block_size": info.block_size,
            "fingerprint": info.fingerprint,
            "weight_bytes": info.weight_bytes,
            "startup_seconds": startup_seconds,
            "workloads": {},
        }
        save(report, path)
        print(
            f"{model} on {report['device']}\n"
            f"{'invariant' if config.invariant else 'not invariant'}, {info.attention_backend}, "
            f"{info.weight_bytes / 2**30:.2f} GiB of weights, started in {startup_seconds:.1f} s\n"
        )
        print(_ROW.format("workload", "requests", "tokens in", "tokens out", "tokens/s", "runs"), flush=True)
        for name in names:
            workload = WORKLOADS[name]
            rates = throughputs(llm, workload, runs)
            median = statistics.median(rates)
            each = "  ".join(f"{figure:,.1f}" for figure in rates)
            print(_ROW.format(name, *workload.sizes, f"{median:,.1f}", each), flush=True)
            report["workloads"][name] = asdict(workload) | {"tokens_per_second": median, "runs": rates}
            save(report, path)
