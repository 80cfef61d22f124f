"""Against transformers in fp32, our mean logprob error is at most 1.25 times that of transformers in bf16."""

import json
import shutil
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

from samebits.workers.checkpoints.locate import locate
from samebits.workers.models.load import attention_shape
from tests.support.bits import assert_same_bits, same_bits
from tests.support.checkpoints import (
    FAMILIES,
    GRANITE,
    OLMO2,
    SMOLLM2,
    SMOLLM3,
    dequantize,
    edit_config,
    quick_or_slow,
    read_tensors,
    tiny_checkpoint,
    write_tensors,
)
from tests.support.forward import load, logits, random_tokens

LIMIT = 1.25
LARGE = [pytest.mark.slow, pytest.mark.large]
TOKENS = random_tokens(600)  # more than one chunk of keys, and more than the scaled ropes' original length
# Long, because with experts the error is noisy: over 50 tokens, Granite's ratio ranges from 0.7 to 1.6.
TEXT = Path(__file__).with_name("passage.txt").read_text()


class Reference:
    def __init__(self, folder, tokens):
        self.exact = self._logits(folder, tokens, torch.float32).double().log_softmax(-1)
        self.bf16_error = self._error(self._logits(folder, tokens, torch.bfloat16))

    def ratio(self, ours):
        error = self._error(ours)
        print(f"error {error:.4f}, transformers in bf16 {self.bf16_error:.4f}: {error / self.bf16_error:.2f}")
        return error / self.bf16_error

    def _error(self, scores):
        return (scores.double().log_softmax(-1) - self.exact).abs().mean().item()

    @staticmethod
    @torch.inference_mode()
    def _logits(folder, tokens, dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        return model(torch.tensor([tokens])).logits[0]


@cache
def reference(family):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(tiny_checkpoint(family), Path(scratch) / family)
        dequantize(folder)
        return Reference(folder, TOKENS)


@pytest.mark.parametrize("family", quick_or_slow(FAMILIES))
def test_tiny_checkpoint(family):
    assert reference(family).ratio(logits(load(tiny_checkpoint(family)), TOKENS)) <= LIMIT


@pytest.mark.parametrize(
    "family",
    quick_or_slow(["llama", "deepseek_v3_fp8", "gpt_oss_mxfp4", "gemma4_text", "qwen3_5_text", "ministral3"]),
)
def test_the_same_definition_runs_on_the_stock_kernels(family):
    assert reference(family).ratio(logits(load(tiny_checkpoint(family), invariant=False), TOKENS)) <= LIMIT


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("mixtral", {"sliding_window": 64}),
    ],
)
def test_variant(copy_of, family, changes):
    folder = copy_of(family, **changes)
    assert Reference(folder, TOKENS).ratio(logits(load(folder), TOKENS)) <= LIMIT


@pytest.mark.parametrize(
    "name",
    [
        SMOLLM2,
        pytest.param(GRANITE, marks=pytest.mark.slow),
        *(pytest.param(name, marks=LARGE) for name in (OLMO2, SMOLLM3)),
    ],
)
def test_published_checkpoint(name):
    folder = locate(name, weights=True)
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
    assert Reference(folder, tokens).ratio(logits(load(folder), tokens)) <= LIMIT


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"rope_theta": 9e5}),
        ("llama", {"factor": 7.0}),
        ("qwen2", {"attention_factor": 1.0}),
        ("deepseek_v2", {"beta_fast": 16}),
        ("deepseek_v3", {"mscale": 1.0}),
    ],
)
def test_a_wrong_rope_fails_the_rule(copy_of, family, changes):
    folder = copy_of(family)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_config(folder, rope_parameters=rope | changes)
    assert reference(family).ratio(logits(load(folder), TOKENS)) > LIMIT


@pytest.mark.parametrize(
    ("family", "scale"),
    [
        ("llama", 1.05 * 32**-0.5),
        ("granitemoe", 32**-0.5),
        ("deepseek_v2", 96**-0.5),
        ("deepseek_v3", 96**-0.5),
    ],
    ids=["5% too high", "no attention_multiplier", "v2 without mscale_all_dim", "v3 without mscale_all_dim"],
)
def test_a_wrong_softmax_scale_fails_the_rule(family, scale):
    model = load(tiny_checkpoint(family))
    wrong = replace(attention_shape(model.spec), scale=scale)
    assert reference(family).ratio(logits(model, TOKENS, wrong)) > LIMIT


def test_a_wrong_router_bias_fails_the_rule(copy_of):
    folder = copy_of("deepseek_v3")
    tensors = read_tensors(folder)
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"].zero_()
    write_tensors(folder, tensors)
    assert reference("deepseek_v3").ratio(logits(load(folder), TOKENS)) > LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_a_state_stays_accurate_over_8000_tokens(family):
    folder, tokens = tiny_checkpoint(family), random_tokens(8000)
    assert Reference(folder, tokens).ratio(logits(load(folder), tokens)) <= LIMIT


@pytest.mark.parametrize(
    ("family", "suffix", "mistake"),
    [
        ("qwen3_5_text", "A_log", lambda x: x + 0.37),  # as with powers of 2 for those of e
        ("qwen3_5_text", "conv1d.weight", lambda x: x.flip(-1)),
        ("gpt_oss", "sinks", lambda x: x - 100),
    ],
    ids=["decay", "convolution", "sinks"],
)
def test_a_wrong_decay_convolution_or_sink_fails_the_rule(copy_of, family, suffix, mistake):
    folder = copy_of(family)
    write_tensors(
        folder, {k: mistake(x) if k.endswith(suffix) else x for k, x in read_tensors(folder).items()}
    )
    assert reference(family).ratio(logits(load(folder), TOKENS)) > LIMIT


def test_a_window_of_one_more_key_fails_the_rule(copy_of):
    assert reference("mistral").ratio(logits(load(copy_of("mistral", sliding_window=25)), TOKENS)) > LIMIT


def test_mxfp4_gives_the_bits_of_its_widened_weights_in_less_memory(copy_of):
    dequantize(plain := copy_of("gpt_oss_mxfp4"))
    packed, widened = load(tiny_checkpoint("gpt_oss_mxfp4")), load(plain)
    assert_same_bits(logits(packed, TOKENS[:40]), logits(widened, TOKENS[:40]))
    experts = [model.layers[0].mlp.experts.down.nbytes for model in (packed, widened)]
    assert experts[0] < 0.3 * experts[1]


@pytest.mark.parametrize("family", ["qwen3_fp8", "deepseek_v3_fp8"])
def test_fp8_gives_the_bits_of_its_dequantised_weights_in_less_memory(copy_of, family):
    plain, mixed = copy_of(family), copy_of(family)
    dequantize(plain)
    dequantize(mixed, only=("k_proj", "kv_a_proj_with_mqa", "experts.3.up_proj", "o_proj"))
    models = [load(folder) for folder in (tiny_checkpoint(family), mixed, plain)]
    answers = [logits(model, TOKENS[:40]) for model in models]
    assert_same_bits(answers[0], answers[1])
    assert_same_bits(answers[0], answers[2])
    assert not same_bits(answers[0], logits(load(tiny_checkpoint(family.removesuffix("_fp8"))), TOKENS[:40]))
    assert models[0].weight_bytes < models[1].weight_bytes < models[2].weight_bytes
