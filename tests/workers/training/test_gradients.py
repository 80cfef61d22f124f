"""Each parameter's gradient against that of transformers in fp32: |ours - theirs| / |theirs|, in L2 norms.

transformers is made to choose the experts that we chose. Otherwise rounding flips a few close choices, and
that noise would hide real mistakes.
"""

import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

from samebits.workers.training import attention_gradients, delta_gradients, gradients, logprobs
from samebits.workers.training.layers import TrainableKernels
from tests.support.checkpoints import UNQUANTISED, quick_or_slow, read_tensors, tiny_checkpoint
from tests.support.rollouts import random_tokens, tiny_model

TOLERANCE = 0.1
# bf16's own noise passes that in these, so they are held to transformers in bf16. test_smooth_forms.py checks
# their backward passes where there is no such noise.
NOISY = ("gpt_oss", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
PROMPTS, ANSWERS, TEMPERATURES = random_tokens(30, 1), random_tokens(41, 22)[::-1], (0.7, 1.3)
ADVANTAGES = torch.linspace(-1, 2, 63)


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    """So that slices start within sequences and straddle them."""
    monkeypatch.setattr(attention_gradients, "QUERY_ROWS", 24)
    monkeypatch.setattr(delta_gradients, "CHUNK", 24)
    monkeypatch.setattr(logprobs, "SCORED_ROWS", 24)


class SameExperts(TorchFunctionMode):
    """Makes each layer's top-k, of experts or of their groups, pick the given experts."""

    def __init__(self, choices, experts):
        super().__init__()
        self.choices, self.experts = list(choices), experts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in (torch.topk, torch.Tensor.topk) or args[0].ndim != 2:
            return func(*args, **kwargs or {})
        scores, per_group = args[0], self.experts // args[0].shape[1]
        chosen = self.choices.pop(0) if per_group == 1 else self.choices[0] // per_group
        ids = func(scores.scatter(1, chosen.long(), 1e9), *args[1:], **kwargs or {}).indices
        return scores.gather(1, ids), ids


def our_gradients(family):
    model, choices = tiny_model(family), []
    with mock.patch.object(TrainableKernels, "group", lambda _, ids, count: choices.append(ids) or ids):
        (model(model.pack(PROMPTS, ANSWERS, temperature=TEMPERATURES)) @ ADVANTAGES).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}, choices


@cache
def their_gradients(family, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint(family), dtype=dtype)
    choices, start, scores = our_gradients(family)[1], 0, []
    for prompt, answer, temperature in zip(PROMPTS, ANSWERS, TEMPERATURES, strict=True):
        tokens = torch.tensor([prompt + answer[:-1]])
        rows = slice(start, start := start + tokens.numel())
        with SameExperts([ids[rows] for ids in choices], 16) as forcing:
            logits = model(tokens).logits[0, -len(answer) :].float()
        assert not forcing.choices
        scores.append((logits / temperature).log_softmax(-1)[range(len(answer)), answer])
    (torch.cat(scores) @ ADVANTAGES).backward()
    # Saving gives them the checkpoint's names and shapes.
    for parameter in model.parameters():
        parameter.data = parameter.grad
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        return read_tensors(Path(scratch))


def errors_of(family, ours=None):
    theirs, ours = their_gradients(family), ours or our_gradients(family)[0]
    trained = {name for name in theirs if not name.endswith(("e_score_correction_bias", "layer_scalar"))}
    assert trained <= ours.keys() <= theirs.keys()
    # An expert that no token chose has a gradient of zero in both.
    errors = {
        name: (ours[name] - theirs[name]).norm() / theirs[name].norm().clamp(min=1e-30) for name in trained
    }
    assert all(error.isfinite() for error in errors.values())
    name = max(errors, key=errors.get)
    print(
        f"{family}: median {torch.stack([*errors.values()]).median():.4f}, worst {errors[name]:.4f} in {name}"
    )
    return torch.stack([*errors.values()])


def worst_error(family):
    return errors_of(family).max()


@pytest.mark.parametrize("family", quick_or_slow(name for name in UNQUANTISED if name not in NOISY))
def test_gradients_agree_with_transformers(family):
    assert worst_error(family) <= TOLERANCE


@pytest.mark.parametrize("family", quick_or_slow(NOISY))
def test_noisy_gradients_agree_as_well_as_those_of_transformers_in_bf16(family):
    ours, in_bf16 = errors_of(family), errors_of(family, their_gradients(family, torch.bfloat16))
    assert ours.median() <= 1.25 * in_bf16.median()
    assert ours.max() < 0.5  # no parameter's is missing, or off by a factor of 2


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_they_agree_with_the_bf16_arithmetic_of_a_gpu_too(family, monkeypatch):
    for module in (gradients, logprobs):
        monkeypatch.setattr(module, "operand", torch.Tensor.bfloat16)
    assert worst_error(family) <= TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize(("kv_heads", "key_size", "value_size"), [(2, 128, 128), (8, 192, 128), (8, 32, 32)])
def test_flash_attention_gives_the_gradients_of_the_fp32_slices(kv_heads, key_size, value_size):
    positions = torch.cat([torch.arange(length, dtype=torch.int32) for length in (300, 1, 77)])
    shapes = [(8 * value_size,), (8, key_size), (kv_heads, key_size), (kv_heads, value_size)]
    torch.manual_seed(0)
    given = [torch.randn(len(positions), *shape, device="cuda").bfloat16() / 2 for shape in shapes]
    found = attention_gradients.by_flash_attention(*given, positions)
    expected = attention_gradients.by_slices(*(x.float() for x in given), positions)
    for ours, its in zip(found, expected, strict=True):
        assert (ours - its).norm() <= 0.02 * its.norm()


def _turned_back(x, angles, turn=attention_gradients._turn):
    return turn(x, angles * torch.tensor([[1.0], [-1.0]]))


def _norm_with_a_fixed_divisor(x, gain, epsilon):
    return x * (x.detach().square().mean(-1, keepdim=True) + epsilon).rsqrt() * gain


@pytest.mark.parametrize(
    ("family", "module", "name", "mistake"),
    [
        ("deepseek_v3", attention_gradients, "_turn", _turned_back),
        ("qwen3", attention_gradients, "rms", _norm_with_a_fixed_divisor),
        ("qwen3_moe", gradients, "ROUTER_EPSILON", 0.1),
    ],
    ids=["rotation", "head_norm", "router"],
)
def test_control_a_mistake_in_the_backward_pass_is_caught(monkeypatch, family, module, name, mistake):
    their_gradients(family)
    monkeypatch.setattr(module, name, mistake)
    assert worst_error(family) > TOLERANCE
