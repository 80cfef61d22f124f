"""What windows free, and where recurrent states are cached."""

import random

import pytest

from samebits.kernels.attention.groups import NO_BLOCK, CacheGroups
from samebits.workers.messages import Request, Sampling
from tests.support.simulation import Simulation, expected

pytestmark = pytest.mark.usefixtures("no_faults")
SIZE, WINDOW = 16, 40
STATES = CacheGroups(state_blocks=3, state_lag=29)


def tokens(count, seed=0):
    return random.Random(seed).choices((0, 1), k=count)


def simulate(groups, blocks=200, **options):
    return Simulation(**{"blocks": blocks, "block_size": SIZE, "max_tokens": 64, "groups": groups} | options)


@pytest.mark.parametrize("prompt", [1, 9 * WINDOW])
def test_at_ten_times_its_window_a_layer_holds_no_more_blocks(prompt):
    simulation, held = simulate(CacheGroups((0, WINDOW), key_tile=SIZE), max_tokens=8), []
    simulation.scheduler.add(Request(0, tokens(prompt), Sampling(max_tokens=10 * WINDOW - prompt)))
    while simulation.scheduler.busy:
        simulation.step()
        for sequence in simulation.scheduler.running.values():
            held.append(
                (sequence.computed, [len(table) - table.count(NO_BLOCK) for table in sequence.tables])
            )
    early = max(windowed for position, (_, windowed) in held if position <= 3 * WINDOW)
    assert max(windowed for _, (_, windowed) in held) == early <= 6
    assert held[-1][1][0] == 10 * WINDOW // SIZE  # the control: a layer without a window


def test_a_sequence_runs_in_a_pool_far_shorter_than_it_if_all_layers_have_windows():
    groups = CacheGroups((WINDOW,), key_tile=SIZE)
    simulation = simulate(groups, blocks := groups.most_blocks(2000, 64, SIZE))
    simulation.scheduler.add(request := Request(0, tokens(1900), Sampling(max_tokens=100)))
    simulation.drain()
    assert simulation.answer(0) == expected(request)
    assert blocks < 16 and not simulation.scheduler.preemptions


def test_a_hit_needs_only_the_window_before_it():
    simulation, prompt = simulate(CacheGroups((0, WINDOW), key_tile=SIZE), blocks=45), tokens(400)
    assert [simulation.serve(0, prompt), simulation.serve(1, prompt + tokens(5))] == [0, 400]
    # The window's blocks for this one were evicted long ago.
    assert simulation.serve(2, prompt[:100]) == 0


def test_a_second_turn_starts_from_the_state_near_the_end_of_the_first_answer():
    simulation, prompt = simulate(STATES), tokens(100)
    simulation.serve(0, prompt, max_tokens=70)
    assert simulation.serve(1, prompt + simulation.answer(0)[0] + tokens(20)) == 160


@pytest.mark.parametrize("length", range(96, 96 + SIZE))
def test_a_second_turn_that_rewrites_the_answers_opening_starts_near_the_end_of_the_first_prompt(length):
    simulation, prompt = simulate(STATES), tokens(length)
    simulation.serve(0, prompt, max_tokens=30)
    changed = [*prompt[:-4], *(1 - token for token in prompt[-4:])]
    assert length - 4 - 2 * SIZE < simulation.serve(1, changed + tokens(20)) <= length - 4


def test_a_common_system_prompt_is_computed_twice_however_many_share_it():
    simulation, system = simulate(STATES, blocks=400), tokens(20 * SIZE)
    requests = [Request(i, system + tokens(50, i + 1), Sampling(max_tokens=2)) for i in range(8)]
    for request in requests:
        simulation.scheduler.add(request)
    simulation.drain()
    assert [simulation.answer(request.id) for request in requests] == list(map(expected, requests))
    assert simulation.rows() == 2 * len(system) + 6 * STATES.state_span + 8 * 51


@pytest.mark.parametrize("groups", [STATES, CacheGroups((0, WINDOW))])
@pytest.mark.parametrize("caching", ["all", "none"])
def test_samples_of_one_prompt_compute_one_row_of_it_each(groups, caching):
    simulation = simulate(groups, caching=caching)
    for index in range(6):
        simulation.scheduler.add(Request(index, tokens(150), Sampling(max_tokens=1), parent=0))
    simulation.drain()
    assert simulation.rows() == 150 + 5


def test_long_prompts_wait_for_room_for_their_windows_and_do_not_start_over():
    simulation = simulate(CacheGroups((0, *[WINDOW] * 3), key_tile=SIZE), blocks=120, caching="none")
    for index in range(6):
        simulation.scheduler.add(Request(index, tokens(390, index), Sampling(max_tokens=8)))
    simulation.drain()
    assert simulation.rows() == 6 * (390 + 7)
