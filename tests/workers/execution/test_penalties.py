"""Penalties, biases and min_tokens against the sampling page, spelled out in numpy; and resumed answers."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from samebits.errors import RequestError
from samebits.kernels.interface import Truncation
from samebits.workers.execution.noise import noise
from samebits.workers.messages import Request, Sampling, TokenLogprobs
from tests.support.engine import DENSE, logprob_bits, run, run_singly, tiny_engine, watch_logits

PROMPT = [3, 1, 4, 1, 5, 9, 2, 6]
PLAIN = Sampling(max_tokens=24, temperature=0.8, top_k=30, seed=3, logprobs=3)
# The biases make tokens recur, so that counts go above 1.
NARROW = tuple((token, 7.3) for token in range(3, 9))
EDITS = {
    "presence": {"presence_penalty": 1.7},
    "frequency": {"frequency_penalty": -0.9},
    "repetition": {"repetition_penalty": 0.3},
    "bias": {"logit_bias": (*NARROW, (20, -100))},
    "min_tokens": {"min_tokens": 10, "stop_token_ids": tuple(range(0, 384, 2))},
    "all": {
        "presence_penalty": -0.3,
        "frequency_penalty": 0.35,
        "repetition_penalty": 1.3,
        "logit_bias": NARROW,
        "min_tokens": 20,
        "stop_token_ids": (3, 4),
    },
}


@pytest.fixture(scope="module")
def engines():
    return {mode: tiny_engine(DENSE, logprobs_mode=f"{mode}_logprobs") for mode in ("raw", "processed")}


def edited(logits, sampling, answer):
    z, counts = logits.numpy().copy(), Counter(answer)
    for token, bias in sampling.logit_bias:
        z[token] += np.float32(bias)
    if len(answer) < sampling.min_tokens:
        z[list(sampling.stop_token_ids)] = -np.inf
    repetition = np.float32(sampling.repetition_penalty)
    for token in {*PROMPT, *answer}:
        z[token] = z[token] / repetition if z[token] > 0 else z[token] * repetition
    for token, count in counts.items():
        z[token] -= np.float32(sampling.frequency_penalty) * np.float32(count)
        z[token] -= np.float32(sampling.presence_penalty)
    return torch.from_numpy(z)


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize("edit", EDITS)
def test_tokens_and_logprobs_follow_the_definition(engines, edit, mode, monkeypatch):
    engine, sampling = engines[mode], replace(PLAIN, **EDITS[edit])
    [answer, plain] = run(engine, [Request(0, PROMPT, sampling), Request(1, PROMPT, PLAIN)])
    assert answer.token_ids != plain.token_ids[: len(answer.token_ids)]

    monkeypatch.setattr(engine.runner, "model", engine.runner.model)
    computed, kernels = watch_logits(engine), engine.runner.attention.kernels
    run(engine, [Request(0, PROMPT + answer.token_ids, Sampling(max_tokens=0, prompt_logprobs=0))])
    truncation = Truncation(*(torch.tensor([x]) for x in (0.8, np.int32(30), 1.0, 0.0)))
    for index, raw in enumerate(computed[1][len(PROMPT) - 1 :]):
        logits = edited(raw, sampling, answer.token_ids[:index])[None]
        token = kernels.draw(logits, torch.from_numpy(noise([3], [0], [len(PROMPT) + index])), truncation)
        processed = kernels.truncate(logits, truncation)
        report = kernels.logprobs(raw[None] if mode == "raw" else processed, token, 3)
        assert answer.token_ids[index] == token
        assert answer.logprobs[index] == logprob_bits(TokenLogprobs(*(part[0].tolist() for part in report)))
    assert index + 1 == len(answer.token_ids)


def test_a_stop_token_comes_just_when_min_tokens_allows_it(engines):
    eager = Sampling(max_tokens=9, logit_bias=((7, 100),), stop_token_ids=(7,))
    answers = run(engines["raw"], [Request(n, PROMPT, replace(eager, min_tokens=n)) for n in (0, 1, 5, 9)])
    assert [(len(a.token_ids), a.token_ids.count(7)) for a in answers] == [(1, 1), (2, 1), (6, 1), (9, 0)]


def test_processed_logprobs_of_removed_tokens_are_minus_infinity(engines):
    request = Request(0, PROMPT, replace(PLAIN, top_k=1, prompt_logprobs=1))
    [raw], [processed] = (run(engine, [request]) for engine in engines.values())
    assert {tuple(entry[:4]) for entry in processed.logprobs} == {(0, 0, 0xFF800000, 0xFF800000)}
    assert (processed.token_ids, processed.prompt_logprobs) == (raw.token_ids, raw.prompt_logprobs)


def test_tokens_do_not_depend_on_the_logprobs_mode(engines):
    requests = [Request(n, PROMPT, replace(PLAIN, top_k=0, top_p=0.4, seed=n)) for n in range(4)]
    raw, processed = (run(engine, requests) for engine in engines.values())
    assert [answer.token_ids for answer in raw] == [answer.token_ids for answer in processed]
    assert raw != processed


def test_batching_chunking_and_preemption_change_nothing(engines):
    rng = random.Random(0)
    requests = [
        Request(index, rng.choices(range(12), k=rng.randint(1, 20)), replace(PLAIN, seed=index, **edit))
        for index, edit in enumerate([{}, *EDITS.values(), EDITS["all"] | {"logprobs": None}] * 2)
    ]
    options = {"block_size": 4, "max_model_len": 48, "num_gpu_blocks_override": 24}
    engine = tiny_engine(DENSE, max_num_batched_tokens=11, **options)
    assert run(engine, requests) == run_singly(engines["raw"], requests)
    assert engine.stats.preemptions


def test_an_answer_goes_on_from_any_token_with_the_same_bits(engines):
    engine = engines["raw"]
    request = Request(0, PROMPT, replace(PLAIN, prompt_logprobs=1, **EDITS["all"]))
    [whole] = run(engine, [request])
    cuts = range(1, len(whole.token_ids))
    rests = run(engine, [replace(request, id=cut, answered=tuple(whole.token_ids[:cut])) for cut in cuts])
    for cut, rest in zip(cuts, rests, strict=True):
        assert (rest.token_ids, rest.logprobs) == (whole.token_ids[cut:], whole.logprobs[cut:])
        assert (rest.finish_reason, rest.prompt_logprobs, rest.cached_tokens) == (whole.finish_reason, [], 0)
    # The control: as a part of the prompt, the same tokens are not counted.
    [other] = run(engine, [replace(request, prompt=PROMPT + whole.token_ids[:12])])
    assert other.token_ids[: len(whole.token_ids) - 12] != whole.token_ids[12:]


@pytest.mark.parametrize("answered", [(-1,), (384,), (5,) * 24, (5, 7)])
def test_an_answer_that_cannot_go_on_is_refused(engines, answered):
    with pytest.raises(RequestError, match="answered"):
        engines["raw"].add(Request(0, PROMPT, replace(PLAIN, stop_token_ids=(7,)), answered))
    assert not engines["raw"].busy


def test_only_equal_salts_share_cached_blocks(engines):
    salts = [None, "a", "", "\ud800", None, "a", "b"]
    answers = run_singly(engines["raw"], [Request(0, [11] * 40, PLAIN, cache_salt=salt) for salt in salts])
    assert [answer.cached_tokens for answer in answers] == [0, 0, 0, 0, 32, 32, 0]
    assert answers[1:] == answers[:-1]
