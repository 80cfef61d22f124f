"""The front under the largest legal requests: python -m tests.support.front_load [BUDGET_MIB SEED TIMES]

The real front runs in a process of its own, over a replica that answers at once. It is killed, as a
container would be, if its resident memory passes the budget plus 300 MiB. Clients send a seeded mix until
what was answered has been charged ten times the budget. They check each answer, and try again after a 429.
"""

import asyncio
import gc
import json
import multiprocessing
import random
import socket
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import uvicorn
import uvloop

from samebits.cluster.http.budget import Account
from samebits.cluster.http.connections import LimitedConnection
from samebits.cluster.http.exchange import exchange_of
from samebits.cluster.options.front import FrontOptions
from samebits.cluster.requests.intake import Intake
from samebits.workers.checkpoints.locate import locate
from samebits.workers.messages import TokenLogprobs, Update
from samebits.workers.orders import Abort, Add
from tests.support.checkpoints import SMOLLM2
from tests.support.scripted_front import ScriptedFront

MIB = 2**20
ALLOWANCE = 300 * MIB
CLIENTS = 8
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def entry(count):
    return TokenLogprobs(-0.5, list(range(300, 300 + count)), [-index / 4 for index in range(count)])


class EagerFront(ScriptedFront):
    """Its replica runs 256 answers at a time, each to its `max_tokens`."""

    def _hear(self, orders):
        idle = not self.requests
        aborted = {order.id for order in orders if isinstance(order, Abort)}
        self.requests = [each for each in self.requests if each[0].id not in aborted]
        self.requests += [[order.request, 0] for order in orders if isinstance(order, Add)]
        if idle and not self._speaking:
            self._speaking.add(asyncio.create_task(self._step()))

    async def _step(self):
        while self.requests:
            updates = []
            for progress in self.requests[:256]:
                request, made = progress
                sampling = request.sampling
                count = min(4, sampling.max_tokens - made)
                update = Update(request.id, [1000] * count)
                if sampling.logprobs is not None:
                    update.logprobs = [entry(sampling.logprobs) for _ in range(count)]
                if sampling.prompt_logprobs is not None and not made:
                    update.prompt_logprobs = [entry(sampling.prompt_logprobs) for _ in request.prompt[1:]]
                progress[1] += count
                update.finish_reason = "length" if progress[1] == sampling.max_tokens else None
                updates.append(update)
            self.requests = [each for each in self.requests if each[1] < each[0].sampling.max_tokens]
            self.say(updates)
            await asyncio.sleep(0)
        self._speaking.clear()


def memory(field, pid="self"):
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def serve(listener, budget, charged):
    front = FrontOptions(api_key=None, max_front_memory=budget, disable_log_stats=True)
    scripted, resize = EagerFront(Intake(locate(SMOLLM2, weights=False), front), front), Account.resize

    def count_each_peak(account, size):
        account.peak = max(getattr(account, "peak", 0), size)
        resize(account, size)

    async def app(scope, receive, send):
        await scripted.app(scope, receive, send)
        if (exchange := exchange_of(scope)).status == 200 and exchange.account.peak:
            charged.put(exchange.account.peak)

    Account.resize = count_each_peak
    gc.freeze()
    config = uvicorn.Config(app, http=LimitedConnection, lifespan="off", log_level="warning")
    uvloop.run(uvicorn.Server(config).serve([listener]))


