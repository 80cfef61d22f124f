"""Pauses and the two phases, with replicas that only record their orders."""

import asyncio
from dataclasses import replace

import httpx
import pytest

from samebits.cluster.fleet.control import Control
from samebits.cluster.fleet.weight_update import update_weights
from samebits.cluster.http.app import Frontend, create_app
from samebits.cluster.options.front import FrontOptions
from samebits.cluster.requests.handle import UnavailableError
from samebits.cluster.requests.intake import Intake
from samebits.cluster.routing import wire
from samebits.errors import RequestError
from samebits.workers.messages import Checkpoint, Update
from samebits.workers.orders import Abort, CommitWeights
from tests.support.recording_cluster import Cluster, in_a_loop

NEW = Checkpoint("/new")


class Controlled(Cluster):
    def __init__(self, size, **options):
        super().__init__(size, "old", **options)
        self.control = Control(self.router, self)

    async def update_weights(self, checkpoint, obsolete):
        assert not any(replica.load for replica in self.replicas)
        return replace(self.router.info, fingerprint="new")


async def still_pending(task):
    done, _ = await asyncio.wait([task], timeout=0.05)
    return not done


@in_a_loop
async def test_a_pause_lets_open_requests_finish_and_keeps_new_ones_beyond_any_deadline():
    cluster = Controlled(1, replica_wait=0)
    first = cluster.submit()
    pause = asyncio.create_task(cluster.control.pause("wait"))
    assert await still_pending(pause)
    second = cluster.submit()
    cluster.step(first, last=True)
    await pause
    placed = asyncio.create_task(second.placed())
    assert await still_pending(placed)
    cluster.router.check_health()
    cluster.control.resume()
    await placed
    assert cluster.replicas[0].handles == [second]


@in_a_loop
async def test_an_answer_that_waits_for_a_failover_ends_on_the_old_weights():
    cluster = Controlled(1)
    cluster.step(first := cluster.submit())
    cluster.crash(0)
    update = asyncio.create_task(cluster.control.update_weights(NEW))
    assert await still_pending(update)
    second = cluster.submit()
    cluster.start(0)
    assert await still_pending(update)
    assert cluster.replicas[0].handles == [first]
    cluster.step(first, last=True)
    assert await update == "new"
    assert [handle.answers[0].fingerprint for handle in (first, second)] == ["old", "new"]


@in_a_loop
async def test_an_update_goes_on_without_its_caller_and_leaves_a_pause_in_force():
    cluster = Controlled(1)
    first = cluster.submit()
    update = asyncio.create_task(cluster.control.update_weights(NEW))
    assert await still_pending(update)
    update.cancel()
    await cluster.control.pause("abort")
    second, cluster.updates = cluster.submit(), ()
    await cluster.control.needed()
    assert (cluster.router.info.fingerprint, first.over, second.begun) == ("new", True, False)


@in_a_loop
async def test_an_abort_keeps_the_tokens_so_far_also_during_a_failover():
    cluster = Controlled(1)
    cluster.step(handle := cluster.submit(choices=2), token=7)
    cluster.crash(0)
    await cluster.control.pause("abort")
    await handle.finished()
    assert [(each.token_ids, each.finish_reason) for each in handle.answers] == [
        ([7], "abort"),
        ([], "abort"),
    ]
    cluster.start(0)
    assert cluster.replicas[0].load == 0


@in_a_loop
async def test_a_kept_answer_goes_on_first_and_takes_no_token_that_crossed_the_pause():
    cluster = Controlled(1)
    cluster.step(first := cluster.submit(), token=7)
    old_id = first.answers[0].request.id
    await cluster.control.pause("keep")
    assert (cluster.orders[0][-1], cluster.replicas[0].load) == ([Abort(old_id)], 0)
    second = cluster.submit()
    cluster.control.resume()
    assert cluster.replicas[0].handles == [first, second]
    assert cluster.orders[0][-2][0].request.answered == (7,)
    cluster.replicas[0].absorb(wire.Step(0, [Update(old_id, [8])], None))
    cluster.step(first, token=9, last=True)
    assert (first.answers[0].token_ids, first.answers[0].spans_an_update) == ([7, 9], False)


@in_a_loop
async def test_answers_are_kept_over_an_update_also_during_a_failover_or_an_early_resume():
    cluster = Controlled(1)
    cluster.step(handle := cluster.submit(choices=3))
    cluster.step(handle, index=1, last=True)
    cluster.crash(0)
    await cluster.control.pause("keep")
    cluster.start(0)
    cluster.router.updating = True
    cluster.control.resume()
    assert await cluster.control.update_weights(NEW) == "new"
    for index in (0, 2):
        cluster.step(handle, index=index, last=True)
    assert [(each.spans_an_update, each.weight_spans) for each in handle.answers] == [
        (True, [(0, 1, "old"), (1, 2, "new")]),
        (False, [(0, 1, "old")]),
        (True, [(0, 1, "new")]),
    ]


