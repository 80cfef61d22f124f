"""The ways in which other servers have lost their bits, and what a fault may touch."""

import random
import shutil
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch

from samebits.workers.execution.sampling import SCORED_ROWS
from samebits.workers.messages import Request, Sampling
from tests.support.checkpoints import edit_config, tiny_checkpoint
from tests.support.engine import DENSE, EXPERTS, LATENT, run, run_singly, tiny_engine, watch_logits
from tests.support.padding import pad_steps

SEEDED = Sampling(max_tokens=40, temperature=0.9, seed=5, logprobs=3)
POISON = 101


def prompt(length, seed=0):
    return random.Random(seed).choices(range(POISON), k=length)


def test_steps_of_255_256_and_257_tokens_give_the_same_bits():
    request = Request(0, prompt(600), replace(SEEDED, max_tokens=4, prompt_logprobs=2))
    answers = [
        run(tiny_engine(DENSE, max_model_len=640, max_num_batched_tokens=tokens), [request])[0]
        for tokens in (640, 255, 256, 257)
    ]
    assert len(answers[0].prompt_logprobs) == 599
    assert answers[1:] == answers[:1] * 3


@pytest.mark.parametrize("invariant", [True, False], ids=["invariant", "control"])
@pytest.mark.parametrize("family", [DENSE, EXPERTS, LATENT])
def test_scoring_equals_generating(family, invariant):
    engine, ids = tiny_engine(family, invariant=invariant), prompt(30)
    [generated] = run(engine, [Request(0, ids, SEEDED)])
    [scored] = run(engine, [Request(0, ids + generated.token_ids, Sampling(max_tokens=0, prompt_logprobs=3))])
    assert (scored.token_ids, scored.finish_reason, len(scored.prompt_logprobs)) == ([], "length", 69)
    assert (scored.prompt_logprobs[-40:] == generated.logprobs) == invariant


def test_a_request_that_is_preempted_twice_keeps_its_bits():
    sampling = replace(SEEDED, prompt_logprobs=1)
    requests = [Request(index, prompt(8, index), sampling) for index in range(4)]
    engine = tiny_engine(DENSE, block_size=4, max_model_len=48, num_gpu_blocks_override=14)
    preempted, schedule = Counter(), engine.scheduler.schedule

    def count_preemptions():
        running = list(engine.scheduler.running)
        batch = schedule()
        preempted.update(request_id for request_id in running if request_id in engine.scheduler.waiting)
        return batch

    engine.scheduler.schedule = count_preemptions
    assert run(engine, requests) == run_singly(tiny_engine(DENSE), requests)
    assert max(preempted.values()) >= 2
    assert preempted.total() == engine.stats.preemptions


def test_a_request_aborted_in_mid_prefill_and_sent_again_keeps_its_bits():
    request = Request(0, prompt(100), SEEDED)
    engine = tiny_engine(DENSE, block_size=16, max_num_batched_tokens=20)
    engine.add(request)
    assert engine.step() + engine.step() + engine.step() == []
    engine.abort(request.id)
    [answer] = run(engine, [request])
    assert answer.cached_tokens == 32  # of the 40 that came back; 20 more were in flight
    assert [answer] == run(tiny_engine(DENSE), [request])


def test_warm_up_leaves_nothing_in_the_prefix_cache():
    [answer] = run(
        tiny_engine(DENSE, block_size=1, max_model_len=16), [Request(0, [0] * 8, Sampling(max_tokens=1))]
    )
    assert answer.cached_tokens == 0


@pytest.mark.parametrize("length", [700, pytest.param(8000, marks=pytest.mark.slow)])
def test_a_long_prompt_is_scored_in_slices(length, tmp_path):
    folder = shutil.copytree(tiny_checkpoint(DENSE), tmp_path / "long")
    edit_config(folder, max_position_embeddings=length)
    sizes = {"max_model_len": length, "max_num_batched_tokens": length, "num_gpu_blocks_override": 512}
    engine = tiny_engine(DENSE, model=str(folder), **sizes)
    computed = watch_logits(engine)
    [answer] = run(engine, [Request(0, prompt(length), Sampling(max_tokens=0, prompt_logprobs=0))])
    assert len(answer.prompt_logprobs) == length - 1
    assert max(map(len, computed)) == SCORED_ROWS


def test_padded_steps_give_the_same_bits():
    """Runs the logic around graphs on a CPU, with a replay that computes into a fixed output."""
    requests = [Request(index, prompt(5 + 9 * index, index), SEEDED) for index in range(7)]
    engine = tiny_engine(EXPERTS)
    padding = pad_steps(engine)
    assert run(engine, requests) == run_singly(tiny_engine(EXPERTS), requests)
    assert engine.stats.graph_replays == len(padding)
    assert max(padding) > 0


def poison_embedding(engine, monkeypatch):
    """Gives the POISON token keys and values that are not finite."""
    kernels = engine.runner.attention.kernels
    embed = kernels.embed
    monkeypatch.setattr(kernels, "embed", lambda table, ids: spoil(embed(table, ids), ids))


def poison_logits(engine, monkeypatch):
    """Leaves the cache clean, and gives NaN logits after the POISON token."""
    forward = engine.runner.graphs.forward

    def spoiling(ids, key, rows):
        return spoil(forward(ids, key, rows), ids if rows is None else ids[rows])

    monkeypatch.setattr(engine.runner.graphs, "forward", spoiling)


def spoil(rows, ids):
    assert (ids >= 0).all()
    return rows.masked_fill((ids == POISON)[:, None], torch.nan)


@pytest.mark.parametrize("tokens", [7, 64])
@pytest.mark.parametrize("poison", [poison_embedding, poison_logits])
def test_a_fault_fails_its_request_alone(poison, tokens, monkeypatch):
    build = partial(tiny_engine, DENSE, block_size=4, max_num_batched_tokens=tokens)
    # Top-k of 1 takes the path through every sampler kernel. No healthy answer may draw POISON.
    sampling = replace(SEEDED, max_tokens=6, top_k=1)
    inside, at_end = [*prompt(6), POISON, *prompt(9)], [*prompt(9), POISON]
    requests = [
        Request(0, inside, sampling),
        Request(1, prompt(20), sampling),
        Request(2, at_end, sampling),
        Request(3, inside, replace(sampling, prompt_logprobs=0)),
        Request(4, prompt(7), Sampling(max_tokens=6)),
    ]
    healthy = run_singly(build(), requests)
    assert not any(POISON in answer.token_ids for answer in healthy)
    failing = {0, 2, 3} if poison is poison_embedding else {2, 3}
    engine = build()
    poison(engine, monkeypatch)
    # The second time, the cache holds whatever the first left.
    for answers in (run(engine, requests), run_singly(engine, requests)):
        for index, answer in enumerate(answers):
            if index in failing:
                assert (answer.finish_reason, answer.token_ids) == ("error", [])
                assert "not finite" in answer.error
            else:
                assert answer == healthy[index]
