"""Real TRL, sampling from an `LLM` in its own process."""

import math

import pytest
import torch
import transformers

from samebits import RequestError, StartupError, served_weights
from tests.support.exact import multimodal_model
from tests.support.grpo import GAP, grpo, logged
from tests.support.versions import tiny_llm

peft, trl = pytest.importorskip("peft"), pytest.importorskip("trl")

from samebits import ExactGRPOTrainer  # noqa: E402
from samebits.deploy.integrations.stock_gap import MeasuredGRPOTrainer  # noqa: E402

SMALL = {"max_model_len": 64}


def exact(family, folder, settings=None, **keywords):
    return grpo(ExactGRPOTrainer, family, folder, settings, llm_options=SMALL, **keywords)


def watch(trainer):
    """Gathers the fingerprint, the seeds and the answers of each generation."""
    seen, sample = [], trainer.sampler.sample

    def recording(prompts, seeds, settings):
        rollouts = sample(prompts, seeds, settings)
        seen.append((trainer.sampler.llm.info.fingerprint, seeds, rollouts))
        return rollouts

    trainer.sampler.sample = recording
    return seen


@pytest.mark.parametrize(("family", "lora"), [("qwen3_moe", False), ("qwen3", True)])
def test_two_steps_have_a_gap_of_exactly_zero(family, lora, tmp_path):
    adapter = peft.LoraConfig(r=4, target_modules="all-linear") if lora else None
    trainer = exact(family, tmp_path, {"beta": 0.1, "vllm_enable_sleep_mode": lora}, peft_config=adapter)
    seen, asleep = watch(trainer), set()
    trainer.model.register_forward_pre_hook(lambda *_: asleep.add(trainer.sampler.llm.is_sleeping()))
    trainer.train()
    assert asleep == {lora}
    assert logged(trainer, GAP) == [0, 0]
    first, second = logged(trainer, "kl")
    assert first == 0 < second
    assert all(0 < entropy < math.log(384) for entropy in logged(trainer, "entropy"))
    fingerprints, seeds, rollouts = zip(*seen, strict=True)
    assert len(set(fingerprints)) == 2
    assert len({*seeds[0], *seeds[1]}) == 16
    assert len({len(rollout.token_ids) for rollout in rollouts[0] + rollouts[1]}) > 1


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_a_text_model_inside_its_multimodal_wrapper_has_no_gap(lora, tmp_path):
    multimodal_model("qwen3_5_text").save_pretrained(tmp_path / "model")
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "model")
    adapter = peft.LoraConfig(r=4, target_modules="all-linear") if lora else None
    trainer = exact(model, tmp_path, {"beta": 0.1}, peft_config=adapter)
    seen = watch(trainer)
    trainer.train()
    assert logged(trainer, GAP) == [0, 0]
    assert seen[0][0] != seen[1][0]
    trainer.save_model(tmp_path / "trained")  # with LoRA, an adapter that also covers the vision tower
    trainer.sampler.load(served_weights(trainer.model))
    with tiny_llm(tmp_path / "trained", max_model_len=64) as llm:
        assert llm.info.fingerprint == trainer.sampler.llm.info.fingerprint


def test_control_stock_trl_leaves_a_gap(tmp_path):
    trainer = grpo(MeasuredGRPOTrainer, "qwen3", tmp_path, {"gradient_accumulation_steps": 1})
    trainer.train()
    first, second = logged(trainer, GAP)
    assert 0 < first < 1 and 0 < second < 1


def test_control_a_sampler_that_misses_an_update_shows_in_the_log(tmp_path, caplog):
    trainer = exact("qwen3", tmp_path)
    load = trainer.sampler.load
    trainer.sampler.load = lambda weights: trainer.state.global_step or load(weights)
    trainer.train()
    first, second = logged(trainer, GAP)
    assert first == 0 < second
    assert "differ from the trainer's" in caplog.text


@pytest.mark.slow
def test_answers_that_outlast_a_step_and_evaluation_have_no_gap_either(tmp_path):
    settings = {"num_iterations": 2, "max_steps": 4, "entropy_coef": 0.01, "per_device_eval_batch_size": 4}
    trainer = exact("granitemoe", tmp_path, settings | {"model_init_kwargs": {"dtype": torch.bfloat16}})
    trainer.train()
    assert logged(trainer, GAP) == [0] * 4
    trainer.evaluate(trainer.train_dataset.select([0]))
    assert logged(trainer, f"eval_{GAP}") == [0]


def test_an_evaluation_samples_from_weights_that_were_changed_by_hand(tmp_path):
    trainer = exact("qwen3", tmp_path, {"per_device_eval_batch_size": 4})
    seen = watch(trainer)
    for _ in range(2):
        trainer.evaluate(trainer.train_dataset.select([0]))
        trainer.model.model.norm.weight.data *= 2
    assert logged(trainer, f"eval_{GAP}") == [0, 0]
    assert seen[0][0] != seen[1][0]


def test_images_are_refused_and_not_dropped(tmp_path):
    trainer = exact("qwen3", tmp_path)
    tokenize = trainer._tokenize_prompts  # a processor for images would need torchvision
    trainer._tokenize_prompts = lambda prompts: (tokenize(prompts)[0], [["an image"]] * len(prompts), {})
    with pytest.raises(RequestError, match="text alone"):
        trainer._generate(["5 6"] * 4)


@pytest.mark.slow
def test_a_resumed_run_samples_what_the_first_did(tmp_path):
    runs = []
    for checkpoint in (None, str(tmp_path / "checkpoint-1")):
        trainer = exact("qwen3", tmp_path, {"save_strategy": "steps", "save_steps": 1})
        runs.append(watch(trainer))
        trainer.train(resume_from_checkpoint=checkpoint)
    assert runs[0][0] != runs[0][1]
    assert runs[1] == runs[0][1:]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_p", 0.9),
        ("top_k", 5),
        ("min_p", 0.1),
        ("repetition_penalty", 1.1),
        ("generation_kwargs", {"suppress_tokens": [1]}),
        ("use_vllm", True),
        ("neftune_noise_alpha", 5.0),
    ],
)
def test_a_setting_under_which_the_gap_cannot_be_zero_is_refused_by_name(name, value, tmp_path):
    with pytest.raises(StartupError, match=f"With {name}="):
        exact("qwen3", tmp_path, {name: value})
