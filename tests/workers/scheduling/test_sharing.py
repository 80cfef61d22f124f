"""What sequences have in common is computed once and stored once."""

import pytest

from samebits.workers.messages import Request, Sampling
from tests.support import simulation as simulated
from tests.support.simulation import Simulation, expected

pytestmark = pytest.mark.usefixtures("no_faults")

SIZE = 4
PROMPT = [1] * 7 + [0] * 7  # its last block is half full


def simulate(requests, **options):
    simulation = Simulation(**{"blocks": 64, "block_size": SIZE, "max_tokens": 64} | options)
    for request in requests:
        simulation.scheduler.add(request)
    return simulation


def samples(count=6, prompt=PROMPT, parent=0, **sampling):
    return [Request(i, prompt, Sampling(**{"max_tokens": 1} | sampling), parent=parent) for i in range(count)]


def assert_answers(simulation, requests):
    simulation.drain()
    assert [simulation.answer(request.id) for request in requests] == list(map(expected, requests))


@pytest.mark.parametrize("length", [12, 13, 14])
@pytest.mark.parametrize(("caching", "parent"), [("all", 0), ("all", None), ("prompts", None), ("none", 0)])
def test_each_further_sample_computes_one_row(length, caching, parent):
    requests = samples(20, PROMPT[:length], parent)  # more than can run at once
    simulation = simulate(requests, caching=caching)
    assert_answers(simulation, requests)
    assert simulation.rows() == length + 19


def test_without_the_prefix_cache_separate_requests_share_nothing():
    simulation = simulate(requests := samples(parent=None), caching="none")
    assert_answers(simulation, requests)
    assert simulation.rows() == 6 * len(PROMPT)


def test_another_salt_shares_nothing():
    requests = [Request(i, PROMPT, Sampling(max_tokens=1), cache_salt=str(i)) for i in range(3)]
    assert_answers(simulation := simulate(requests), requests)
    assert simulation.rows() == 3 * len(PROMPT)


def test_samples_fit_in_a_cache_that_holds_their_prompt_once():
    simulation = simulate(requests := samples(max_tokens=3), blocks=3 + 6 + 1)
    assert_answers(simulation, requests)
    assert max(len(batch.sequences) for batch in simulation.batches) == 6
    assert simulation.scheduler.preemptions == 0


def test_a_system_prompt_is_computed_once():
    tails = [[0, 0], [0, 1], [1, 0], [1, 1]]
    requests = [Request(i, PROMPT[:12] + tail, Sampling(max_tokens=1)) for i, tail in enumerate(tails)]
    assert_answers(simulation := simulate(requests), requests)
    assert simulation.rows() == 12 + 4 * 2


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_prompt_is_scored_once(max_tokens):
    simulation = simulate(requests := samples(20, prompt_logprobs=0, max_tokens=max_tokens))
    assert_answers(simulation, requests)
    scored = sum(len(each.targets) for batch in simulation.batches for each in batch.scoring)
    assert scored == len(PROMPT) - 1


@pytest.mark.parametrize("steps", range(1, 7))
def test_the_first_sample_may_be_aborted_at_any_step(steps):
    simulation = simulate(requests := samples(prompt_logprobs=0, max_tokens=4), max_tokens=6)
    for _ in range(steps):
        simulation.step()
    simulation.scheduler.abort(0)
    assert_answers(simulation, requests[1:])
    assert simulation.scheduler.blocks.forks >= 4


@pytest.mark.parametrize("position", [3, 13])
def test_a_fault_in_the_prompt_fails_every_sample(position, monkeypatch):
    monkeypatch.setattr(simulated, "is_faulty", lambda prefix: len(prefix) == position)
    requests = samples()
    assert_answers(simulation := simulate(requests), requests)
    assert {simulation.answer(request.id)[2] for request in requests} == {"error"}
