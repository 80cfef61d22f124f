"""The cross-checker's verdicts, with replicas whose answers are scripted."""

import asyncio

import pytest

from samebits import LLM
from samebits.cluster.crosscheck import jobs
from samebits.cluster.crosscheck.checker import CrossChecker
from samebits.cluster.options.combined import from_keywords
from samebits.cluster.options.fleet import FleetOptions
from samebits.cluster.routing import wire
from samebits.deploy.batch.command import run_batch
from samebits.errors import StartupError
from samebits.workers.messages import TokenLogprobs, Update
from samebits.workers.orders import Abort, Add, SelfCheck
from samebits.workers.ranges import INT64_MAX
from tests.support.info import engine_info
from tests.support.recording_cluster import Cluster

RIGHT, WRONG = -1.0, -1.0 - 2**-23  # one bit apart


class Checked(Cluster):
    """Each replica gives its `logprobs` in turn, and then the last one for ever."""

    def __init__(self, *logprobs, bad_digests=(), fraction=1):
        super().__init__(len(logprobs))
        self.logprobs, self.bad_digests, self.restarted = list(map(list, logprobs)), bad_digests, []
        self.checker = CrossChecker(self.router, FleetOptions(cross_check=fraction), 2**30, self.restart)
        self.findings = self.checker.findings

    def restart(self, rank, cause):
        self.restarted.append(rank)
        self.router.take_over(self.replicas[rank].close("restarting", cause), crashed=False)

    def obey(self, rank):
        while self.orders[rank]:
            for order in self.orders[rank].pop(0):
                if isinstance(order, Add):
                    script = self.logprobs[rank]
                    entry = TokenLogprobs(script.pop(0) if script[1:] else script[0], [], [])
                    update = Update(order.request.id, [5], [entry], finish_reason="length")
                elif isinstance(order, SelfCheck):
                    error = "A weight has changed." if rank in self.bad_digests else None
                    update = Update(order.id, finish_reason="error" if error else "stop", error=error)
                else:
                    continue
                self.replicas[rank].absorb(wire.Step(rank, [update], None))
        self.router.dispatch()

    async def answer(self):
        """By replica 0. Its check is then with another replica."""
        self.submit()
        self.obey(0)
        await asyncio.sleep(0)

    async def settle(self):
        for _ in range(100):  # turns of the event loop
            for rank in range(len(self.replicas)):
                self.obey(rank)
            await asyncio.sleep(0)
        assert self.checker.backlog.count == self.checker.backlog.nbytes == 0
        return {outcome: count for outcome, count in self.findings.outcomes.items() if count}


@pytest.mark.parametrize(
    ("logprobs", "bad_digests", "faults"),
    [
        (([WRONG], [RIGHT], [RIGHT]), (), [(0, "third_replica")]),
        (([WRONG], [RIGHT]), (0,), [(0, "self_check")]),
        (([RIGHT], [WRONG]), (1,), [(1, "self_check")]),
        (([WRONG, RIGHT], [RIGHT]), (), [(0, "repetition")]),
        (([RIGHT], [WRONG, RIGHT]), (), [(1, "repetition")]),
        (([RIGHT], [WRONG]), (), []),
        (([-1.0], [-2.0], [-3.0]), (0,), [(0, "self_check")]),
    ],
)
def test_the_verdict_on_a_mismatch(logprobs, bad_digests, faults):
    async def scenario():
        cluster = Checked(*logprobs, bad_digests=bad_digests)
        await cluster.answer()
        assert await cluster.settle() == {"mismatched": 1}
        assert [(fault.replica, fault.evidence) for fault in cluster.findings.faults] == faults
        assert cluster.findings.mismatches[0].at_fault == cluster.restarted == [rank for rank, _ in faults]

    asyncio.run(scenario())


def test_a_third_replica_clears_the_author_of_a_wrong_check():
    async def scenario():
        cluster = Checked([RIGHT], [RIGHT], [RIGHT])
        await cluster.answer()
        [checker] = [rank for rank, orders in enumerate(cluster.orders) if orders]
        cluster.logprobs[checker] = [WRONG]
        assert (await cluster.settle(), cluster.restarted) == ({"mismatched": 1}, [checker])

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("event", "outcome"),
    [("none", "matched"), ("pause", "matched"), ("update", "outdated"), ("crash", "failed")],
)
def test_what_interrupts_a_check_raises_no_alarm(event, outcome):
    async def scenario():
        cluster = Checked([RIGHT], [RIGHT])
        router = cluster.router
        await cluster.answer()
        [[check]] = cluster.orders[1]
        assert (check.request.expected, check.request.priority) == ((5,), INT64_MAX)
        if event == "crash":
            cluster.crash(1)
        elif event != "none":
            router.paused = True
            router.dispatch()
            assert router.quiet and cluster.orders[1][-1] == [Abort(check.request.id)]
            await asyncio.sleep(0)
            if event == "update":
                cluster.logprobs[1] = [WRONG]
                router.weights_updated(engine_info(fingerprint="later"))
            router.paused = False
        assert (await cluster.settle(), cluster.restarted) == ({outcome: 1}, [])

    asyncio.run(scenario())


def test_a_check_that_gets_no_turn_joins_the_ordinary_queue(monkeypatch):
    async def scenario():
        cluster = Checked([RIGHT], [RIGHT])
        await cluster.answer()
        for _ in range(10):  # turns of the event loop
            await asyncio.sleep(0)
        [[first], abort, [second]] = cluster.orders[1]
        assert (first.request.priority, second.request.priority) == (INT64_MAX, 0)
        assert abort == [Abort(first.request.id)]
        assert await cluster.settle() == {"matched": 1}

    monkeypatch.setattr(jobs, "PATIENCE_SECONDS", 0)
    asyncio.run(scenario())


def test_checks_are_dropped_when_open_requests_need_the_memory():
    async def scenario():
        cluster = Checked([RIGHT], [RIGHT])
        cluster.checker.free_memory = lambda: 0
        await cluster.answer()
        assert await cluster.settle() == {"dropped": 1}

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("keywords", "fault"),
    [
        ({"invariant": False}, "--no-invariant"),
        ({"data_parallel_size": 1}, "a second replica"),
        ({"cross_check": 1.5}, "from 0 to 1"),
    ],
)
def test_the_flag_is_refused_without_the_promise_or_a_second_replica(keywords, fault):
    sound = {"cross_check": 0.01, "data_parallel_size": 2}
    assert from_keywords("model", **sound).fleet.cross_check == 0.01
    with pytest.raises(StartupError, match=fault):
        from_keywords("model", **sound | keywords)


def test_the_flag_is_refused_where_decode_differs_from_prefill():
    router = Cluster(2).router
    router.info = engine_info(fingerprint="fp", decode_differs=True)
    with pytest.raises(StartupError, match="prefill and decode"):
        CrossChecker(router, FleetOptions(cross_check=1), 2**30, print)


def test_the_flag_is_refused_for_a_job(tmp_path):
    keywords = {"cross_check": 1, "data_parallel_size": 2}
    with pytest.raises(StartupError, match="samebits replay"):
        run_batch(from_keywords("model", **keywords), tmp_path / "in", tmp_path / "out")
    with pytest.raises(StartupError, match="samebits replay"):
        LLM("model", **keywords)
