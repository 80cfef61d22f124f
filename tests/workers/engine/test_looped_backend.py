"""Looped MLA through the engine: over FlashInfer's kernel on a GPU, and over the stock one on a CPU."""

import json
import random
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

import pytest

from samebits.deploy.bench.command import PRESETS
from samebits.kernels.attention import looped
from samebits.workers.config import EngineConfig
from samebits.workers.engine import Engine
from samebits.workers.messages import Request, Sampling
from tests.support.looped_backend import add_looped_cpu_backend

SAMPLING = Sampling(max_tokens=8, temperature=0.6, seed=42, logprobs=5)
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_A_GPU)])
def config(request, tmp_path, monkeypatch):
    """DeepSeek-V2-Lite's attention, in a model that is small otherwise."""
    model = json.loads((PRESETS["deepseek-v2-lite"] / "config.json").read_text())
    model |= {"num_hidden_layers": 2, "first_k_dense_replace": 2, "vocab_size": 512}
    model |= {"hidden_size": 256, "intermediate_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(model))
    if request.param == "cpu":
        add_looped_cpu_backend(monkeypatch)
    return EngineConfig(
        model=str(tmp_path),
        device=request.param,
        attention_backend="LOOPED" if request.param == "cpu" else "FLASHINFER_MLA",
        load_format="dummy",
        block_size=16,
        max_model_len=512,
        max_num_seqs=32,
        max_num_batched_tokens=256,
        num_gpu_blocks_override=1024,
    )


def prompts(config):
    # FlashInfer changes its split only once a batch holds over a thousand keys.
    longest = 400 if config.device == "cuda" else 80
    rng = random.Random(0)
    return [rng.choices(range(512), k=rng.randint(5, longest)) for _ in range(32)]


def generate(engine, some_prompts, sampling=SAMPLING):
    """For each prompt, its tokens, each with the exact digits of its logprobs."""
    answers = [[] for _ in some_prompts]
    for index, prompt in enumerate(some_prompts):
        engine.add(Request(index, prompt, sampling))
    while engine.busy:
        for update in engine.step():
            assert update.error is None
            for token, entry in zip(update.token_ids, update.logprobs or [], strict=True):
                answers[update.id].append((token, *map(float.hex, [entry.logprob, *entry.top_logprobs])))
    assert {len(answer) for answer in answers} == {sampling.max_tokens}
    return answers


def single_and_batched(config):
    with closing(Engine(config)) as engine:
        batched = generate(engine, prompts(config))
        return [generate(engine, [prompt])[0] for prompt in prompts(config)], batched


def test_single_equals_batched(config):
    single, batched = single_and_batched(config)
    assert single == batched


def test_single_differs_from_batched_with_only_the_loop_off(config, monkeypatch):
    real = looped.LoopedLatentAttention
    monkeypatch.setattr(looped, "LoopedLatentAttention", lambda *parts, loop: real(*parts, loop=False))
    single, batched = single_and_batched(config)
    assert single != batched


def test_preemption_changes_nothing_and_generated_tokens_are_not_cached(config):
    sampling = replace(SAMPLING, max_tokens=40)
    some = [[first] * 20 for first in range(3)]
    with closing(Engine(replace(config, max_model_len=96, num_gpu_blocks_override=7))) as engine:
        together = generate(engine, some, sampling)
        assert engine.stats.preemptions > 0
        assert together == [generate(engine, [prompt], sampling)[0] for prompt in some]

        hits = engine.stats.cache_hit_tokens
        generate(engine, [some[-1] + [token for token, *_ in together[-1]]])
        assert engine.stats.cache_hit_tokens - hits == 16
