"""`samebits bench --one-rank`: rank 0 of a layout on one device, with stand-ins for its peers."""

import statistics
import time
from contextlib import closing
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

from samebits.cluster.options.combined import from_keywords
from samebits.cluster.requests.intake import Intake
from samebits.cluster.requests.loading import read_model
from samebits.deploy.bench import machine
from samebits.deploy.bench.layout_names import layout_name
from samebits.deploy.bench.report import save
from samebits.deploy.bench.workloads import ENDED_EARLY, WORKLOADS, Workload, fitting
from samebits.errors import SamebitsError
from samebits.workers.config import EngineConfig
from samebits.workers.engine import Engine
from samebits.workers.garbage import rare_collections
from samebits.workers.parallel.rank_info import LinkName, RankInfo

_GIB = 2**30
_ROW = "{:<9}  {:>8}  {:>9}  {:>10}  {:>10}  {:>14}  {:>15}"
_LINKS = {"none": "a link that costs nothing", "h100": "a model of NVLink between H100s"}


def rehearse(
    config: EngineConfig, model: str, link: LinkName, names: list[str] | None, runs: int, path: Path | None
) -> None:
    """`model` is as the user named it."""
    start = time.perf_counter()
    description, intake = read_model(from_keywords(**asdict(config), skip_tokenizer_init=True))
    with closing(Engine(config, RankInfo(0, 0, "", 0, rehearsal=link), description=description)) as engine:
        startup_seconds, info, replicas = time.perf_counter() - start, engine.info, config.data_parallel_size
        names = fitting(names, info.max_model_len)
        report: dict[str, Any] = {
            "rehearsal": {"layout": layout_name(config), "link": link},
            "model": model,
            "device": machine.device_name(info.device),
            "versions": machine.versions(),
            "options": asdict(config) | {"model": model},
            "attention_backend": info.attention_backend,
            "block_size": info.block_size,
            "weight_bytes": info.weight_bytes,
            "cache_bytes": info.cache_blocks * engine.runner.attention.block_bytes,
            "cache_tokens": info.cache_blocks * info.block_size,
            "startup_seconds": startup_seconds,
            "workloads": {},
        }
        save(report, path)
        print(
            f"A rehearsal, not a measurement of the group: rank 0 of {layout_name(config)}, with stand-in "
            f"peers and {_LINKS[link]}\n"
            f"{model} on {report['device']}\n"
            f"{'invariant' if config.invariant else 'not invariant'}, {info.attention_backend}, "
            f"{info.weight_bytes / _GIB:.2f} GiB of weights, {report['cache_bytes'] / _GIB:.2f} GiB of cache "
            f"for {report['cache_tokens']:,} tokens, started in {startup_seconds:.1f} s"
        )
        if replicas > 1:
            print(f"Each of the {replicas} replicas runs the whole workload, and tokens/s is their sum.")
        heads = "workload", "requests", "tokens in", "tokens out", "tokens/s", "median step ms"
        print("\n" + _ROW.format(*heads, "longest step ms"), flush=True)
        for name in names:
            workload = WORKLOADS[name]
            _step_seconds(engine, intake, workload.warm_up())
            steps = [_step_seconds(engine, intake, workload) for _ in range(runs)]
            rates = [replicas * workload.answers * workload.tokens_out / sum(run) for run in steps]
            rate = statistics.median(rates)
            usual = statistics.median(statistics.median(run) for run in steps)
            longest = statistics.median(max(run) for run in steps)
            figures = f"{rate:,.1f}", f"{usual * 1e3:.2f}", f"{longest * 1e3:.2f}"
            print(_ROW.format(name, *workload.sizes, *figures), flush=True)
            report["workloads"][name] = asdict(workload) | {
                "tokens_per_second": rate,
                "runs": rates,
                "median_step_seconds": usual,
                "longest_step_seconds": longest,
            }
            save(report, path)


@rare_collections()
def _step_seconds(engine: Engine, intake: Intake, workload: Workload) -> list[float]:
    """The wall time of each step of one run. The first includes adding the requests."""
    prompts = list(map(intake.prompt, workload.prompts(engine.info.vocab_size)))
    opened = intake.open(prompts, [workload.params()] * len(prompts), engine.info)
    times, tokens = [time.perf_counter()], 0
    for choices in opened:
        for answer in choices:
            engine.add(answer.request)
    while engine.busy:
        tokens += sum(len(update.token_ids) for update in engine.step())
        times.append(time.perf_counter())
    if tokens != workload.answers * workload.tokens_out:
        raise SamebitsError(ENDED_EARLY)
    return [end - start for start, end in pairwise(times)]
