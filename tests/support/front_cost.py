"""The front's CPU time for each streamed token: python -m tests.support.front_cost

256 clients, in a process of their own, stream from the real front over a scripted replica. The time is the
front's whole process, system calls and the decoding of the replica's messages included.
"""

import asyncio
import multiprocessing
import random
import selectors
import socket
import time

import uvicorn
import uvloop

from samebits.cluster.options.front import FrontOptions
from samebits.cluster.requests.intake import Intake
from samebits.cluster.routing import wire
from samebits.workers.checkpoints.locate import locate
from samebits.workers.messages import EngineStats, TokenLogprobs, Update
from tests.support.checkpoints import SMOLLM2
from tests.support.scripted_front import ScriptedFront, raw_post

CLIENTS, STEPS = 256, 200
STATS = EngineStats(running=0, waiting=0, free_blocks=0, preemptions=0, cache_hit_tokens=0, graph_replays=0)
TEXT = ("/v1/completions", {"prompt": "Hi"})
CHAT = ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]})
# A route and its body, more fields, and how many steps the front is behind.
CASES = {
    "completions": (*TEXT, {}, 1),
    "completions, 4 steps behind": (*TEXT, {}, 4),
    "chat": (*CHAT, {}, 1),
    "chat, stop strings": (*CHAT, {"stop": ["\n\n\n\nQ:", "the very end"]}, 1),
    "chat, reading for tool calls": (*CHAT, {"tools": [{"function": {"name": "f"}}]}, 1),
    "completions, 5 logprobs": (*TEXT, {"logprobs": 5}, 1),
}


def read_streams(address, route, body):
    selector = selectors.DefaultSelector()
    for _ in range(CLIENTS):
        connection = raw_post(address, route, body, receive_bytes=2**20)
        selector.register(connection, selectors.EVENT_READ)
    while selector.get_map():
        time.sleep(0.005)
        for key, _ in selector.select():
            if key.fileobj.recv(2**20).endswith(b"0\r\n\r\n"):
                selector.unregister(key.fileobj)
                key.fileobj.close()


def steps(requests):
    tokens = random.Random(0).choices(range(300, 20_000), k=2000)
    for step in range(STEPS):
        updates = []
        for request in requests:
            top = random.sample(tokens, 5)
            scores = request.sampling.logprobs and [TokenLogprobs(-0.1234567, top, [-1.2345678] * 5)]
            updates.append(
                Update(request.id, top[:1], scores, finish_reason="length" if step == STEPS - 1 else None)
            )
        yield wire.encode(wire.Step(0, updates, STATS))


async def measure(scripted, address, route, body, behind):
    """Microseconds to take in a request, and to stream a token."""
    scripted.requests = []
    body = body | {"stream": True, "max_tokens": STEPS}
    clients = multiprocessing.get_context("spawn").Process(target=read_streams, args=(address, route, body))
    clients.start()
    start = time.process_time()
    while len(scripted.requests) < CLIENTS:
        await asyncio.sleep(0.1)
    intake = time.process_time() - start
    messages = list(steps(scripted.requests))
    start = time.process_time()
    for count, message in enumerate(messages, 1):
        scripted.replica.absorb(wire.decode_report(message))
        if count % behind == 0:
            await asyncio.sleep(0.002)
    await asyncio.to_thread(clients.join)
    return intake / CLIENTS * 1e6, (time.process_time() - start) / CLIENTS / STEPS * 1e6


async def main():
    front = FrontOptions(api_key=None, tool_call_parser="hermes")
    scripted = ScriptedFront(Intake(locate(SMOLLM2, weights=False), front), front)
    server = uvicorn.Server(uvicorn.Config(scripted.app, lifespan="off", log_level="warning"))
    with socket.create_server(("127.0.0.1", 0), backlog=CLIENTS) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        for name, (route, body, more, behind) in CASES.items():
            request, token = await measure(scripted, listener.getsockname(), route, body | more, behind)
            print(f"{name:30} {token:5.1f} us a token, {request:5.0f} us a request", flush=True)
        server.should_exit = True
        await serving


if __name__ == "__main__":
    uvloop.run(main())
