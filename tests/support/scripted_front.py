"""The real front and router, over a replica that says what it is told to say."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

import httpx
import uvicorn
import uvloop

from samebits.cluster.http.app import Frontend, create_app
from samebits.cluster.http.connections import LimitedConnection
from samebits.cluster.options.fleet import FleetOptions
from samebits.cluster.routing.replica import Replica
from samebits.cluster.routing.router import Router
from samebits.cluster.routing.wire import Step
from samebits.workers.messages import EngineStats, TokenLogprobs, Update
from samebits.workers.orders import Abort, Add
from tests.support.info import engine_info

EOS = 2
INFO = engine_info(
    fingerprint="scripted", cache_blocks=100, max_model_len=200_000, vocab_size=49168, eos_token_ids=(EOS,)
)


class ScriptedFront:
    """Answers each request with `script`, in updates of `sizes` tokens. Without a script it stays silent."""

    def __init__(self, intake, front):
        self.script, self.sizes = None, [1]
        self.requests, self.aborted = [], []
        self.replica = Replica(0, 0)
        self.replica.open(self._hear, [], INFO.cache_blocks)
        router = Router([self.replica], INFO, FleetOptions(), caching=False)
        self.frontend = Frontend(model="scripted", front=front, intake=intake, router=router)
        self.app = create_app(self.frontend)
        self._speaking = set()

    def say(self, updates):
        load = {"running": self.replica.load, "waiting": 0, "free_blocks": 75}
        stats = EngineStats(**load, preemptions=0, cache_hit_tokens=0, graph_replays=0)
        self.replica.absorb(Step(0, updates, stats))

    def _hear(self, orders):
        added = [order.request for order in orders if isinstance(order, Add)]
        # Another thread that sees a request must find it with the replica, and may then change the script.
        asyncio.get_running_loop().call_soon(self.requests.extend, added)
        self.aborted += [order.id for order in orders if isinstance(order, Abort)]
        for request in added if self.script is not None else ():
            task = asyncio.create_task(self._speak(request, self.script[: request.sampling.max_tokens]))
            self._speaking.add(task)
            task.add_done_callback(self._speaking.discard)

    async def _speak(self, request, script):
        end, turn = 0, 0
        while end < len(script):
            token_ids = script[end : end + self.sizes[turn % len(self.sizes)]]
            end, turn = end + len(token_ids), turn + 1
            update = Update(request.id, token_ids)
            if request.sampling.logprobs is not None:
                update.logprobs = [TokenLogprobs(-token_id / 8, [5], [-0.5]) for token_id in token_ids]
            if end == len(script):
                update.finish_reason = "stop" if script[-1] == EOS else "length"
            self.say([update])
            await asyncio.sleep(0)


@contextmanager
def serving(scripted):
    """Yields a client of its app, which listens on loopback from a thread."""
    quiet = {"log_config": None, "access_log": False}
    server = uvicorn.Server(uvicorn.Config(scripted.app, http=LimitedConnection, lifespan="off", **quiet))
    server.config.timeout_graceful_shutdown = 1
    server.config.timeout_keep_alive = 75  # at the default, it and httpx both give up after 5 s
    scripted.loop = uvloop.new_event_loop()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        scripted.address = listener.getsockname()
        thread = threading.Thread(target=scripted.loop.run_until_complete, args=[server.serve([listener])])
        scripted.thread, scripted.connections = thread, server.server_state.connections
        thread.start()
        try:
            url = f"http://127.0.0.1:{scripted.address[1]}"
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
            scripted.loop.close()


def raw_post(address, path, body, receive_bytes=4096):
    """A connection that has sent a request, and reads nothing until its owner does."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
    connection.settimeout(120)
    connection.connect(address)
    content = json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\ncontent-length: {len(content)}"
    )
    connection.sendall(head.encode() + b"\r\n\r\n" + content)
    return connection
