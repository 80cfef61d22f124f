"""A load generator: streaming clients against a live server, over several processes."""

import argparse
import asyncio
import json
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from threading import BrokenBarrierError
from typing import Any, NamedTuple

from samebits.deploy.bench.command import count
from samebits.deploy.bench.workloads import WORKLOADS, Workload
from samebits.deploy.smoke.endpoint import Endpoint, EndpointError, Json, events
from samebits.deploy.smoke.endpoint_flags import add_endpoint_arguments
from samebits.errors import SamebitsError

_CHAT = WORKLOADS["chat"]


class Timing(NamedTuple):
    """On `time.monotonic`, which the processes of a machine share."""

    sent: float
    tokens: list[float]  # when each arrived


class Share(NamedTuple):
    """What one process did."""

    timings: list[Timing]
    cpu_seconds: float


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    try:
        if args.json:
            args.json.touch()
        report = measure(args)
        print(_summary(report))
        if args.json:
            args.json.write_text(json.dumps(report, indent=2) + "\n")
    except (SamebitsError, OSError, BrokenBarrierError) as error:
        print(f"error: {str(error) or 'A client process did not start.'}", file=sys.stderr)
        return 1
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m samebits.deploy.bench.serving", description=__doc__)
    add_endpoint_arguments(parser)
    for flag, default, meaning in (
        ("--clients", 256, "streams that are open at once"),
        ("--rounds", 1, "requests that each client sends, one after the other"),
        ("--processes", max(min(len(os.sched_getaffinity(0)) // 2, 8), 1), "processes for the clients"),
        ("--tokens-in", _CHAT.tokens_in, "tokens in a prompt"),
        ("--tokens-out", _CHAT.tokens_out, "tokens in an answer"),
        ("--vocab-size", 32000, "the bound on a prompt's token ids"),
    ):
        parser.add_argument(
            flag, type=count, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    return parser.parse_args(argv)


def measure(args: argparse.Namespace) -> Json:
    workload = Workload(args.clients * args.rounds, args.tokens_in, args.tokens_out)
    model = asyncio.run(_warm_up(args, workload))
    processes = min(args.processes, args.clients)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        start = manager.Barrier(processes)
        futures = [
            pool.submit(_run_share, args, model, len(range(index, args.clients, processes)), start)
            for index in range(processes)
        ]
        shares = [future.result() for future in futures]
    return (
        {"model": model, "clients": args.clients, "processes": processes} | asdict(workload) | figures(shares)
    )


def figures(shares: list[Share]) -> Json:
    timings = [timing for share in shares for timing in share.timings]
    seconds = max(timing.tokens[-1] for timing in timings) - min(timing.sent for timing in timings)
    gaps = [
        later - earlier
        for timing in timings
        for earlier, later in zip(timing.tokens, timing.tokens[1:], strict=False)
    ]
    return {
        "seconds": seconds,
        "tokens_per_second": sum(len(timing.tokens) for timing in timings) / seconds,
        "first_token_ms": _percentiles([timing.tokens[0] - timing.sent for timing in timings]),
        "between_tokens_ms": _percentiles(gaps or [0.0]),
        "client_load": max(share.cpu_seconds for share in shares) / seconds,
    }


def _percentiles(seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    return {f"p{rank}": 1000 * ordered[math.ceil(len(ordered) * rank / 100) - 1] for rank in (50, 99)}


def _summary(report: Json) -> str:
    return (
        "{model}: {clients} clients, {requests} requests of {tokens_in} tokens in and {tokens_out} out\n"
        "output tokens/s  {tokens_per_second:,.1f} over {seconds:.2f} s\n"
        "first token      p50 {first_token_ms[p50]:.1f} ms, p99 {first_token_ms[p99]:.1f} ms\n"
        "between tokens   p50 {between_tokens_ms[p50]:.1f} ms, p99 {between_tokens_ms[p99]:.1f} ms\n"
        "client load      {client_load:.0%} of a core in the busiest of {processes} processes"
    ).format(**report)


async def _warm_up(args: argparse.Namespace, workload: Workload) -> str | None:
    """Gives the model's name."""
    async with Endpoint(args.url, args.api_key, args.timeout) as endpoint:
        model: str | None = (await endpoint.model_card(args.model))["id"]
        for body in _bodies(replace(workload, requests=1, tokens_out=1), model, args.vocab_size):
            await _stream(endpoint, body)
    return model


def _run_share(args: argparse.Namespace, model: str | None, clients: int, start: Any) -> Share:
    workload = Workload(clients * args.rounds, args.tokens_in, args.tokens_out)
    bodies = iter(_bodies(workload, model, args.vocab_size))

    async def client(endpoint: Endpoint, waiting: Iterator[Json]) -> list[Timing]:
        return [await _stream(endpoint, body) for body in waiting]

    async def run() -> Share:
        async with Endpoint(args.url, args.api_key, args.timeout) as endpoint:
            start.wait(args.timeout)
            before = time.process_time()
            done = await asyncio.gather(*(client(endpoint, bodies) for _ in range(clients)))
            return Share([timing for timings in done for timing in timings], time.process_time() - before)

    return asyncio.run(run())


def _bodies(workload: Workload, model: str | None, vocab_size: int) -> list[Json]:
    shared = {"model": model, "max_tokens": workload.tokens_out, "temperature": 0, "ignore_eos": True}
    shared |= {"stream": True, "return_token_ids": True}  # a chunk may hold several tokens
    return [shared | {"prompt": prompt} for prompt in workload.prompts(vocab_size)]


async def _stream(endpoint: Endpoint, body: Json) -> Timing:
    timing = Timing(time.monotonic(), [])
    async with endpoint.open("/v1/completions", body) as response:
        async for event in events(response):
            for choice in event["choices"]:
                timing.tokens.extend([time.monotonic()] * len(choice.get("token_ids") or ()))
    if len(timing.tokens) != body["max_tokens"]:
        raise EndpointError(
            f"An answer had {len(timing.tokens)} token ids instead of {body['max_tokens']}, so there is no "
            "valid figure. The server must honour `ignore_eos` and `return_token_ids`."
        )
    return timing


if __name__ == "__main__":
    sys.exit(main())
