"""The router's decisions, with replicas that only record their orders."""

import asyncio
import functools
import inspect
import itertools

import pytest

from samebits.cluster.fleet import wire
from samebits.cluster.fleet.replica import Replica
from samebits.cluster.fleet_options import FleetOptions
from samebits.cluster.router import Router
from samebits.cluster.text.answer import Answer
from samebits.cluster.text.params import SamplingParams
from samebits.cluster.text.tokenizer import Prompt
from samebits.cluster.ticket import AnswerError, UnavailableError
from samebits.kernels.errors import RequestError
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
            self.orders[rank].append(wire.decode_orders(wire.encode(orders)))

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

    def step(self, ticket, token=5, index=0, last=False):
        update = Update(ticket.answers[index].request.id, [token], finish_reason="length" if last else None)
        self.replicas[ticket.holder].absorb(wire.Step(0, [update], None))
        self.router.dispatch()

    def rank_of(self, *arguments, **keywords):
        """For a request that is over at once."""
        self.router.release(ticket := self.submit(*arguments, **keywords))
        return ticket.rank


def in_a_loop(test):
    assert inspect.iscoroutinefunction(test)
    return functools.wraps(test)(lambda: asyncio.run(test()))


@in_a_loop
async def test_invariant_requests_go_to_the_lowest_live_rank_and_others_to_the_least_loaded():
    cluster = Cluster(3)
    assert [cluster.submit().rank for _ in range(3)] == [0, 0, 0]
    assert [cluster.submit(invariant=False).rank for _ in range(4)] == [1, 2, 1, 2]
    cluster.crash(0)
    assert cluster.submit().rank == 1
    cluster.start(0)
    assert cluster.submit().rank == 0

    plain = Cluster(2, fingerprint=None)
    assert [plain.submit().rank for _ in range(4)] == [0, 1, 0, 1]
    with pytest.raises(RequestError, match="--no-invariant"):
        plain.submit(invariant=True)


@in_a_loop
async def test_spread_follows_a_prefix_until_the_load_outweighs_it():
    cluster, shared = Cluster(2, invariant_routing="spread"), list(range(600))
    assert [cluster.rank_of([token]) for token in range(4)] == [0, 1, 0, 1]
    assert [cluster.rank_of([*shared, token]) for token in range(4)] == [0, 0, 0, 0]
    assert cluster.rank_of(shared, salt="another tenant") == 1
    assert [cluster.submit(shared).rank for _ in range(4)] == [0, 0, 0, 1]


@in_a_loop
async def test_spread_forgets_what_a_cache_cannot_hold_and_what_a_restart_empties():
    cluster, first = Cluster(2, invariant_routing="spread"), [1] * 600
    assert [cluster.rank_of(first) for _ in range(3)] == [0, 0, 0]
    cluster.crash(0)
    cluster.start(0)
    assert cluster.rank_of(first) == 1
    assert [cluster.rank_of([token] * 1024) for token in (2, 3)] == [1, 1]
    assert cluster.rank_of(first) == 0


@in_a_loop
async def test_only_what_is_missing_is_asked_of_the_next_replica():
    cluster = Cluster(2)
    ticket = cluster.submit(choices=3)
    cluster.step(ticket, 5, index=0, last=True)
    cluster.step(ticket, 6, index=1)
    cluster.step(ticket, 7, index=1)
    cluster.crash(0)
    [orders] = cluster.orders[1]
    assert [(each.id, each.answered) for each in orders.add] == [
        (ticket.answers[1].request.id, (6, 7)),
        (ticket.answers[2].request.id, ()),
    ]
    assert (ticket.rank, ticket.holder, cluster.router.failovers) == (0, 1, 1)
    cluster.router.release(ticket)
    assert cluster.orders[1][-1].abort == [each.id for each in orders.add]


