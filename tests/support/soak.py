"""Mixed requests, disconnects, bad input and random kills: `python -m tests.support.soak --minutes 20`.

`--faults 300` runs until so many kills and stops instead. Meanwhile a trainer pauses and updates it.
With `--cross-check 1`, replicas recompute every answer, and any alarm is a failure.

The seed fixes each client's requests and the series of faults. When they meet is up to the machine.
"""

import argparse
import json
import math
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
from tests.support.versions import checkpoint, later_tensors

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
FLAGS += ["--max-restart-delay", "0.1", "--enable-weight-updates"]
# Groups of one rank, of two, and one group of both replicas.
LAYOUTS = {"dp": [], "tp": ["-tp", "2"], "ep": ["--enable-expert-parallel"]}
EXTRAS = [
    {},
    {"temperature": 0},
    {"top_p": 0.8, "top_k": 20, "n": 3},
    {"presence_penalty": 0.7, "frequency_penalty": 0.2, "repetition_penalty": 1.3},
    {"stop": ["ab", "e", "7"], "min_tokens": 5},
    {"structured_outputs": {"regex": "([a-z]{3} [0-9]{2};)+"}, "ignore_eos": False},
    {"structured_outputs": {"grammar": 'root ::= e\ne ::= e e | e " " e | [a-z]'}, "min_tokens": 6, "n": 2},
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
            counts["different"] += stream.error is None and stream.choices != expected.get(stream.fingerprint)
            counts["tokens"] += stream.tokens
            pauses.append(stream.pause)
    return counts, pauses


def _update(server, folder):
    return server.http.post("/update_weights", json={"weight_dir": str(folder)})


def _trainer(server, rng, versions, over):
    counts = Counter()
    while not over.wait(rng.uniform(1, 6)):
        if paused := rng.random() < 0.5:
            counts["pauses"] += 1
            server.http.post("/pause").raise_for_status()
        status = _update(server, rng.choice(versions)).status_code
        counts[{200: "updates", 503: "updates that met a fault"}.get(status, "lost")] += 1
        if paused:
            server.http.post("/resume").raise_for_status()
    return counts, []


def _harm(server, rng, seconds, most, together):
    """Returns the faults, the restarts that they call for, and the front's memory and files after each."""
    faults, front, samples = Counter(), psutil.Process(server.process.pid), []
    end, due = time.monotonic() + seconds, 0
    while time.monotonic() < end and faults.total() < most:
        time.sleep(rng.uniform(1, 4))
        before = server.replicas()
        samples.append((front.memory_info().rss / 2**20, front.num_fds()))
        victims = rng.sample(before, 1 if together else rng.choices([1, 2], [5, 1])[0])
        harm = rng.choice(["SIGKILL", "SIGKILL", "SIGSTOP"])
        for victim in victims:
            psutil.Process(rng.choice(victim["workers"])["pid"]).send_signal(signal.Signals[harm])
            faults[harm] += 1
        due += len(before if together else victims)
        wait_for(lambda due=due: sum(each["restarts"] for each in server.replicas()) >= due, "the restart")
        all_ready(server)
    samples.append((front.memory_info().rss / 2**20, front.num_fds()))
    return faults, due, samples


def _expected(server, bodies, versions):
    """Each body, with its undisturbed answer under each version's fingerprint."""
    cases = [(body, {}) for body in bodies]
    for version in versions:
        _update(server, version).raise_for_status()
        for body, answers in cases:
            stream = read(server, body)
            assert stream.error is None and stream.choices, stream
            answers[stream.fingerprint] = stream.choices
    assert all(len(answers) == len(versions) for _, answers in cases)
    assert any(first != second for first, second in (answers.values() for _, answers in cases))
    return cases


def _settled(server):
    cluster = server.http.get("/cluster").json()
    replicas = cluster["replicas"]
    idle = all(
        not (each["open_answers"] or each["stats"]["running"] or each["stats"]["waiting"])
        for each in replicas
    )
    return idle and not (cluster["cross_check"] or {}).get("pending") and replicas


def _resident_mib(server):
    return round(max(psutil.Process(worker["pid"]).memory_info().rss for worker in server.workers()) / 2**20)


def soak(seconds, seed, environment=None, *, most_faults=math.inf, layout="dp", cross_check=0):
    """Returns the figures, and what is wrong with them."""
    rng, over = random.Random(seed), threading.Event()
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(
            first := with_tokenizer(EXPERTS, Path(folder, "first")),
            *FLAGS,
            *LAYOUTS[layout],
            *(["--cross-check", str(cross_check), "--weight-digest-interval", "2"] if cross_check else []),
            environment=environment,
        ) as server,
    ):
        versions = [first, checkpoint(EXPERTS, Path(folder, "later"), later_tensors(EXPERTS))]
        brief = seconds < 60 or most_faults < 10
        cases = _expected(
            server.ready(), [_body(rng, each) for each in EXTRAS * (1 if brief else 8)], versions
        )
        workers_before = _resident_mib(server)
        with ThreadPoolExecutor(CLIENTS + 1) as pool:
            seeded = [random.Random(rng.random()) for _ in range(CLIENTS)]
            clients = [pool.submit(_client, server, each, cases, over) for each in seeded]
            clients.append(pool.submit(_trainer, server, random.Random(rng.random()), versions, over))
            try:
                faults, due, samples = _harm(server, rng, seconds, most_faults, together=layout == "ep")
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
            "unasked restarts": sum(each["restarts"] for each in replicas) - due,
            "tracebacks": server.log.count("Traceback"),
            "median pause, s": round(statistics.median(filter(None, pauses)), 3),
            "longest pause, s": round(max(pauses), 1),
            "front MiB, after a quarter and at the end": [round(early[0], 1), round(late[0], 1)],
            "front's open files, likewise": [early[1], late[1]],
            "worker MiB, at the start and at the end": [workers_before, _resident_mib(server)],
        }
        if found := server.http.get("/cluster").json()["cross_check"]:
            figures |= {
                "cross-checks": found["outcomes"],
                "cross-checked rows": found["rows"],
                "digests": sum(found["digests"]),
                "false alarms": found["mismatches"] + found["faults"],
            }
    wrong = [
        name
        for name in ("lost", "different", "blocks held", "unasked restarts", "tracebacks")
        if figures[name]
    ]
    if figures.get("false alarms"):
        wrong.append("false alarms")
    if late[0] - early[0] > _ALLOWED_GROWTH_MIB or late[1] - early[1] > 2 * CLIENTS:
        wrong.append("the front grows")
    return figures, wrong


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--faults", type=int, help="end after so many kills and stops, and not by the clock")
    parser.add_argument("--layout", choices=LAYOUTS, default="dp")
    parser.add_argument("--cross-check", type=float, default=0, metavar="FRACTION")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    seconds, most = (math.inf, arguments.faults) if arguments.faults else (arguments.minutes * 60, math.inf)
    figures, wrong = soak(
        seconds, arguments.seed, most_faults=most, layout=arguments.layout, cross_check=arguments.cross_check
    )
    print(json.dumps(figures, indent=2))
    sys.exit(f"Failed: {', '.join(wrong)}." if wrong else None)
