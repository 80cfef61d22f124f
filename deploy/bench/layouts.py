"""`samebits bench --layouts`: starts one layout after another, compares their bits, and times them."""

import hashlib
import json
import logging
import random
import statistics
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from samebits.cluster.options.fleet import FleetOptions
from samebits.cluster.requests.params import SamplingParams
from samebits.cluster.runtime.connection import connected_ray
from samebits.deploy.bench import machine
from samebits.deploy.bench.layout_names import layout_name, layout_options
from samebits.deploy.bench.report import save
from samebits.deploy.bench.workloads import WORKLOADS, fitting, throughputs
from samebits.deploy.offline.llm import LLM
from samebits.errors import SamebitsError, StartupError
from samebits.workers.config import EngineConfig
from samebits.workers.execution.memory import check_weights_fit
from samebits.workers.models.description import describe_model
from samebits.workers.models.layouts import check_layout
from samebits.workers.models.spec import ModelSpec
from samebits.workers.parallel.rank_info import RankInfo
from samebits.workers.parallel.ranks import Ranks

logger = logging.getLogger(__name__)

_CPU_RANKS = 2
# How many prompts each call of the check has, and the most tokens in one. The steps are of every kind: too
# large for a graph, mixed and decoding, with all replicas at work and with one.
_CALLS = ((32, 600), (32, 24), (1, 100))
_MOST_DRAWN = 16


def compare_layouts(
    config: EngineConfig,
    model: str,
    layouts: list[dict[str, Any]],
    names: list[str] | None,
    runs: int,
    path: Path | None,
) -> bool:
    """Whether all ran and gave the same bits. With no `layouts`, it takes all that this machine can run."""
    spec = describe_model(config).spec
    device = config.device or ("cuda" if torch.cuda.is_available() else "cpu")
    config = replace(config, device=device)
    configs = _named(config, spec, layouts) if layouts else _runnable(config, spec)
    if len(configs) < 2:
        raise StartupError(
            "--layouts needs two layouts to compare, and has "
            f"{'only ' + layout_name(configs[0]) if configs else 'none'}. Name more, or use more GPUs."
        )
    length = config.max_model_len or spec.max_positions
    names = fitting(names, length)
    results: dict[str, dict[str, Any]] = {}
    report = {
        "model": model,
        "device": machine.device_name(device),
        "versions": machine.versions(),
        "options": asdict(config) | {"model": model},
        "layouts": results,
    }
    save(report, path)
    with connected_ray(FleetOptions().ray_address):  # one Ray for them all
        for number, each in enumerate(configs, 1):
            name = layout_name(each)
            logger.info("Layout %d of %d: %s.", number, len(configs), name)
            results[name] = {"workloads": {}}
            try:
                _run(each, length, names, runs, results[name])
            except SamebitsError as error:
                results[name]["error"] = str(error)
                logger.error("%s failed: %s", name, error)
            save(report, path)
    print(f"{model} on {report['device']}, in output tokens a second\n")
    return _print_verdicts(results, names)


def every_layout(config: EngineConfig, spec: ModelSpec, ranks: int) -> Iterator[EngineConfig]:
    """One rank, and then each way to use all of `ranks`."""
    yield replace(config, **layout_options("tp1"))
    sizes = [size for size in range(ranks, 0, -1) if ranks % size == 0 and ranks > 1]
    for tp, ep in product(sizes, ["", "-ep"] if spec.experts else [""]):
        layout = replace(config, **layout_options(f"tp{tp}-dp{ranks // tp}{ep}"))
        yield layout
        if config.device == "cuda" and (tp > 1 or ep):
            yield replace(layout, gather="symm_mem")


def _named(config: EngineConfig, spec: ModelSpec, layouts: list[dict[str, Any]]) -> list[EngineConfig]:
    configs = {layout_name(each): each for each in (replace(config, **layout) for layout in layouts)}
    for each in configs.values():
        check_layout(each, spec)
    return list(configs.values())


