"""One request hidden among random others must get the very same rows of logits."""

import itertools
import random
import shutil
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from samebits.kernels.attention.base import PagedAttention
from samebits.workers.messages import Request, Sampling
from samebits.workers.models.caches import cache_groups
from samebits.workers.models.spec_reader import read_spec
from samebits.workers.parallel.shard import UNCUT
from tests.support.bits import assert_same_bits, same_bits
from tests.support.checkpoints import read_tensors, tiny_checkpoint, write_tensors
from tests.support.engine import (
    DENSE,
    EXPERTS,
    FP8,
    LATENT,
    RECURRENT,
    WINDOWED,
    run,
    run_singly,
    tiny_engine,
    watch_logits,
)
from tests.support.random_requests import HIDDEN_ID, LENGTH, NGRAM, TOKENS, crowd, hidden_request

WIDE_RECURRENT = "qwen3_next"  # its heads take Hopper's decode kernel
GPU_BLOCK_SIZES = 16, 32
OTHER_CACHES = [
    pytest.param(name, marks=pytest.mark.slow)
    for name in (
        "mistral",
        "smollm3",
        "gemma4_text",
        "gemma4_text_experts",
        "qwen3_5_moe_text_fp8",
        "qwen3_next",
    )
]


class Watch:
    """Keeps the logits that the hidden request draws from, and counts the times that it starts over."""

    def __init__(self, engine):
        self.rows, self.end, self.restarts = {}, 0, 0
        self.guesses = []  # the first token of each draft, and its place in the answer
        launch, schedule, waiting = engine.runner.launch, engine.scheduler.schedule, set()
        computed = watch_logits(engine)

        def watch_launch(batch):
            computed.clear()
            pending = launch(batch)
            for index, (sequence, end) in enumerate(zip(batch.sequences, batch.ends, strict=True)):
                if sequence.id == HIDDEN_ID:
                    self.restarts += sequence.id in waiting and self.end > 0
                    self.end = end
                    if any(draft.batch_index == index for draft in batch.drafts):
                        self.guesses.append((end - sequence.prompt_length, sequence.draft[0]))
                    if end >= max(len(sequence.tokens), sequence.prompt_length):
                        self.rows[end] = computed[0][index].cpu()
            # A rejected draft's row is replaced when its position is computed again.
            for index in range(len(batch.sequences), len(batch.drawing)):
                if batch.drawing[index].id == HIDDEN_ID:
                    self.rows[batch.drawn_positions[index]] = computed[0][index].cpu()
            return pending

        def watch_schedule():
            waiting.clear()
            waiting.update(engine.scheduler.waiting)
            return schedule()

        engine.runner.launch, engine.scheduler.schedule = watch_launch, watch_schedule

    @property
    def logits(self):
        return torch.stack([self.rows[end] for end in sorted(self.rows)])


