"""`--gather symm_mem`, with host memory in place of the GPUs'."""

import socket
import threading
import time
from contextlib import closing, contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch

from samebits.errors import StartupError
from samebits.workers.parallel import peer_mapping
from samebits.workers.parallel.peer_buffers import SymmetricGather
from samebits.workers.parallel.tensor import TensorParallel
from tests.support.checkpoints import FAMILIES
from tests.support.engine import DENSE, EXPERTS, LATENT, tiny_engine
from tests.support.padding import pad_steps
from tests.support.shared_buffers import SMALL_BUFFER, HostBuffers, in_shared_files
from tests.support.thread_ranks import on_threads
from tests.support.workload import REQUESTS, reference

CPU = torch.device("cpu")


def thread_buffers(group, kind=HostBuffers):
    everyones = group.share(torch.zeros(SMALL_BUFFER, dtype=torch.uint8))
    barrier = group.share(threading.Barrier(group.size, timeout=60))[0]
    return kind(everyones, group.index, barrier.wait), barrier


class OneHalf(SymmetricGather):
    def side_by_side(self, x):
        self._start = 0
        return super().side_by_side(x)


class NoFirstBarrier(SymmetricGather):
    def begin(self):
        self._start = 0


@pytest.mark.parametrize(
    ("kind", "safe"), [(SymmetricGather, True), (OneHalf, False), (NoFirstBarrier, False)]
)
def test_a_rank_that_runs_ahead_cannot_overwrite_what_a_slow_one_reads(kind, safe):
    def work(group):
        buffers, barrier = thread_buffers(group)
        gather, intact = kind(buffers), []
        for number in range(9):
            if number % 3 == 0:  # as a graph of three gathers is replayed
                gather.begin()
            result = gather.side_by_side(torch.full((2, 3, 4), 10 * number + group.index))
            while group.index == 0 and barrier.n_waiting < group.size - 1:
                time.sleep(0.001)  # until the others can go no further
            expected = torch.arange(group.size).repeat_interleave(4) + 10 * number
            intact.append(torch.equal(result, expected.expand(2, 3, -1)))
        buffers.barrier()
        return all(intact)

    assert on_threads(3, work)[0] == safe


class FlipsABit(HostBuffers):
    def write(self, x, start, stride, wanted=None):
        if self.index == 1:
            x = x.clone()
            x[..., -1, -1] ^= 1
        super().write(x, start, stride, wanted)


class WritesEveryRow(HostBuffers):
    def write(self, x, start, stride, wanted=None):
        super().write(x, start, stride)


class NeverArrives(HostBuffers):
    def barrier(self):
        if self.index == 0:
            assert self.timeout == peer_mapping.CHECK_SECONDS
            self._meet(0)


def opened_on_two_ranks(monkeypatch, kind):
    def work(group):
        try:
            return peer_mapping.open_buffers(group, group, CPU)
        except StartupError as error:
            return str(error)

    monkeypatch.setattr(peer_mapping, "map_buffers", lambda hosts, device: thread_buffers(hosts, kind)[0])
    return on_threads(2, work)


def test_buffers_that_pass_the_check_then_wait_without_a_limit(monkeypatch):
    assert [buffers.timeout for buffers in opened_on_two_ranks(monkeypatch, HostBuffers)] == [None, None]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(FlipsABit, "other bytes"), (WritesEveryRow, "other bytes"), (NeverArrives, "BrokenBarrierError")],
)
def test_a_failed_check_stops_all_ranks(monkeypatch, kind, cause):
    for message in opened_on_two_ranks(monkeypatch, kind):
        assert "check against NCCL failed" in message and cause in message
        assert message.endswith("Use --gather nccl.")


def test_a_replica_on_several_hosts_is_refused(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: threading.current_thread().name)
    assert all("on several hosts" in message for message in opened_on_two_ranks(monkeypatch, HostBuffers))


@contextmanager
def trying_to_map_host_memory():
    with patch.object(peer_mapping, "can_map", lambda device: True):
        yield lambda engine: None


@pytest.mark.slow
def test_memory_that_torch_cannot_share_is_refused_on_all_ranks(rank_pool):
    errors = rank_pool.start(DENSE, tp=2, gather="symm_mem", around=trying_to_map_host_memory)
    assert all("--gather symm_mem cannot be used: the buffer cannot be" in str(error) for error in errors)


@contextmanager
def sharing(folder, *, keep_a_result=False):
    """Finds the buffers that were mapped."""
    join = TensorParallel.join

    def careless_join(tensor, x):
        result = join(tensor, x)
        tensor.widen(x)
        return result

    def prepare(engine):
        pad_steps(engine, most_rows=16)
        for buffers in mapped:
            buffers.writes = 0
        return mapped

    with (
        in_shared_files(folder) as mapped,
        patch.object(TensorParallel, "join", careless_join if keep_a_result else join),
    ):
        yield prepare
        mapped[:] = [buffers.writes for buffers in mapped]


@pytest.mark.parametrize(
    ("family", "tp", "dp", "ep"),
    [
        (LATENT, 2, 1, False),
        (EXPERTS, 1, 2, True),
        *(pytest.param(family, 4, 1, False, marks=pytest.mark.slow) for family in FAMILIES),
        pytest.param(LATENT, 2, 1, True, marks=pytest.mark.slow),
        pytest.param(LATENT, 2, 2, True, marks=pytest.mark.slow),
    ],
)
def test_it_gives_the_bits_of_one_rank(rank_pool, tmp_path, family, tp, dp, ep):
    info, expected = reference(family)
    options = {"gather": "symm_mem", "enable_expert_parallel": ep, "around": partial(sharing, tmp_path)}
    with rank_pool.serving(family, tp=tp, dp=dp, **options) as front:
        assert front.run(REQUESTS)[0] == expected
        assert front.run(*[REQUESTS[2:]] * dp) == [expected[2:]] * dp
    assert {each.fingerprint for each in front.infos} == {info.fingerprint}
    assert all(len(writes) == (tp > 1) + ep and all(writes) for writes in front.findings)


def test_a_model_that_kept_a_result_too_long_would_fail_that_test(rank_pool, tmp_path):
    around = partial(sharing, tmp_path, keep_a_result=True)
    with rank_pool.serving(LATENT, tp=2, gather="symm_mem", around=around) as front:
        assert front.run(REQUESTS[2:]) != [reference(LATENT)[1][2:]]


def test_on_one_rank_it_has_no_effect_and_says_so(caplog):
    with closing(tiny_engine(DENSE, gather="symm_mem")) as engine:
        assert engine.info.fingerprint == reference(DENSE)[0].fingerprint
    assert "--gather symm_mem has no effect" in caplog.text


@pytest.mark.slow
def test_on_cpus_it_has_no_effect(rank_pool):
    with rank_pool.serving(LATENT, tp=2, enable_expert_parallel=True, gather="symm_mem") as front:
        assert front.run(REQUESTS) == [reference(LATENT)[1]]