def _runnable(config: EngineConfig, spec: ModelSpec) -> list[EngineConfig]:
    def first_rank(layout: EngineConfig) -> Ranks:
        return Ranks(replace(layout, gather="nccl"), RankInfo(0, 0, "", 0, rehearsal="none"))

    first_rank(config)  # refuses a device that is not there
    runnable = []
    for each in every_layout(
        config, spec, torch.cuda.device_count() if config.device == "cuda" else _CPU_RANKS
    ):
        try:
            check_layout(each, spec)
            check_weights_fit(spec, first_rank(each))
            runnable.append(each)
        except StartupError as error:
            logger.warning("%s is left out: %s.", layout_name(each), str(error).partition(". ")[0])
    return runnable


def _run(config: EngineConfig, length: int, names: list[str], runs: int, result: dict[str, Any]) -> None:
    """Fills `result` in as it goes, so that a late failure leaves the digest."""
    with LLM(**asdict(config), skip_tokenizer_init=True, invariant_routing="spread") as llm:
        result |= {"fingerprint": llm.info.fingerprint, "digest": _digest(llm, length)}
        for name in names:
            if WORKLOADS[name].length <= llm.info.max_model_len:  # which a small cache may have lowered
                rates = throughputs(llm, WORKLOADS[name], runs)
                result["workloads"][name] = {"tokens_per_second": statistics.median(rates), "runs": rates}


def _digest(llm: LLM, length: int) -> str:
    """Of the fingerprint, and of the tokens and logprobs that answer a fixed set of requests."""
    rng, drawn = random.Random(0), min(_MOST_DRAWN, length // 2)
    sampled = SamplingParams(temperature=0.8, top_p=0.95, logprobs=2, ignore_eos=True, detokenize=False)
    seen: list[object] = [llm.info.fingerprint]
    for count, longest in _CALLS:
        sizes = [rng.randint(1, min(longest, length - drawn)) for _ in range(count)]
        prompts = [{"prompt_token_ids": rng.choices(range(llm.info.vocab_size), k=size)} for size in sizes]
        params = [
            replace(sampled, seed=at, max_tokens=drawn - at % drawn, prompt_logprobs=None if at % 8 else 0)
            for at in range(count)
        ]
        for result in llm.generate(prompts, params, use_tqdm=False):
            [answer] = result.outputs
            if answer.finish_reason != "length":
                raise SamebitsError("A request of the check failed. The log says why.")
            tables = filter(None, [*(result.prompt_logprobs or ()), *(answer.logprobs or ())])
            seen += [[(token, entry.logprob.hex()) for token, entry in table.items()] for table in tables]
    return hashlib.sha256(json.dumps(seen).encode()).hexdigest()[:16]


def _print_verdicts(results: dict[str, dict[str, Any]], workloads: list[str]) -> bool:
    """Each layout is compared with the first that has a digest."""
    digests = {name: result["digest"] for name, result in results.items() if "digest" in result}
    first = next(iter(digests), "")
    verdicts = {name: "same" if digest == digests[first] else "DIFFERENT" for name, digest in digests.items()}
    row = "{:<20}  {:<16}  {:<9}" + "  {:>9}" * len(workloads)
    print(row.format("layout", "digest", "bits", *workloads))
    for name, result in results.items():
        rates = {
            workload: f"{each['tokens_per_second']:,.1f}" for workload, each in result["workloads"].items()
        }
        cells = (rates.get(workload, "-") for workload in workloads)
        print(row.format(name, digests.get(name, "-"), verdicts.get(name, "-"), *cells))
    faults = [f"{name} failed: {result['error']}" for name, result in results.items() if "error" in result]
    if different := [name for name, verdict in verdicts.items() if verdict != "same"]:
        faults.append(f"These differ from {first}: {', '.join(different)}.")
    print("", *faults or [f"All {len(results)} layouts give the same bits."], sep="\n")
    return not faults
