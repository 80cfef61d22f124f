"""A router over replicas that only record their orders."""

import asyncio
import functools
import inspect
import itertools

from samebits.cluster.options.fleet import FleetOptions
from samebits.cluster.requests.answer import Answer
from samebits.cluster.requests.params import SamplingParams
from samebits.cluster.routing import wire
from samebits.cluster.routing.replica import Replica
from samebits.cluster.routing.router import Router
from samebits.cluster.text.tokenizer import Prompt
from samebits.workers.messages import Request, Sampling, Update
from tests.support.info import engine_info

IDS = itertools.count()


class Cluster:
    def __init__(self, size, fingerprint="fp", **options):
        info = engine_info(fingerprint=fingerprint)
        self.replicas = [Replica(rank, rank) for rank in range(size)]
        self.router = Router(self.replicas, info, FleetOptions(**options), caching=True)
        self.orders = [[] for _ in range(size)]
        for rank in range(size):
            self.start(rank)

    def start(self, rank):
        def send(orders):
            self.orders[rank].append(wire.decode_message(wire.encode_message(wire.Message(orders))).orders)

        self.replicas[rank].open(send, [], engine_info().cache_blocks)
        self.router.dispatch()

    def crash(self, rank, state="restarting"):
        self.router.take_over(self.replicas[rank].close(state, "It died."))

    def submit(self, prompt=(1,), invariant=None, choices=1, salt=None):
        requests = [
            Request(next(IDS), list(prompt), Sampling(max_tokens=9), (), salt) for _ in range(choices)
        ]
        answers = [Answer(request, Prompt(request.prompt), SamplingParams(), None) for request in requests]
        return self.router.submit(answers, invariant)

    def step(self, handle, token=5, index=0, last=False):
        update = Update(handle.answers[index].request.id, [token], finish_reason="length" if last else None)
        self.replicas[handle.holder].absorb(wire.Step(0, [update], None))
        self.router.dispatch()

    def rank_of(self, *arguments, **keywords):
        """For a request that is over at once."""
        self.router.release(handle := self.submit(*arguments, **keywords))
        return handle.rank


def in_a_loop(test):
    assert inspect.iscoroutinefunction(test)
    return functools.wraps(test)(lambda: asyncio.run(test()))
