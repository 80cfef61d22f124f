"""Windows and recurrent states, in an engine: a request gets the very logits of one prefill."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from samebits.kernels.arithmetic import DELTA_SPAN, KEY_CHUNK
from samebits.kernels.attention.hybrid import HybridAttention
from samebits.workers.messages import Request, Sampling
from samebits.workers.scheduling.tables import BlockTables
from tests.support.checkpoints import quick_or_slow, read_tensors, write_tensors
from tests.support.engine import RECURRENT, WINDOWED, run, run_singly, tiny_engine
from tests.support.random_requests import TOKENS, hidden_request

SAMPLING = Sampling(max_tokens=20, temperature=1, seed=1, logprobs=2)
PROMPT = random.Random(0).choices(TOKENS, k=KEY_CHUNK + 150)
ROOMY = {"max_model_len": 800, "num_gpu_blocks_override": 900}


def answers(family, requests, **options):
    with closing(tiny_engine(family, **ROOMY | options)) as engine:
        return run_singly(engine, requests)


def in_one_prefill(family, requests, **options):
    return answers(family, requests, max_num_batched_tokens=800, enable_prefix_caching=False, **options)


@pytest.mark.parametrize("family", quick_or_slow([WINDOWED, "mistral", "gemma4_text", "olmo3"]))
@pytest.mark.parametrize("window", [24, 100, KEY_CHUNK + 9])
def test_windows_across_tiles_and_chunks_with_cache_hits(copy_of, family, window):
    model = str(copy_of(family, sliding_window=window))
    requests = [Request(0, PROMPT[:length], SAMPLING) for length in (KEY_CHUNK - 10, len(PROMPT), 580)]
    found = answers(family, requests, model=model, max_num_batched_tokens=37, block_size=25)
    assert found == in_one_prefill(family, requests, model=model)
    assert [answer.cached_tokens for answer in found] == [0, 500, 575]


def test_control_a_window_whose_blocks_are_freed_too_soon_gets_other_bits(monkeypatch):
    drop, requests = BlockTables.drop_old, [Request(0, PROMPT[:200], SAMPLING)]
    expected = in_one_prefill(WINDOWED, requests)
    monkeypatch.setattr(BlockTables, "drop_old", lambda self, each, position: drop(self, each, position + 30))
    assert answers(WINDOWED, requests) != expected


def test_a_prompt_may_be_cut_at_any_offset_of_a_span():
    requests = [Request(0, PROMPT[:70], replace(SAMPLING, max_tokens=2, prompt_logprobs=1))]
    expected = in_one_prefill(RECURRENT, requests)
    with closing(tiny_engine(RECURRENT, **ROOMY)) as engine:
        for rows in range(DELTA_SPAN, 2 * DELTA_SPAN + 1):
            engine.scheduler.max_tokens = rows
            assert run(engine, requests) == expected


def second_turn(family, **options):
    with closing(tiny_engine(family, **ROOMY | options)) as engine:
        [first] = run(engine, [Request(0, PROMPT[:60], replace(SAMPLING, max_tokens=45))])
        request = Request(1, PROMPT[:60] + first.token_ids + PROMPT[60:70], SAMPLING)
        return *run(engine, [request]), *in_one_prefill(family, [request])


@pytest.mark.parametrize("family", quick_or_slow(["qwen3_5_moe_text", RECURRENT, "qwen3_next"]))
@pytest.mark.parametrize("block_size", [16, 64])
def test_a_second_turn_reuses_the_state_of_the_first(family, block_size):
    answer, expected = second_turn(family, block_size=block_size)
    assert answer == expected
    assert answer.cached_tokens == 96


def test_control_a_second_turn_without_a_copy_of_the_state_gets_other_bits(monkeypatch):
    monkeypatch.setattr(HybridAttention, "copy_block", lambda *arguments: None)
    answer, expected = second_turn(RECURRENT)
    assert answer.cached_tokens and answer != expected


def test_drafts_are_rejected_and_accepted_across_the_end_of_a_span():
    request = replace(hidden_request(1), sampling=replace(hidden_request(1).sampling, max_tokens=120))
    [expected], seen = in_one_prefill(RECURRENT, [request]), Counter()
    speculation = {"method": "ngram", "num_speculative_tokens": 20, "prompt_lookup_min": 1}
    with closing(tiny_engine(RECURRENT, **ROOMY, speculative_config=speculation)) as engine:
        launch, whole = engine.runner.launch, request.prompt + expected.token_ids

        def watch(batch):
            for draft in batch.drafts:
                end = batch.ends[0]
                before_the_end = -end % DELTA_SPAN + 1
                if len(draft.tokens) >= before_the_end:
                    seen[draft.tokens[:before_the_end] == whole[end:][:before_the_end]] += 1
            return launch(batch)

        engine.runner.launch = watch
        assert run(engine, [request]) == [expected]
    assert seen[True] and seen[False], seen


def test_a_request_that_overflows_a_state_fails_alone_and_leaves_no_nan_among_keys(copy_of):
    folder, poison = copy_of(RECURRENT), 200
    tensors = read_tensors(folder)
    tensors["model.embed_tokens.weight"][poison] = torch.inf
    write_tensors(folder, tensors)
    sound = [Request(1, PROMPT[:150], SAMPLING)]
    expected = in_one_prefill(RECURRENT, sound, model=str(folder))
    with closing(
        tiny_engine(RECURRENT, model=str(folder), max_model_len=200, num_gpu_blocks_override=50)
    ) as engine:
        failed, *others = run(engine, [Request(0, [5] * 20 + [poison] + [5] * 20, SAMPLING), *sound])
        assert failed.finish_reason == "error" and others == expected
        attention, launch = engine.runner.attention, engine.runner.launch
        assert not attention.cache.isfinite().all()

        def watch(batch):
            pending = launch(batch)
            assert attention.cache[list(batch.blocks)].isfinite().all()
            return pending

        engine.runner.launch = watch
        run_singly(engine, [Request(2, PROMPT[start:][:150], SAMPLING) for start in range(1, 5)])


@pytest.mark.parametrize("family", [WINDOWED, RECURRENT])
def test_an_answer_that_is_resumed_or_replayed_has_the_same_bits(family):
    request = Request(0, PROMPT[:90], replace(SAMPLING, max_tokens=70))
    with closing(tiny_engine(family, **ROOMY)) as engine:
        [whole] = run(engine, [request])
        assert run(engine, [replace(request, expected=whole.token_ids)]) == [whole]
        assert engine.stats.accepted_tokens > 50
        for answered in (1, 23, 69):
            [rest] = run(engine, [replace(request, answered=whole.token_ids[:answered])])
            assert rest.logprobs == whole.logprobs[answered:]
