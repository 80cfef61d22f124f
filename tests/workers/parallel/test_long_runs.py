"""Two ranks give one rank's bits over many steps of mixed sizes, with and without graphs in turn.

Ranks that share a GPU take turns on it at every collective. SAMEBITS_STEPS sets a shorter run.
"""

import os
import random
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import pytest

from samebits.workers.execution import graphs
from tests.support.engine import LATENT
from tests.support.padding import pad_steps
from tests.support.shared_buffers import in_shared_files
from tests.support.workload import alone, request

pytestmark = pytest.mark.slow

STEPS = {"cuda": int(os.environ.get("SAMEBITS_STEPS", 10_000)), "cpu": 100}
WAVE_STEPS = 50  # the first request lasts this long, and the others arrive meanwhile
REQUESTS = [
    request(0, 3, WAVE_STEPS),
    *(request(number, 1 + number**3 % 97, 1 + number * 7 % 24) for number in range(1, 24)),
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@cache
def expected(device, *, invariant=True):
    return alone(LATENT, REQUESTS, device=device, enforce_eager=True, invariant=invariant)[1]


@contextmanager
def listing_steps(device, folder):
    """Finds each step's tokens. Those of more than 32 have no graph."""
    steps = []

    def prepare(engine):
        if device == "cpu":
            pad_steps(engine)
        launch = engine.runner.launch
        engine.runner.launch = lambda batch: steps.append(len(batch.token_ids)) or launch(batch)
        return steps

    with (
        patch.object(graphs, "_MIXED_BUCKETS", (16, 32)),
        in_shared_files(folder) if device == "cpu" else nullcontext(),
    ):
        yield prepare


def wave(number, replicas):
    """Each replica's script. Later replicas are sometimes idle, and no wave finds another's cache."""
    rng = random.Random(number)
    scripts = [
        [(rng.randrange(WAVE_STEPS // 2), each) for each in rng.sample(REQUESTS[1:], rng.choice(counts))]
        for counts in [(3, 8, 14), *[(0, 4, 14)] * (replicas - 1)]
    ]
    scripts[0].append((0, REQUESTS[0]))
    return [[(step, replace(each, cache_salt=str(number))) for step, each in script] for script in scripts]


@pytest.fixture
def new_ranks(rank_pool):
    """torch keeps a process's symmetric memory, and its peers, for the next buffer of that size."""
    rank_pool.dismiss()
    rank_pool.hire(2)
    return rank_pool


@pytest.mark.parametrize("gather", ["nccl", "symm_mem"])
@pytest.mark.parametrize(("tp", "dp"), [(2, 1), (1, 2)], ids=["tp2", "dp2_ep"])
@pytest.mark.parametrize("device", DEVICES)
def test_every_answer_has_the_bits_of_one_rank(new_ranks, tmp_path, device, tp, dp, gather):
    answers, around = expected(device), partial(listing_steps, device, tmp_path)
    with new_ranks.serving(LATENT, tp=tp, dp=dp, device=device, gather=gather, around=around) as front:
        for number in range(-(-STEPS[device] // WAVE_STEPS)):
            scripts = wave(number, dp)
            assert front.run(*scripts) == [[answers[each.id] for _, each in script] for script in scripts]
    steps, replays = front.findings[0], front.stats[0].graph_replays
    print(f"{len(steps)} steps of {len(set(steps))} sizes, {replays} of them in graphs")
    assert len(steps) >= STEPS[device] and len(set(steps)) > 8
    assert len(steps) > replays > len(steps) // 2


@pytest.mark.parametrize("device", DEVICES)
def test_without_invariance_a_wave_has_other_bits(new_ranks, device):
    answers, [script] = expected(device, invariant=False), wave(0, 1)
    with new_ranks.serving(LATENT, tp=2, device=device, invariant=False) as front:
        assert front.run(script) != [[answers[each.id] for _, each in script]]
