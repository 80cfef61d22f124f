"""Replicas that share their experts, under unequal loads. Cases run eagerly, and padded as in a graph."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from samebits.workers.execution.lockstep import Lockstep
from samebits.workers.models.decoder import Experts
from samebits.workers.parallel import experts
from samebits.workers.parallel.communicator import Communicator
from samebits.workers.scheduling.batch import Batch
from tests.support.engine import EXPERTS, LATENT
from tests.support.padding import pad_steps
from tests.support.workload import REQUESTS, alone, copy_with, prompt_error, reference, request

both_ways = pytest.mark.parametrize("pad", [False, True], ids=["exact", "padded"])


@contextmanager
def watching(pad):
    """Finds each step's (tokens, sequences), and the experts that this rank ran."""
    steps, used, agree, run = [], set(), Lockstep.agree, Experts.__call__

    def watched_agree(lockstep, batch, **options):
        steps.append((len(batch.token_ids), len(batch.sequences)))
        agree(lockstep, batch, **options)

    def watched_run(here, kernels, x, expert_ids):
        used.update(expert_ids[expert_ids >= 0].tolist())
        return run(here, kernels, x, expert_ids)

    def prepare(engine):
        if pad:
            pad_steps(engine, most_rows=32)
        used.clear()
        return steps, used

    with patch.object(Lockstep, "agree", watched_agree), patch.object(Experts, "__call__", watched_run):
        yield prepare


def serving(rank_pool, family, pad, **options):
    return rank_pool.serving(family, dp=2, around=partial(watching, pad), **options)


@both_ways
def test_an_idle_replica_serves_its_experts_and_can_then_take_a_turn(rank_pool, pad):
    _, expected = reference(EXPERTS)
    with serving(rank_pool, EXPERTS, pad) as front:
        assert front.run(REQUESTS, []) == [expected, []]
        assert front.run([], []) == [[], []]
        assert front.run([], REQUESTS[:1]) == [[], expected[:1]]
    (busy, _), (idle, used) = front.findings
    assert len(busy) == len(idle)
    assert idle[:5] == [(0, 0)] * 5 and len(used) == 8


@both_ways
def test_one_replica_prefills_while_the_other_decodes(rank_pool, pad):
    decoding, prefilling = request(0, 2, 8), request(1, 64 + 20, 1)
    with serving(rank_pool, LATENT, pad) as front:
        answers = front.run([decoding], [(2, prefilling)])
    assert answers == [[answer] for answer in alone(LATENT, [decoding, prefilling])[1]]
    (first, _), (second, _) = front.findings
    assert (first[2:4], second[2:4]) == ([(1, 1), (1, 1)], [(64, 1), (20, 1)])


@both_ways
def test_every_token_may_go_to_one_expert(rank_pool, pad, tmp_path):
    def favour(tensors):
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][13] = 100

    model = copy_with(tmp_path, LATENT, favour, num_experts_per_tok=1)
    _, expected = alone(LATENT, REQUESTS, model=model)
    with serving(rank_pool, LATENT, pad, model=model) as front:
        assert front.run(REQUESTS, REQUESTS) == [expected, expected]
    assert [used for _, used in front.findings] == [set(), {13 - 8}]


@contextmanager
def with_a_buffer_of_40_rows():
    """Finds the graphs' rows, and the most rows that this rank's experts got at once."""
    most, run = [0], Experts.__call__

    def watched_run(here, kernels, x, expert_ids):
        most[0] = max(most[0], expert_ids.numel())
        return run(here, kernels, x, expert_ids)

    def prepare(engine):
        pad_steps(engine, most_rows=16)
        return {rows for rows, _ in engine.runner.graphs._graphs}, most

    with patch.object(experts, "BUFFER_BYTES", 40 * 256 * 2), patch.object(Experts, "__call__", watched_run):
        yield prepare


def test_steps_too_large_for_the_buffer_get_no_graph_and_go_in_rounds(rank_pool):
    _, expected = reference(EXPERTS)
    with rank_pool.serving(EXPERTS, dp=2, around=with_a_buffer_of_40_rows) as front:
        assert front.run(REQUESTS, REQUESTS[:1]) == [expected, expected[:1]]
    for graph_rows, [most] in front.findings:
        assert graph_rows == {1, 2, 4} and 32 < most <= 40


def test_idle_ranks_spin_no_core_and_listen_on_loopback_alone(rank_pool):
    import psutil  # a GPU host may lack it

    from tests.support.server import wait_for

    _, expected = reference(EXPERTS)
    with rank_pool.serving(EXPERTS, tp=2, dp=2) as front:
        assert front.run(REQUESTS[2:]) == [expected[2:], []]
        processes = [psutil.Process(pid) for pid in front.pids]
        # The other ranks may still be in their last step, or collecting garbage.
        wait_for(lambda: all(each.cpu_percent(0.3) < 5 for each in processes), "idle ranks to sleep")
        addresses = {each.laddr.ip for process in processes for each in process.net_connections()}
        assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
        assert front.run([], REQUESTS[2:]) == [[], expected[2:]]


def test_without_invariance_an_idle_replica_serves_its_experts_too(rank_pool):
    with rank_pool.serving(LATENT, dp=2, invariant=False) as front:
        answers, _ = front.run(REQUESTS, [])
    assert 0 < prompt_error(answers, reference(LATENT)[1]) < 0.15


def test_replicas_do_not_sleep_while_a_message_is_on_its_way_to_one_of_them():
    class Peer:
        """Stands for a group of two, whose other rank is idle and has heard message 2."""

        size = 2

        def gather(self, report):
            return torch.stack([report, torch.tensor([0, 1, 0, 2])])

    lockstep = Lockstep(SimpleNamespace(everyone=Peer(), replica=Communicator()), expert_steps=object())
    for number, awake in ((1, True), (2, False)):
        lockstep.heard(number)
        assert lockstep.awake
        lockstep.agree(Batch(16), working=False)
        assert lockstep.awake == awake
