"""The scheduler against a plain loop."""

import random
from collections import Counter

import pytest

from samebits.errors import RequestError
from samebits.kernels.attention.groups import ALL_KEYS, CacheGroups
from samebits.workers.config import Speculation
from samebits.workers.messages import Request, Sampling
from tests.support.simulation import Simulation, expected

LENGTH = 24
GROUPS = {
    "windows": CacheGroups((0, 3, 3), key_tile=2),
    "windows alone": CacheGroups((5,), key_tile=2),
    "states": CacheGroups(state_blocks=2, state_lag=3, state_span=1),
    "states with spans": CacheGroups(state_blocks=1, state_lag=5, state_span=2),
}


def random_request(rng, request_id, earlier):
    prompt = rng.choices((0, 1), k=rng.randint(1, 12))
    if earlier and rng.random() < 0.5:
        other = rng.choice(earlier)
        prompt = (other.prompt + expected(other)[0] + prompt)[: rng.randint(1, LENGTH)]
    elif earlier and rng.random() < 0.6:
        prompt = earlier[-1].prompt
    sampling = Sampling(
        max_tokens=rng.randint(0, LENGTH - len(prompt)),
        stop_token_ids=rng.choice([(), (), (1,)]),
        prompt_logprobs=rng.choice([None, None, 0]),
    )
    priority, parent = rng.choice([0, 0, 0, -1, 1]), rng.choice([None, -1, -1, -2])
    return Request(request_id, prompt, sampling, priority=priority, parent=parent)


@pytest.mark.parametrize(
    ("caching", "speculation", "kind"),
    [
        ("prompts", None, "keys"),
        *(
            (*mode, kind)
            for kind in ("keys", *GROUPS)
            for mode in [("all", None), ("none", None), ("all", Speculation(4, 1, 3))]
        ),
    ],
)
def test_random_workloads_get_the_answers_of_a_plain_loop(caching, speculation, kind):
    seen, groups = Counter(), GROUPS.get(kind, ALL_KEYS)
    for seed in range(120):
        rng = random.Random(seed)
        size = rng.randint(1, 4)
        spare, sequences, tokens = rng.choice([0, 3, 30]), rng.randint(1, 8), rng.choice([1, 3, 8, 40])
        blocks = groups.most_blocks(LENGTH, tokens, size) + spare
        simulation = Simulation(blocks, size, sequences, tokens, caching, speculation, groups)
        scheduler, requests, aborted = simulation.scheduler, [], {}
        while len(requests) < 20:
            for _ in range(rng.choice([0, 0, 1, 4])):
                requests.append(random_request(rng, len(requests), requests))
                scheduler.add(requests[-1])
            if scheduler.busy and rng.random() < 0.1:
                victim = rng.choice([*scheduler.running, *scheduler.waiting])
                scheduler.abort(victim)
                aborted[victim] = len(simulation.updates[victim])
            simulation.step()
        simulation.drain()
        for request in requests:
            if request.id in aborted:
                assert len(simulation.updates[request.id]) == aborted[request.id]
            else:
                assert simulation.answer(request.id) == expected(request), f"seed {seed}"
                seen[expected(request)[2]] += 1
        seen.update(preempted=scheduler.preemptions, hits=scheduler.blocks.hit_tokens, aborted=len(aborted))
        seen.update(forks=scheduler.blocks.forks, copies=sum(len(each.copies) for each in simulation.batches))
        assert not (scheduler.blocks._prompts or scheduler.blocks._computing or scheduler.waiting._parents)
        seen.update(accepted=scheduler.accepted_tokens, drafted=scheduler.drafted_tokens)
    assert (seen["drafted"] > seen["accepted"] > 500) == (speculation is not None), seen
    assert all(seen[event] > 20 for event in ("length", "stop", "error", "preempted", "aborted")), seen
    assert min(seen["forks"], seen["copies"]) > 5, seen
    assert seen["forks"] > seen["copies"] or groups.state_blocks, seen
    assert (seen["hits"] > 0) == (caching != "none")


def test_the_last_prompt_token_is_computed_even_when_cached():
    simulation = Simulation()
    assert [simulation.serve(index, [1] * 6) for index in range(2)] == [0, 4]


def test_a_request_for_prompt_logprobs_fills_the_cache_but_does_not_read_it():
    simulation = Simulation()
    assert [simulation.serve(index, [1] * 7, prompt_logprobs=0) for index in range(2)] == [0, 0]
    assert simulation.serve(2, [1] * 7) == 6


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = Simulation(blocks=6)
    old, recent = [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]
    for index, prompt in enumerate([recent, old, recent, [0, 1, 1, 1, 1]]):
        simulation.serve(index, prompt)
    assert [simulation.serve(4, recent), simulation.serve(5, old)] == [4, 2]


def test_blocks_are_not_cached_while_their_step_is_in_flight():
    simulation = Simulation()
    simulation.scheduler.add(Request(0, [1] * 7, Sampling(max_tokens=1)))
    simulation.step()
    simulation.scheduler.abort(0)
    simulation.drain()
    assert simulation.serve(1, [1] * 7) == 0


def test_an_id_can_be_used_again_only_once_it_is_closed():
    simulation, request = Simulation(), Request(0, [1] * 7, Sampling(max_tokens=3))
    simulation.scheduler.add(request)
    simulation.step()
    with pytest.raises(RequestError, match="still open"):
        simulation.scheduler.add(request)
    simulation.scheduler.abort(0)
    simulation.scheduler.add(request)
    simulation.drain()
    assert simulation.answer(0) == expected(request)