@in_a_loop
async def test_with_no_replica_a_request_waits_for_one_and_then_gives_up():
    cluster = Cluster(1, replica_wait=0.05)
    cluster.crash(0)
    with pytest.raises(UnavailableError, match="died"):
        cluster.router.check_health()
    with pytest.raises(UnavailableError, match=r"died.*within 0\.05 s"):
        await cluster.submit().placed()

    leaver, stayer = cluster.submit(), cluster.submit()
    cluster.router.release(leaver)
    cluster.start(0)
    await stayer.placed()
    assert cluster.replicas[0].tickets == [stayer]

    cluster.crash(0, "failed")
    with pytest.raises(UnavailableError):
        await stayer.finished()
    assert cluster.router.hopeless == "It died."


@in_a_loop
async def test_a_request_that_was_held_back_gets_the_whole_wait_once_its_replica_dies():
    cluster = Cluster(1, replica_wait=600)
    cluster.router.paused = True
    ticket = cluster.submit()
    cluster.crash(0)
    cluster.router._expire(ticket)  # as if it had been held back for those 600 s
    assert not ticket.over
    cluster.replicas[0].lost_at -= 600
    cluster.router._expire(ticket)
    assert ticket.over


@in_a_loop
async def test_a_request_that_gains_tokens_between_crashes_is_never_blamed():
    cluster = Cluster(1)
    ticket = cluster.submit()
    for _ in range(5):
        cluster.crash(0)
        cluster.start(0)
        cluster.step(ticket)
    assert not ticket.over


@in_a_loop
async def test_a_request_that_crashes_twice_at_one_token_fails_alone():
    cluster = Cluster(2)
    poison, bystander = cluster.submit(), cluster.submit()
    cluster.crash(0)
    cluster.step(bystander)
    cluster.crash(1)
    with pytest.raises(AnswerError, match="twice"):
        await poison.finished()
    cluster.start(0)
    assert cluster.replicas[0].tickets == [bystander]


@in_a_loop
async def test_replicas_that_are_lost_together_are_not_blamed_on_the_request_that_tried_each():
    cluster = Cluster(3)
    ticket = cluster.submit()
    for rank in range(3):
        cluster.crash(rank)
    cluster.start(0)
    assert cluster.replicas[0].tickets == [ticket]


@in_a_loop
async def test_several_suspects_start_one_at_a_time():
    cluster = Cluster(1)
    first, poison, last = (cluster.submit() for _ in range(3))
    for _ in range(2):
        cluster.crash(0)
        cluster.start(0)
    newcomer = cluster.submit()
    assert cluster.replicas[0].tickets == [first]
    cluster.step(first)
    assert cluster.replicas[0].tickets == [first, poison]
    cluster.crash(0)
    cluster.start(0)
    assert [ticket.over for ticket in (first, poison, last, newcomer)] == [False, True, False, False]
    cluster.step(first)
    cluster.step(last)
    assert cluster.replicas[0].tickets == [first, last, newcomer]


@in_a_loop
async def test_draining_refuses_new_requests_and_waits_for_open_ones():
    cluster = Cluster(1)
    ticket = cluster.submit()
    draining = asyncio.create_task(cluster.router.drain())
    await asyncio.sleep(0.01)
    for refused in (cluster.submit, cluster.router.check_health):
        with pytest.raises(UnavailableError, match="shutting down"):
            refused()
    assert not draining.done()
    cluster.router.release(ticket)
    await asyncio.wait_for(draining, 5)

    impatient = Cluster(1, drain_timeout=0.01)
    ticket = impatient.submit()
    await impatient.router.drain()
    impatient.router.close()
    with pytest.raises(UnavailableError, match="shutting down"):
        await ticket.finished()


@in_a_loop
async def test_a_request_that_the_wire_cannot_carry_harms_no_other():
    cluster = Cluster(1)
    with pytest.raises(RequestError):
        await cluster.submit(salt="\ud800").placed()
    ticket = cluster.submit()
    assert cluster.replicas[0].tickets == [ticket]
