"""n-gram speculation changes how many steps an answer takes, and nothing else."""

import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from samebits.workers.config import Speculation
from samebits.workers.execution import warmup
from samebits.workers.execution.masks import apply_bits
from samebits.workers.messages import Request, Sampling
from samebits.workers.scheduling.ngram import NgramDrafter
from tests.support.bits import assert_same_bits
from tests.support.engine import DENSE, run, run_singly, tiny_engine
from tests.support.padding import pad_steps

NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
# Three favoured tokens: answers repeat themselves often, but not always.
REPETITIVE = Sampling(max_tokens=30, temperature=0.7, logprobs=3, logit_bias=((5, 12), (6, 12), (7, 12)))
POISON = 101


def mixed_requests():
    rng = random.Random(0)
    changes = [
        {},
        {"temperature": 0},
        {"frequency_penalty": 0.3, "presence_penalty": -0.7, "top_p": 0.9},
        {"repetition_penalty": 1.3, "prompt_logprobs": 1, "top_k": 2},
        {"stop_token_ids": (6,), "min_tokens": 11},
        {"max_tokens": 3, "logprobs": None, "frequency_penalty": -1.9},
    ]
    return [
        Request(
            index, rng.choices(range(5, 9), k=rng.randint(1, 17)), replace(REPETITIVE, seed=index, **change)
        )
        for index, change in enumerate(changes * 2)
    ]


def speculated(engine):
    return 0 < engine.stats.accepted_tokens < engine.stats.drafted_tokens


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([1, 2, 7, 0, 1, 2, 8, 9, 1, 2], [8, 9, 1]),  # the latest match
        ([0, 1, 2, 7, 3, 1, 2, 8, 0, 1, 2], [7, 3, 1]),  # but first the longest
        ([4, 4, 4], [4, 4, 4]),
        ([0xD800, 2**21, 5, 0xD800, 2**21], [5, 0xD800, 2**21]),
    ],
)
def test_a_guess_is_what_followed_before(tokens, guess):
    drafter = NgramDrafter(Speculation(tokens=3, shortest_match=2, longest_match=3))
    drafter.guess(tokens[:1])
    assert drafter.guess(tokens) == guess


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_answers_are_the_same_in_a_crowded_cache(mode):
    requests = mixed_requests()
    expected = run(tiny_engine(DENSE, logprobs_mode=mode), requests)
    crowded = {"block_size": 2, "max_model_len": 80, "num_gpu_blocks_override": 60}
    engine = tiny_engine(DENSE, logprobs_mode=mode, speculative_config=NGRAM, **crowded)
    assert run(engine, requests) == expected
    assert speculated(engine) and engine.stats.preemptions

    # What speculation left in the cache is what a later prompt would have computed.
    [answer] = run(engine, requests[:1])
    longer = replace(requests[0], prompt=requests[0].prompt + answer.token_ids)
    [going_on] = run(engine, [longer])
    assert going_on.cached_tokens >= len(longer.prompt) - 2
    assert [going_on] == run(tiny_engine(DENSE, logprobs_mode=mode), [longer])


def test_a_repeating_answer_takes_fewer_steps():
    engine = tiny_engine(DENSE, speculative_config=NGRAM)
    engine.add(Request(0, [5, 5], Sampling(max_tokens=52, logit_bias=((5, 100),))))
    steps = 0
    while engine.busy:
        engine.step()
        steps += 1
    # Two tokens before the first draft, five in each step after that, and a step to hand the last ones over.
    assert (steps, engine.stats.drafted_tokens, engine.stats.accepted_tokens) == (13, 40, 40)


@pytest.mark.parametrize("drawn", [False, True], ids=["rejected", "accepted"])
def test_a_faulty_draft_counts_only_if_it_is_accepted(drawn, monkeypatch):
    favoured = ((5, 12), (6, 12), (POISON, 9 if drawn else -100))
    requests = [Request(n, [5, 6], replace(REPETITIVE, seed=n, logit_bias=favoured)) for n in range(6)]
    plain, engine = tiny_engine(DENSE), tiny_engine(DENSE, block_size=2, speculative_config=NGRAM)
    for each in (plain, engine):
        kernels = each.runner.attention.kernels

        def poisoned(table, ids, embed=kernels.embed):
            return embed(table, ids).masked_fill((ids == POISON)[:, None], torch.nan)

        monkeypatch.setattr(kernels, "embed", poisoned)
    monkeypatch.setattr(
        NgramDrafter, "guess", lambda _, tokens: [POISON, 5] if len(tokens) % 3 else [5, POISON, 6]
    )
    expected = run(plain, requests)
    assert any(answer.error and len(answer.token_ids) > 3 for answer in expected) == drawn
    assert run(engine, requests) == expected == run_singly(engine, requests)
    assert speculated(engine)


def test_steps_with_drafts_replay_graphs():
    """With stand-ins for the graphs, and through the warm-up that a GPU gets."""
    engine = tiny_engine(DENSE, max_model_len=48, speculative_config=NGRAM)
    warmup.run_largest(engine.runner)
    steps = pad_steps(engine)
    assert run(engine, mixed_requests()) == run(tiny_engine(DENSE), mixed_requests())
    assert speculated(engine) and engine.stats.graph_replays == len(steps)


@pytest.mark.gpu
def test_a_gpu_with_every_sampling_feature_gives_the_bits_of_a_cpu():
    requests = mixed_requests()
    for options in ({"logprobs_mode": "processed_logprobs", "speculative_config": NGRAM}, {}):
        expected = run(tiny_engine(DENSE, **options | {"speculative_config": None}), requests)
        with closing(tiny_engine(DENSE, device="cuda", **options)) as engine:
            assert run(engine, requests, list(range(len(requests)))) == expected
            assert engine.stats.graph_replays and speculated(engine) == bool(options)

    logits = torch.randn(3, 61, generator=torch.Generator().manual_seed(0))
    masks, on_gpu = np.arange(100, 116, dtype=np.uint8).reshape(2, 8), logits.cuda()
    for each in (logits, on_gpu):
        apply_bits(each, [0, 2], masks)
    assert_same_bits(on_gpu.cpu(), logits)