def mix():
    """Each has a route, a body, a mark, and how often a whole answer has that mark."""
    hello, ids = [{"role": "user", "content": "Hello"}], list(range(10_000, 40_000))
    prose = Path(__file__).parents[1].joinpath("workers/models/passage.txt").read_text()
    wide = {"messages": hello, "n": 1024, "max_tokens": 250, "logprobs": True, "top_logprobs": 20}
    cases = {
        "1,024 choices with 20 alternatives": (CHAT, wide, b'"top_logprobs"', 1024 * 250),
        "4,096 streams": (
            COMPLETIONS,
            {"prompt": [[1]] * 4, "n": 1024, "max_tokens": 32, "logprobs": 20, "stream": True},
            b'"length"',
            4096,
        ),
        "30 MiB of ids": (COMPLETIONS, {"prompt": [ids] * 170, "max_tokens": 1}, b'"length"', 170),
        "30 MiB of ids in one prompt": (
            COMPLETIONS,
            {"prompt": ids * 170, "truncate_prompt_tokens": -1},
            b'"length"',
            1,
        ),
        "a scored prompt, 16 times": (
            COMPLETIONS,
            {"prompt": ids[:8000], "n": 16, "prompt_logprobs": 20},
            b'"rank":20',
            16 * 7999,
        ),
        "8 MB to tokenize": ("/tokenize", {"prompt": prose * (8_000_000 // len(prose))}, b'"token_strs"', 1),
        "1 MB of digits to tokenize": ("/tokenize", {"prompt": "7" * 10**6}, b'"count":1000000,', 1),
        "2 million ids to detokenize": ("/detokenize", {"tokens": [19556] * 2 * 10**6}, b"Hello", 2 * 10**6),
        "half a million objects": (COMPLETIONS, {"prompt": "Hi", "metadata": [{}] * 500_000}, b'"length"', 1),
    }
    return {
        name: (route, json.dumps(body, separators=(",", ":")).encode(), *whole)
        for name, (route, body, *whole) in cases.items()
    }


def ask(client, route, body, mark, wanted):
    with client.stream("POST", route, content=body, headers={"content-type": "application/json"}) as response:
        found, tail = 0, b""
        for chunk in response.iter_raw():
            found += (tail + chunk).count(mark)
            tail = (tail + chunk)[1 - len(mark) :]
    return response.status_code if response.status_code != 200 else "whole" if found == wanted else "broken"


def run(budget, seed=0, times=10):
    context, cases, outcomes = multiprocessing.get_context("spawn"), mix(), Counter()
    charged, total, health, over = context.SimpleQueue(), [0], [], threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = context.Process(target=serve, args=(listener, budget, charged))
        server.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    order = random.Random(seed)
    names = (name for _ in iter(int, 1) for name in order.sample(list(cases), len(cases)))
    lock = threading.Lock()

    def send(_):
        while total[0] < times * budget:
            with lock:
                name = next(names)
            while (outcome := ask(client, *cases[name])) == 429:
                outcomes[name, 429] += 1
                time.sleep(1)
            outcomes[name, outcome] += 1

    def watch():
        while not over.wait(0.05):
            start = time.monotonic()
            client.get("/health").raise_for_status()
            health.append(time.monotonic() - start)
            while not charged.empty():
                total[0] += charged.get()
            if (peak := memory("VmHWM", server.pid)) > budget + ALLOWANCE:
                server.kill()
                raise MemoryError(f"The front took {peak // MIB} MiB.")

    try:
        with httpx.Client(base_url=url, timeout=900, trust_env=False) as client:
            client.post(COMPLETIONS, json={"prompt": "Hi"}).raise_for_status()
            resting = memory("VmRSS", server.pid)
            with ThreadPoolExecutor(CLIENTS + 1) as pool:
                watching = pool.submit(watch)
                try:
                    list(pool.map(send, range(CLIENTS)))
                finally:
                    over.set()
                    watching.result()
        return {
            "resting": resting,
            "peak": memory("VmHWM", server.pid),
            "charged": total[0],
            "health": sorted(health),
            "outcomes": outcomes,
        }
    finally:
        server.kill()
        server.join()


if __name__ == "__main__":
    result = run(int((sys.argv[1:2] or [2048])[0]) * MIB, *map(int, sys.argv[2:4]))
    for (name, outcome), count in sorted(result["outcomes"].items(), key=str):
        print(f"{name:40} {outcome}: {count}")
    print(*(f"{name} {result[name] // MIB} MiB" for name in ("resting", "peak", "charged")), sep=", ")
    times = result["health"]
    print(f"/health: median {times[len(times) // 2]:.3f} s, worst", *(f"{each:.3f}" for each in times[-5:]))
