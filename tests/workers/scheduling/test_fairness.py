"""Who waits for whom, counted in steps."""

import pytest

from samebits.workers.messages import Request, Sampling
from tests.support.simulation import Simulation, expected

pytestmark = pytest.mark.usefixtures("no_faults")

SHORT = Request(1000, [0, 1, 1], Sampling(max_tokens=2))
ALONE = 3  # the steps until SHORT has its answer on an idle replica


def steps_beside(others, request, **options):
    """How long `request` takes if it comes while the `others` run. All must get their answers."""
    simulation = Simulation(**{"blocks": 400, "max_sequences": 16} | options)
    for other in others:
        simulation.scheduler.add(other)
    for _ in range(4):
        simulation.step()
    simulation.scheduler.add(request)
    steps = 0
    while not any(update.finish_reason for update in simulation.updates[request.id]):
        simulation.step()
        steps += 1
    simulation.drain()
    assert all(simulation.answer(each.id) == expected(each) for each in [*others, request])
    return steps


def crowd(**fields):
    return [Request(i, [1, 1], Sampling(max_tokens=20), **fields) for i in range(40)]


def test_many_samples_hold_up_no_other_request():
    assert steps_beside([], SHORT) == ALONE
    assert steps_beside(crowd(parent=0), SHORT) == ALONE


def test_control_as_many_separate_requests_keep_their_turn():
    assert steps_beside(crowd(), SHORT) > 30


def test_many_samples_give_up_blocks_too():
    assert steps_beside(crowd(parent=0), SHORT, blocks=16, block_size=2, max_sequences=32) <= 2 * ALONE


def test_long_prompts_hold_up_no_short_one():
    long = [Request(i, [i % 2] * 150 + [i // 2], Sampling(max_tokens=1)) for i in range(3)]
    assert steps_beside(long, SHORT) == ALONE


def test_short_prompts_leave_a_long_one_half_of_each_step():
    simulation = Simulation(blocks=400, max_sequences=16, caching="none")
    simulation.scheduler.add(Request(0, [1] * 80, Sampling(max_tokens=1)))
    for step in range(10):
        for index in range(4):
            simulation.scheduler.add(Request(1 + 4 * step + index, [0] * 8, Sampling(max_tokens=1)))
        simulation.step()
    assert simulation.rows(0) == 80


def test_a_lower_priority_number_goes_first():
    assert steps_beside(crowd(priority=1), SHORT) == ALONE
    assert steps_beside(crowd(priority=-1, parent=0), SHORT) > 30


def test_groups_within_their_share_run_whole():
    simulation = Simulation(blocks=400, max_sequences=32, max_tokens=64)
    for i in range(80):
        simulation.scheduler.add(Request(i, [1], Sampling(max_tokens=5), parent=i // 4))
    simulation.step()
    assert list(simulation.scheduler.running) == list(range(32))
