"""One rank: after an update, the fingerprint and the bits are those of a fresh start."""

import pytest
import torch

from samebits.workers.messages import Checkpoint, Request, Sampling
from samebits.workers.scheduling.blocks import BlockPool
from samebits.workers.training.model import TrainableModel
from tests.support.answers import fp32_bits
from tests.support.checkpoints import FAMILIES, tiny_checkpoint
from tests.support.engine import DENSE, EXPERTS, LATENT, run, tiny_engine
from tests.support.rollouts import random_tokens
from tests.support.versions import (
    PROMPTS,
    checkpoint,
    fresh_state,
    generate,
    later_tensors,
    state,
    tiny_llm,
)

QUICK = ("qwen2", "granitemoe", "deepseek_v3_fp8")


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def test_a_folder_and_then_named_tensors_give_a_fresh_start(family, tmp_path):
    later = checkpoint(family, tmp_path, later_tensors(family))
    with tiny_llm(tiny_checkpoint(family)) as llm:
        first = state(llm)
        assert generate(llm)[0].num_cached_tokens > 0
        fingerprint = llm.update_weights(later)
        second = state(llm)
        assert second == fresh_state(later)
        assert fingerprint == second[0] != first[0]
        assert second[1] != first[1]
        llm.update_weights(later_tensors(family, 0))
        assert state(llm) == first


def test_control_a_prefix_cache_that_is_kept_gives_other_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(BlockPool, "forget", lambda pool: None)
    later = checkpoint(DENSE, tmp_path, later_tensors(DENSE))
    with tiny_llm(tiny_checkpoint(DENSE)) as llm:
        generate(llm)
        llm.update_weights(later)
        (cached, short), (fresh, fresh_short) = state(llm)[1], fresh_state(later)[1]
    assert short == fresh_short
    assert cached != fresh


def test_subsets_add_up(tmp_path):
    later = later_tensors(LATENT)
    attention = {name: x for name, x in later.items() if ".0.self_attn." in name}
    experts = {name: x for name, x in later.items() if ".experts." in name and "down_proj" in name}
    with tiny_llm(tiny_checkpoint(LATENT)) as llm:
        assert len({llm.info.fingerprint, llm.update_weights(attention), llm.update_weights(experts)}) == 3
        assert state(llm) == fresh_state(checkpoint(LATENT, tmp_path, attention | experts))


def test_an_iterator_may_reuse_its_memory_and_give_fp32(tmp_path):
    later = later_tensors(DENSE)

    def stream():
        room = torch.empty(max(x.numel() for x in later.values()))
        for name, x in later.items():
            yield name, room[: x.numel()].view(x.shape).copy_(x)

    with tiny_llm(tiny_checkpoint(DENSE), load_format="dummy") as llm:
        llm.update_weights(stream())
        assert state(llm) == fresh_state(checkpoint(DENSE, tmp_path, later))


def test_without_invariance_there_is_no_fingerprint(tmp_path):
    later = checkpoint(EXPERTS, tmp_path, later_tensors(EXPERTS))
    with tiny_llm(tiny_checkpoint(EXPERTS), invariant=False) as llm:
        assert llm.update_weights(later) is None
        assert state(llm) == fresh_state(later, invariant=False)


def test_no_weight_moves(tmp_path):
    engine = tiny_engine(LATENT)
    held = [x for weight in engine.runner.model.held for x in weight.tensors]
    before = [(x.data_ptr(), x.clone()) for x in held]
    engine.stage_weights(Checkpoint(str(checkpoint(LATENT, tmp_path, later_tensors(LATENT)))))
    assert all(torch.equal(x, old) for x, (_, old) in zip(held, before, strict=True))
    engine.commit_weights()
    assert all(
        x.data_ptr() == at and not torch.equal(x, old) for x, (at, old) in zip(held, before, strict=True)
    )


def test_a_reset_empties_the_prefix_cache_and_spares_open_requests():
    engine, [prompt] = tiny_engine(DENSE), random_tokens(70)
    request = Request(0, prompt, Sampling(max_tokens=6))
    [expected], [cached] = run(engine, [request]), run(engine, [request])
    engine.add(request)
    engine.step()
    engine.reset_prefix_cache()
    tokens = []
    while engine.busy:
        tokens += [token for update in engine.step() for token in update.token_ids]
    [again] = run(engine, [request])
    assert tokens == again.token_ids == expected.token_ids
    assert again.cached_tokens == 0 < cached.cached_tokens


@pytest.mark.parametrize(
    ("family", "device"),
    [
        (LATENT, "cpu"),
        pytest.param(EXPERTS, "cpu", marks=pytest.mark.slow),
        pytest.param(EXPERTS, "cuda", marks=pytest.mark.gpu),
        pytest.param(LATENT, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_trainers_tensors_give_a_fresh_start_and_no_gap(family, device, tmp_path):
    policy = TrainableModel(tiny_checkpoint(family), device=device)
    prompts = [prompt["prompt_token_ids"] for prompt in PROMPTS]

    def trained_and_served(answers):
        logprobs = policy(policy.pack(prompts, [tokens for tokens, _, _ in answers]))
        return logprobs, [bits for _, own, _ in answers for bits in own]

    with tiny_llm(tiny_checkpoint(family), device=device) as llm:
        before, answers = state(llm)
        logprobs, _ = trained_and_served(answers)
        (-logprobs.mean()).backward()
        torch.optim.SGD(policy.parameters(), lr=0.01).step()
        logprobs, stale = trained_and_served(answers)
        assert list(map(fp32_bits, logprobs.tolist())) != stale
        llm.update_weights(policy.named_weights())
        engine = llm._host._engine
        replays, updated = engine.stats.graph_replays, state(llm)
        assert (engine.stats.graph_replays > replays) == (device == "cuda")
    logprobs, served = trained_and_served(updated[1])
    assert list(map(fp32_bits, logprobs.tolist())) == served
    assert updated[0] != before
    policy.save_pretrained(tmp_path / "trained")
    assert updated == fresh_state(tmp_path / "trained", device=device, enforce_eager=True)
