"""Mixed requests, disconnects, bad input and random kills: `python -m tests.support.soak --minutes 20`.

The seed fixes each client's requests and the series of faults. When they meet is up to the machine.
"""

import argparse
import json
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support.engine import EXPERTS
from tests.support.live_streams import LONG, all_ready, read, with_tokenizer
from tests.support.server import Server, wait_for

CLIENTS = 6
# A cache so small that requests are preempted.
FLAGS = [
    "-dp",
    "2",
    "--invariant-routing",
    "spread",
    "--num-gpu-blocks-override",
    "48",
    "--max-model-len",
    "512",
]
FLAGS += ["--hang-timeout", "4", "--replica-wait", "600", "--disable-log-stats"]
EXTRAS = [
    {},
    {"temperature": 0},
    {"top_p": 0.8, "top_k": 20, "n": 3},
    {"presence_penalty": 0.7, "frequency_penalty": 0.2, "repetition_penalty": 1.3},
    {"stop": ["ab", "e", "7"], "min_tokens": 5},
    {"structured_outputs": {"regex": "([a-z]{3} [0-9]{2};)+"}, "ignore_eos": False},
    {"invariant": False},  # it may go to any replica, and here all are invariant
]
BAD = [
    {"prompt": [-1]},
    {"prompt": [384]},
    {"max_tokens": 10**6},
    {"temperature": -1},
    {"prompt": []},
    {"n": "x"},
]
_ALLOWED_GROWTH_MIB = 16


def _body(rng, extra):
    prefix = [rng.randrange(3, 6)] * rng.choice([0, 70, 140])
    prompt = prefix + [rng.randrange(3, 384) for _ in range(rng.randint(1, 60))]
    return LONG | {"prompt": prompt, "seed": rng.getrandbits(32), "max_tokens": rng.randint(6, 100)} | extra


def _client(server, rng, cases, over):
    counts, pauses = Counter(), []
    while not over.is_set():
        body, expected = rng.choice(cases)
        kind = rng.choices(["streamed", "whole", "left", "bad"], [5, 2, 2, 1])[0]
        counts[kind] += 1
        if kind == "bad":
            counts["lost"] += read(server, body | rng.choice(BAD)).status != 400
        elif kind == "left":
            counts["lost"] += read(server, body, leave_after=rng.randint(0, 20)).error is not None
        else:
            stream = read(server, body | {"stream": kind == "streamed"})
            counts["lost"] += stream.error is not None
            counts["different"] += stream.error is None and stream.choices != expected
            counts["tokens"] += stream.tokens
            pauses.append(stream.pause)
    return counts, pauses


def _harm(server, rng, seconds):
    """Returns the faults, and the front's memory and open files after each recovery."""
    faults, front, samples = Counter(), psutil.Process(server.process.pid), []
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(rng.uniform(2, 8))
        before = server.replicas()
        samples.append((front.memory_info().rss / 2**20, front.num_fds()))
        victims, harm = (
            rng.sample(before, rng.choices([1, 2], [5, 1])[0]),
            rng.choice(["KILL", "KILL", "STOP"]),
        )
        for victim in victims:
            psutil.Process(victim["workers"][0]["pid"]).send_signal(signal.Signals[f"SIG{harm}"])
            faults[f"SIG{harm}"] += 1
        due = sum(replica["restarts"] for replica in before) + len(victims)
        wait_for(lambda due=due: sum(each["restarts"] for each in server.replicas()) >= due, "the restart")
        all_ready(server)
    samples.append((front.memory_info().rss / 2**20, front.num_fds()))
    return faults, samples


def _settled(server):
    replicas = server.replicas()
    idle = all(
        not (each["open_answers"] or each["stats"]["running"] or each["stats"]["waiting"])
        for each in replicas
    )
    return idle and replicas


def _resident_mib(server):
    return round(max(psutil.Process(worker["pid"]).memory_info().rss for worker in server.workers()) / 2**20)


def soak(seconds, seed, environment=None):
    """Returns the figures, and what is wrong with them."""
    rng, over = random.Random(seed), threading.Event()
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(with_tokenizer(EXPERTS, Path(folder)), *FLAGS, environment=environment) as server,
    ):
        bodies = [_body(rng, extra) for extra in EXTRAS * (2 if seconds < 60 else 8)]
        cases = [(body, read(server.ready(), body).choices) for body in bodies]
        assert all(expected for _, expected in cases)
        workers_before = _resident_mib(server)
        with ThreadPoolExecutor(CLIENTS) as pool:
            seeded = [random.Random(rng.random()) for _ in range(CLIENTS)]
            clients = [pool.submit(_client, server, each, cases, over) for each in seeded]
            try:
                faults, samples = _harm(server, rng, seconds)
            finally:
                over.set()
        replicas = wait_for(lambda: _settled(server), "the replicas to be idle")
        counts, pauses = Counter(), []
        for client in clients:
            counts.update(client.result()[0])
            pauses += client.result()[1]
        early, late = samples[len(samples) // 4], samples[-1]
        figures = dict(counts) | dict(faults)
        figures |= {
            "failovers": server.http.get("/cluster").json()["failovers"],
            "blocks held": sum(each["cache_blocks"] - each["stats"]["free_blocks"] for each in replicas),
            "unasked restarts": sum(each["restarts"] for each in replicas) - faults.total(),
            "tracebacks": server.log.count("Traceback"),
            "median pause, s": round(statistics.median(filter(None, pauses)), 3),
            "longest pause, s": round(max(pauses), 1),
            "front MiB, after a quarter and at the end": [round(early[0], 1), round(late[0], 1)],
            "front's open files, likewise": [early[1], late[1]],
            "worker MiB, at the start and at the end": [workers_before, _resident_mib(server)],
        }
    wrong = [
        name
        for name in ("lost", "different", "blocks held", "unasked restarts", "tracebacks")
        if figures[name]
    ]
    if late[0] - early[0] > _ALLOWED_GROWTH_MIB or late[1] - early[1] > 2 * CLIENTS:
        wrong.append("the front grows")
    return figures, wrong


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    figures, wrong = soak(arguments.minutes * 60, arguments.seed)
    print(json.dumps(figures, indent=2))
    sys.exit(f"Failed: {', '.join(wrong)}." if wrong else None)