@in_a_loop
async def test_after_a_resume_an_update_waits_for_the_answers_that_were_kept():
    cluster = Controlled(1)
    cluster.step(handle := cluster.submit())
    await cluster.control.pause("keep")
    cluster.crash(0)
    cluster.control.resume()
    update = asyncio.create_task(cluster.control.update_weights(NEW))
    assert await still_pending(update)
    cluster.start(0)
    cluster.step(handle, last=True)
    await update
    assert handle.answers[0].weight_spans == [(0, 2, "old")]


@in_a_loop
async def test_a_kept_answer_can_be_aborted_or_left():
    cluster = Controlled(1)
    cluster.step(aborted := cluster.submit(), token=7)
    left = cluster.submit()
    await cluster.control.pause("keep")
    cluster.router.release(left)
    await cluster.control.pause("abort")
    cluster.control.resume()
    assert (aborted.answers[0].token_ids, aborted.answers[0].finish_reason) == ([7], "abort")
    assert cluster.replicas[0].load == 0


@in_a_loop
async def test_a_shutdown_ends_a_pause():
    cluster = Controlled(1, drain_timeout=0)
    await cluster.control.pause("wait")
    handle = cluster.submit()
    await cluster.router.drain()
    assert handle.begun


@in_a_loop
async def test_the_routes_need_the_flag_and_the_key():
    async def post(route, **options):
        cluster, front = Controlled(1), FrontOptions(**{"api_key": None} | options)
        parts = {"intake": Intake(None), "router": cluster.router, "control": cluster.control}
        transport = httpx.ASGITransport(create_app(Frontend(model="m", front=front, **parts)))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            return await client.post(route)

    pushes = ("/init_weight_transfer_engine", "/start_weight_update", "/finish_weight_update")
    for route in ("/pause", "/resume", "/update_weights", "/reset_prefix_cache", *pushes):
        response = await post(route)
        assert (response.status_code, "--enable-weight-updates" in response.text) == (404, True)
        assert (await post(route, enable_weight_updates=True, api_key="key")).status_code == 401
    reply = (await post("/pause", enable_weight_updates=True)).json()
    assert reply == {"paused": True, "system_fingerprint": "old"}


class Answering:
    """A group that gives these reports in turn. None is its death."""

    def __init__(self, *reports):
        self.reports, self.wrote = list(reports), False

    async def ask(self, order):
        self.wrote |= order == CommitWeights()
        report = self.reports.pop(0)
        return report and [wire.WeightsReport(0, *report)]


@pytest.mark.parametrize(
    ("report", "error", "message"),
    [
        ((None, "It is damaged."), RequestError, "It is damaged"),
        (("other",), RequestError, "different ones in /new"),
        (None, UnavailableError, "lost during the check"),
    ],
)
def test_no_group_writes_unless_all_agree(report, error, message):
    groups = [Answering(("new",)), Answering(report)]
    with pytest.raises(error, match=message):
        asyncio.run(update_weights(groups, NEW))
    assert not any(group.wrote for group in groups)


def test_an_update_counts_if_any_group_survives_the_write():
    assert (
        asyncio.run(update_weights([Answering(("new",), None), Answering(("new",), ("new",))], NEW)) == "new"
    )
    with pytest.raises(UnavailableError, match="restart with the old weights"):
        asyncio.run(update_weights([Answering(("new",), None)], NEW))


@in_a_loop
async def test_requests_wait_out_a_sleep_beyond_any_deadline_and_a_shutdown_ends_their_wait():
    cluster, released = Controlled(1, replica_wait=0), []

    async def release(parts):
        assert not cluster.replicas[0].load
        released.append(parts)

    cluster.release, control, first = release, cluster.control, cluster.submit()
    sleep = asyncio.create_task(control.sleep(1))
    assert await still_pending(sleep)
    cluster.step(first, last=True)
    await sleep
    cluster.crash(0)
    second = cluster.submit()
    wake = asyncio.create_task(control.wake_up(["weights"]))
    assert await still_pending(wake)
    cluster.start(0)
    await wake
    control.resume()
    assert not second.begun and not second.over
    await control.wake_up(None)
    assert second.begun and released == [("weights", "kv_cache"), ("kv_cache",), ()]

    await control.sleep(1, "keep")
    drain = asyncio.create_task(cluster.router.drain())
    with pytest.raises(UnavailableError, match="shutting down"):
        await second.finished()
    drain.cancel()
