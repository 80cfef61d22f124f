"""The trainer's logprobs against an engine's, which come from chunked prefill and from decode."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from samebits.workers.checkpoints.locate import locate
from samebits.workers.training.model import TrainableModel
from tests.support.bits import assert_same_bits, same_bits
from tests.support.checkpoints import FAMILIES, SMOLLM2, quick_or_slow, tiny_checkpoint
from tests.support.engine import DENSE, EXPERTS, LATENT
from tests.support.rollouts import random_tokens, roll_out, serve, take_a_step, tiny_model


def assert_no_gap(model, rollouts):
    assert_same_bits(model(rollouts.batch_for(model)).detach(), rollouts.logprobs)
    with torch.inference_mode():
        assert_same_bits(model(rollouts.prompts_for(model)), rollouts.prompt_logprobs)


def train_beside_an_engine(source, scratch, device="cpu", **options):
    model = TrainableModel(source, device=device)
    with serve(source, device=device, **options) as engine:
        before = roll_out(engine)
    assert_no_gap(model, before)

    take_a_step(model, before.batch_for(model))
    assert not same_bits(model(before.batch_for(model)).detach(), before.logprobs)
    model.save_pretrained(scratch / "trained")
    with serve(scratch / "trained", device=device, **options) as engine:
        after = roll_out(engine)
    assert_no_gap(model, after)
    return after


@pytest.mark.parametrize("family", quick_or_slow(FAMILIES))
def test_no_gap_before_or_after_a_step(family, tmp_path):
    after = train_beside_an_engine(tiny_checkpoint(family), tmp_path)
    reloaded = TrainableModel(tmp_path / "trained", device="cpu", dtype=torch.bfloat16)
    assert_same_bits(reloaded(after.batch_for(reloaded)).detach(), after.logprobs)


@pytest.mark.gpu
@pytest.mark.parametrize("family", [DENSE, EXPERTS, LATENT])
def test_no_gap_on_a_gpu(family, tmp_path):
    train_beside_an_engine(tiny_checkpoint(family), tmp_path, "cuda", enforce_eager=True)


def test_no_gap_with_smollm2():
    model = TrainableModel(SMOLLM2, device="cpu")
    with serve(locate(SMOLLM2, weights=True)) as engine:
        rollouts = roll_out(engine, [[504, 3575, 282, 4649, 314], [1, 4093]], [0.6, 1.0])
    with torch.no_grad():
        assert_same_bits(model(rollouts.batch_for(model, [0.6, 1.0])), rollouts.logprobs)


@pytest.mark.parametrize("family", [DENSE, LATENT])
def test_no_gap_past_a_chunk_of_keys_and_of_logits(family):
    model = tiny_model(family)
    with serve(tiny_checkpoint(family), max_model_len=1024) as engine:
        assert_no_gap(model, roll_out(engine, random_tokens(3, 530, 2, 1)))


def test_the_default_temperature_gives_raw_logprobs():
    model = tiny_model(DENSE)
    with serve(tiny_checkpoint(DENSE), logprobs_mode="raw_logprobs") as engine:
        rollouts = roll_out(engine)
    assert_same_bits(model(model.pack(rollouts.prompts, rollouts.answers)).detach(), rollouts.logprobs)
    assert not same_bits(model(rollouts.batch_for(model)).detach(), rollouts.logprobs)


def test_control_an_engine_on_stock_kernels_leaves_a_gap():
    model = tiny_model(DENSE)
    with serve(tiny_checkpoint(DENSE), invariant=False) as engine:
        rollouts = roll_out(engine)
    assert not same_bits(model(rollouts.batch_for(model)).detach(), rollouts.logprobs)


def test_casting_the_module_to_bf16_keeps_the_bits():
    model = tiny_model(DENSE)
    batch = model.pack(random_tokens(9), random_tokens(9))
    take_a_step(model, batch)
    expected = model(batch).detach()
    assert_same_bits(model.bfloat16()(batch).detach(), expected)


def test_a_copy_keeps_the_bits_under_autocast_and_checkpointing():
    model = tiny_model(LATENT)
    twin, batch = copy.deepcopy(model), model.pack(random_tokens(9), random_tokens(9))
    with torch.autocast("cpu"):
        found = checkpoint(twin, batch, use_reentrant=False)
    expected = model(batch)
    assert_same_bits(found.detach(), expected.detach())
    (found.sum() + expected.sum()).backward()
    for ours, its in zip(model.parameters(), twin.parameters(), strict=True):
        assert_same_bits(its.grad, ours.grad)


def test_a_key_that_the_server_would_fail_on_gives_nan_for_its_sequence_alone():
    model = tiny_model(DENSE)
    batch = model.pack([[5, 6], [5, 7, 6, 6], [5, 6]], [[8, 9]] * 3)
    healthy = batch.split(model(batch).detach())
    with torch.no_grad():
        model.get_parameter("model.embed_tokens.weight")[7] = torch.inf
        first, second, third = batch.split(model(batch))
    assert second.isnan().all()
    assert_same_bits(torch.cat([first, third]), torch.cat(healthy[::2]))