def blocks_for(family, length, block_size):
    groups = cache_groups(read_spec(tiny_checkpoint(family)), UNCUT, block_size)
    # Beyond one sequence, there is also room for recurrent states to be cached and forked.
    return groups.most_blocks(length, length, block_size) + 2 * groups.state_blocks * ((length - 1) // LENGTH)


def alone(family, request, **options):
    with closing(tiny_engine(family, max_model_len=LENGTH, **options)) as engine:
        watch = Watch(engine)
        [answer] = run(engine, [request])
    return answer, watch.logits


def hide(family, request, trial, seen, block_sizes=(1, 4, 16, 32), **options):
    rng = random.Random(trial)
    torch.set_num_threads(1 + trial % 2)
    block_size = block_sizes[trial % len(block_sizes)]
    options |= {
        "block_size": block_size,
        "max_model_len": LENGTH,
        "max_num_batched_tokens": rng.choice([7, 16, 33, 64]),
        "num_gpu_blocks_override": blocks_for(
            family, rng.choice([LENGTH, LENGTH + 32, 4 * LENGTH]), block_size
        ),
        "enable_prefix_caching": trial % 5 != 4,
        "speculative_config": NGRAM if trial % 4 in (1, 2) else None,
    }
    with closing(tiny_engine(family, **options)) as engine:
        if trial % 3 == 0:
            run(engine, crowd(rng, request, count=3))
        watch, requests = Watch(engine), [*crowd(rng, request), request]
        rng.shuffle(requests)
        answers = run(engine, requests, [rng.randint(0, 6) for _ in requests])
        seen.update(replays=engine.stats.graph_replays)
    answer = answers[requests.index(request)]
    seen.update(preempted=watch.restarts, cached=answer.cached_tokens)
    seen.update("accepted" if answer.token_ids[at] == guess else "rejected" for at, guess in watch.guesses)
    return answer, watch.logits


def check_hidden(family, trials, **options):
    """The reference is always the request alone on a CPU."""
    request, seen = hidden_request(1), Counter()
    checkpoint = {key: options[key] for key in ["model"] if key in options}
    scoring = replace(request, sampling=replace(request.sampling, prompt_logprobs=2))
    scored, logits = alone(family, scoring, **checkpoint)
    assert len(logits) == request.sampling.max_tokens
    for trial in range(trials):
        scores = trial % 4 == 2
        answer, hidden_logits = hide(family, scoring if scores else request, trial, seen, **options)
        assert_same_bits(hidden_logits, logits)
        assert answer == (scored if scores else replace(scored, prompt_logprobs=[]))
    assert all(seen[event] for event in ("preempted", "cached", "accepted", "rejected")), seen
    return seen


@pytest.mark.parametrize("family", [DENSE, EXPERTS, LATENT, FP8, WINDOWED, RECURRENT, *OTHER_CACHES])
def test_a_hidden_request_gets_the_logits_that_it_gets_alone(family):
    check_hidden(family, trials=8)


@pytest.mark.gpu
@pytest.mark.parametrize("family", [DENSE, EXPERTS, LATENT, WINDOWED, RECURRENT, WIDE_RECURRENT])
def test_a_hidden_request_on_a_gpu_gets_the_logits_that_it_gets_alone_on_a_cpu(family):
    assert check_hidden(family, trials=8, device="cuda", block_sizes=GPU_BLOCK_SIZES)["replays"]


def hide_in_a_group(family, request, trial, seen, block_sizes=(4, 16, 25, 32), **options):
    """It is the last sample of its prompt. In most trials the first is lost, sooner or later."""
    rng = random.Random(trial)
    block_size = block_sizes[trial % len(block_sizes)]
    options |= {
        "block_size": block_size,
        "max_model_len": LENGTH,
        "max_num_batched_tokens": rng.choice([16, 33, 64]),
        "num_gpu_blocks_override": blocks_for(family, rng.choice([LENGTH, 4 * LENGTH]), block_size),
        "enable_prefix_caching": trial % 3 != 2,
    }
    request = replace(request, parent=0)
    group = [replace(request, id=100 + i, sampling=replace(request.sampling, choice=i)) for i in (1, 2, 3)]
    with closing(tiny_engine(family, **options)) as engine:
        watch, step, launch = Watch(engine), engine.step, engine.runner.launch
        steps = itertools.count()

        def step_and_abort():
            if next(steps) == (None, 1, 2, 8)[trial // 2]:
                seen["lost in its prompt" if engine.scheduler.running[101].starting else "lost later"] += 1
                engine.abort(101)
            return step()

        engine.step = step_and_abort
        engine.runner.launch = lambda batch: seen.update(copies=len(batch.copies)) or launch(batch)
        answer = run(engine, [*group, request, *crowd(rng, request, count=3)])[3]
        seen.update(forks=engine.scheduler.blocks.forks, preempted=engine.stats.preemptions)
    seen["it forked"] += answer.cached_tokens == len(request.prompt) - 1
    return answer, watch.logits


def check_in_a_group(family, **options):
    request, seen = hidden_request(1), Counter()
    request = replace(request, sampling=replace(request.sampling, prompt_logprobs=2))
    expected, logits = alone(family, request)
    for trial in range(8):
        answer, hidden_logits = hide_in_a_group(family, request, trial, seen, **options)
        assert_same_bits(hidden_logits, logits)
        assert answer == expected
    events = "it forked", "copies", "lost in its prompt", "lost later", "preempted"
    assert all(seen[event] for event in events), seen


@pytest.mark.parametrize("family", [DENSE, LATENT, WINDOWED, RECURRENT])
def test_a_sample_of_a_group_gets_the_logits_that_it_gets_alone(family):
    check_in_a_group(family)


@pytest.mark.gpu
@pytest.mark.parametrize("family", [DENSE, LATENT, WINDOWED, RECURRENT, WIDE_RECURRENT])
def test_a_sample_of_a_group_on_a_gpu_gets_the_logits_that_it_gets_alone_on_a_cpu(family):
    check_in_a_group(family, device="cuda", block_sizes=GPU_BLOCK_SIZES)


@pytest.mark.slow
@pytest.mark.parametrize("family", [WINDOWED, RECURRENT, WIDE_RECURRENT])
def test_the_trials_reach_every_event_with_the_block_sizes_of_a_gpu(family):
    check_hidden(family, trials=8, block_sizes=GPU_BLOCK_SIZES)
    check_in_a_group(family, block_sizes=GPU_BLOCK_SIZES)


def test_control_a_fork_without_its_copy_gets_other_logits(monkeypatch):
    monkeypatch.setattr(PagedAttention, "copy_block", lambda *arguments: None)
    _, logits = alone(DENSE, request := hidden_request(1))
    _, hidden_logits = hide_in_a_group(DENSE, request, 0, seen := Counter())
    assert seen["copies"] and not seen["preempted"]  # which could leave the right keys in the block
    assert not same_bits(hidden_logits, logits)


def test_sixteen_samples_compute_their_prompt_once():
    prompt = random.Random(0).choices(TOKENS, k=1024)
    requests = [Request(i, prompt, Sampling(max_tokens=1, temperature=1, choice=i)) for i in range(16)]
    sizes = {"max_model_len": 1100, "max_num_seqs": 16, "max_num_batched_tokens": 8192}
    with closing(tiny_engine(DENSE, **sizes, num_gpu_blocks_override=1100)) as engine:
        rows, launch = [], engine.runner.launch
        engine.runner.launch = lambda batch: rows.append(len(batch.token_ids)) or launch(batch)
        run(engine, requests)
    assert sum(rows) == 1024 + 15


@pytest.mark.parametrize("family", [DENSE, EXPERTS, LATENT, FP8, WINDOWED, RECURRENT])
def test_control_without_invariance_the_logits_differ(family):
    request = hidden_request(1)
    _, logits = alone(family, request, invariant=False)
    trials = (hide(family, request, trial, Counter(), invariant=False) for trial in range(8))
    assert any(not same_bits(hidden_logits, logits) for _, hidden_logits in trials)


def test_tied_router_scores_and_idle_experts_change_nothing(tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_checkpoint(EXPERTS), tmp_path / "tied")
    tensors = read_tensors(folder)
    for name, weight in tensors.items():
        if name.endswith("mlp.gate.weight"):
            tensors[name] = weight[torch.arange(len(weight)) % 2]
    write_tensors(folder, tensors)
    check_hidden(EXPERTS, trials=8, model=str(folder))

    engine = tiny_engine(EXPERTS, model=str(folder))
    kernels, chosen = engine.runner.attention.kernels, set()
    group = kernels.group
    monkeypatch.setattr(
        kernels, "group", lambda ids, n: chosen.update(map(tuple, ids.tolist())) or group(ids, n)
    )
    run(engine, [hidden_request(1)])
    # Eight of the 16 experts tie for four slots, so the upper half never gets a token.
    assert chosen == {(0, 2, 4, 6), (1, 3, 5, 7)}


@pytest.mark.gpu
@pytest.mark.parametrize("family", [DENSE, EXPERTS, LATENT, WINDOWED, RECURRENT, WIDE_RECURRENT])
def test_graphs_on_equals_graphs_off_equals_the_cpu(family):
    requests = crowd(random.Random(0), hidden_request(0), count=12)
    expected = run_singly(tiny_engine(family, max_model_len=LENGTH), requests)
    for eager in (False, True):
        with closing(tiny_engine(family, max_model_len=LENGTH, device="cuda", enforce_eager=eager)) as engine:
            assert run(engine, requests, list(range(len(requests)))) == expected
            assert (engine.stats.graph_replays == 0) == eager
