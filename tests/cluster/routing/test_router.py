"""The router's decisions, with replicas that only record their orders."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from samebits.cluster.requests.handle import AnswerError, UnavailableError
from samebits.errors import RequestError
from samebits.workers.orders import Abort
from tests.support.recording_cluster import Cluster, in_a_loop


@pytest.fixture(autouse=True)
def long_after_boot(monkeypatch):
    """The clock counts from the boot, and tests date events back by many minutes."""
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 10_000)
    for module in ("router", "replica"):
        monkeypatch.setattr(f"samebits.cluster.routing.{module}.time", clock)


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
    assert [cluster.submit([*shared, 9, token]).rank for token in range(4)] == [0, 0, 0, 1]


@in_a_loop
async def test_spread_keeps_equal_prompts_together_unless_a_replica_would_idle():
    cluster = Cluster(2, invariant_routing="spread")
    ranks = [[cluster.submit([token] * 70).rank for _ in range(8)] for token in range(3)]
    assert ranks == [[0, 1] * 4, [0] * 8, [1] * 8]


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
    handle = cluster.submit(choices=3)
    cluster.step(handle, 5, index=0, last=True)
    cluster.step(handle, 6, index=1)
    cluster.step(handle, 7, index=1)
    cluster.crash(0)
    [orders] = cluster.orders[1]
    assert [(each.request.id, each.request.answered) for each in orders] == [
        (handle.answers[1].request.id, (6, 7)),
        (handle.answers[2].request.id, ()),
    ]
    assert (handle.rank, handle.holder, cluster.router.failovers) == (0, 1, 1)
    cluster.router.release(handle)
    assert cluster.orders[1][-1] == [Abort(each.request.id) for each in orders]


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
    assert cluster.replicas[0].handles == [stayer]

    cluster.crash(0, "failed")
    with pytest.raises(UnavailableError):
        await stayer.finished()
    assert cluster.router.fatal_error == "It died."


@in_a_loop
async def test_a_request_waits_for_as_long_as_loading_makes_progress():
    cluster = Cluster(1, replica_wait=120)
    cluster.crash(0)
    handle, [replica] = cluster.submit(), cluster.replicas
    replica.lost_at -= 1000
    replica.progressed("Loading the weights: 90%.")
    cluster.router._expire(handle)
    assert not handle.over
    with pytest.raises(UnavailableError, match=r"died\. Loading the weights: 90%"):
        cluster.router.check_health()
    replica.progressed_at -= 121
    cluster.router._expire(handle)
    with pytest.raises(UnavailableError, match="made progress within 120 s"):
        await handle.placed()


@in_a_loop
async def test_a_request_that_was_held_back_gets_the_whole_wait_once_its_replica_dies():
    cluster = Cluster(1, replica_wait=600)
    cluster.router.paused = True
    handle = cluster.submit()
    cluster.crash(0)
    cluster.router._expire(handle)  # as if it had been held back for those 600 s
    assert not handle.over
    cluster.replicas[0].lost_at -= 600
    cluster.router._expire(handle)
    assert handle.over


@in_a_loop
async def test_a_request_that_gains_tokens_between_crashes_is_never_blamed():
    cluster = Cluster(1)
    handle = cluster.submit()
    for _ in range(5):
        cluster.crash(0)
        cluster.start(0)
        cluster.step(handle)
    assert not handle.over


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
    assert cluster.replicas[0].handles == [bystander]


@in_a_loop
async def test_replicas_that_are_lost_together_are_not_blamed_on_the_request_that_tried_each():
    cluster = Cluster(3)
    handle = cluster.submit()
    for rank in range(3):
        cluster.crash(rank)
    cluster.start(0)
    assert cluster.replicas[0].handles == [handle]


@in_a_loop
async def test_several_suspects_start_one_at_a_time():
    cluster = Cluster(1)
    first, poison, last = (cluster.submit() for _ in range(3))
    for _ in range(2):
        cluster.crash(0)
        cluster.start(0)
    newcomer = cluster.submit()
    assert cluster.replicas[0].handles == [first]
    cluster.step(first)
    assert cluster.replicas[0].handles == [first, poison]
    cluster.crash(0)
    cluster.start(0)
    assert [handle.over for handle in (first, poison, last, newcomer)] == [False, True, False, False]
    cluster.step(first)
    cluster.step(last)
    assert cluster.replicas[0].handles == [first, last, newcomer]


@in_a_loop
async def test_draining_refuses_new_requests_and_waits_for_open_ones():
    cluster = Cluster(1)
    handle = cluster.submit()
    draining = asyncio.create_task(cluster.router.drain())
    await asyncio.sleep(0.01)
    for refused in (cluster.submit, cluster.router.check_health):
        with pytest.raises(UnavailableError, match="shutting down"):
            refused()
    assert not draining.done()
    cluster.router.release(handle)
    await asyncio.wait_for(draining, 5)

    impatient = Cluster(1, drain_timeout=0.01)
    handle = impatient.submit()
    await impatient.router.drain()
    impatient.router.close()
    with pytest.raises(UnavailableError, match="shutting down"):
        await handle.finished()


@in_a_loop
async def test_a_request_that_the_wire_cannot_carry_harms_no_other():
    cluster = Cluster(1)
    with pytest.raises(RequestError):
        await cluster.submit(salt="\ud800").placed()
    handle = cluster.submit()
    assert cluster.replicas[0].handles == [handle]
