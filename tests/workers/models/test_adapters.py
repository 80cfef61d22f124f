"""Adapters that PEFT saved, against the same PEFT models after `make_exact`."""

import json
import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from samebits import RequestError, StartupError, make_exact, served_weights
from samebits.workers.checkpoints.locate import checkpoint_at
from samebits.workers.config import EngineConfig
from samebits.workers.models.description import describe_model
from tests.support.adapters import saved_adapter
from tests.support.bits import assert_same_bits, same_bits
from tests.support.checkpoints import dequantize, tiny_checkpoint
from tests.support.engine import DENSE, FP8, LATENT, WINDOWED, tiny_engine
from tests.support.exact import answer_logprobs
from tests.support.rollouts import roll_out, serve
from tests.support.versions import checkpoint, fresh_state, later_tensors, state, tiny_llm

pytest.importorskip("peft")

STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": ["q_proj"]}
PATTERNS = {
    "target_modules": ["k_proj", "up_proj", "lm_head"],
    "modules_to_save": ["norm"],
    "rank_pattern": {"k_proj": 3},
    "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 11},
}
SLOW = [("qwen2", {"bias": "all"}), ("mixtral", {}), ("granitemoe", STACKS), ("qwen3_next", {})]
SLOW += [("qwen3_moe", {}), ("qwen3_5_moe_text", STACKS), ("gemma4_text", {})]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    saved_adapter(DENSE, folder)
    return folder


@pytest.fixture(scope="module")
def base():
    with tiny_llm(tiny_checkpoint(DENSE)) as llm:
        yield llm


@pytest.mark.parametrize(
    ("family", "settings", "device"),
    [
        ("llama", PATTERNS, "cpu"),
        (LATENT, {"use_rslora": True}, "cpu"),
        (WINDOWED, STACKS, "cpu"),
        *(pytest.param(*case, "cpu", marks=pytest.mark.slow) for case in SLOW),
        *(pytest.param(*case, "cuda", marks=pytest.mark.gpu) for case in [(LATENT, {}), (WINDOWED, STACKS)]),
    ],
)
def test_an_adapter_is_served_with_the_trainers_bits(family, settings, device, tmp_path):
    model = make_exact(saved_adapter(family, tmp_path, **settings))
    with serve(tmp_path, device=device) as engine:
        rollouts = roll_out(engine)
        assert engine.stage_weights(dict(served_weights(model))) == engine.info.fingerprint
    with torch.no_grad():
        assert_same_bits(answer_logprobs(model, rollouts), rollouts.logprobs)
        with model.disable_adapter():
            assert not same_bits(answer_logprobs(model, rollouts), rollouts.logprobs)


def test_every_way_to_give_an_adapter_serves_the_same(adapter, tmp_path):
    expected, own = fresh_state(adapter), tiny_checkpoint(DENSE)
    assert fresh_state(own, enable_lora=True, lora_modules=[f"mine={adapter}"]) == expected
    both = checkpoint(DENSE, tmp_path / "both", later_tensors(DENSE))
    shutil.copytree(adapter, both, dirs_exist_ok=True)
    with tiny_llm(own) as llm:
        before = state(llm)
        for _ in range(2):  # the second replaces the first
            llm.update_weights(adapter)
            assert state(llm) == expected != before
        llm.update_weights(both)
        assert state(llm) == fresh_state(both) != expected
        later = llm.info.fingerprint
        assert llm.update_weights(checkpoint(DENSE, tmp_path / "later", later_tensors(DENSE))) != later
        assert llm.update_weights(adapter) == later
        llm.update_weights({"model.norm.weight": later_tensors(DENSE, 2)["model.norm.weight"]})
        with pytest.raises(RequestError, match="needs its base in a folder"):
            llm.update_weights(adapter)


def test_an_llm_says_when_a_whole_checkpoint_takes_the_place_of_its_adapter(base, adapter, caplog):
    with tiny_llm(tiny_checkpoint(DENSE), lora_modules=f"mine={adapter}") as llm:
        assert llm.update_weights(adapter) != base.info.fingerprint and not caplog.text
        for _ in range(2):
            assert llm.update_weights(tiny_checkpoint(DENSE)) == base.info.fingerprint
    assert caplog.text.count("without the adapter 'mine'") == 1


def test_an_adapter_of_separate_experts_is_that_of_the_same_stacks(tmp_path):
    """As transformers 4 named them."""
    stacked, separate = tmp_path / "stacked", tmp_path / "separate"
    saved_adapter("qwen3_moe", stacked, target_modules=[], target_parameters=["experts.down_proj"])
    shutil.copytree(stacked, separate)
    tensors = {}
    for name, stack in load_file(stacked / "adapter_model.safetensors").items():
        each = stack.split(4) if "lora_A" in name else stack.view(len(stack), 4, -1).unbind(2)
        tensors |= {name.replace("lora_", f"{n}.down_proj.lora_"): x.contiguous() for n, x in enumerate(each)}
    save_file({name: x.clone() for name, x in tensors.items()}, separate / "adapter_model.safetensors")
    with closing(tiny_engine("qwen3_moe")) as engine:
        first, second = (engine.stage_weights(checkpoint_at(folder)) for folder in (stacked, separate))
        assert first == second != engine.info.fingerprint


def test_an_fp8_base_is_widened(adapter, tmp_path, caplog):
    caplog.set_level("INFO", "samebits")
    dequantize(shutil.copytree(tiny_checkpoint(FP8), tmp_path / "wide"))
    with tiny_llm(tiny_checkpoint(FP8), enable_lora=True) as llm:
        before = llm.info.fingerprint
        llm.update_weights(adapter)
        assert state(llm) == fresh_state(tmp_path / "wide", lora_modules=f"mine={adapter}")
        assert llm.info.fingerprint != before == llm.update_weights(tiny_checkpoint(FP8))
    assert "Widening the FP8 weights" in caplog.text
    with tiny_llm(tiny_checkpoint(FP8)) as llm, pytest.raises(RequestError, match="--enable-lora"):
        llm.update_weights(adapter)


def test_a_widened_mxfp4_base_gives_the_same_answers():
    plain, wide = (fresh_state(tiny_checkpoint("gpt_oss_mxfp4"), enable_lora=on) for on in (False, True))
    assert plain[1] == wide[1] and plain[0] != wide[0]


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
        ({"alora_invocation_tokens": [5]}, {}, "alora_invocation_tokens"),
        ({"a_later_variant": {"on": 1}}, {}, "a_later_variant"),
        ({"r": 8}, {}, "has rank 4"),
        ({"alpha_pattern": {"q_proj": 1, "self_attn.q_proj": 2}}, {}, "only one key matches"),
        ({"rank_pattern": {"(": 1}}, {}, "no regular expression"),
        ({}, {f"{Q}.lora_A.weight": None}, "only one of lora_A and lora_B"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(4, 7)}, "fit no matrix"),
        ({}, {f"{Q}.lora_A.weight": torch.full((4, 256), torch.nan)}, "a NaN"),
        ({}, {f"{Q}.lora_magnitude_vector": torch.ones(4)}, "no place for: .*lora_magnitude_vector"),
        ({}, {"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4)}, "on the embedding"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(385, 256)}, "was resized"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(base, adapter, tmp_path, settings, tensors, message):
    folder = shutil.copytree(adapter, tmp_path / "changed")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    changed = load_file(adapter / weights.name) | tensors
    save_file({name: x for name, x in changed.items() if x is not None}, weights)
    with pytest.raises(RequestError, match=message):
        base.update_weights(folder)


@pytest.mark.parametrize("settings", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["embed_tokens"]}])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_may_not_untie_the_head(settings, tmp_path):
    assert saved_adapter("granitemoe", tmp_path, **settings).config.tie_word_embeddings
    with pytest.raises(StartupError, match="the model ties them"):
        tiny_llm(tmp_path)


def test_an_adapter_as_the_model_brings_its_own_tokenizer(adapter, tmp_path):
    shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
    shutil.copy(tiny_checkpoint(DENSE) / "config.json", tmp_path)  # as some trainers do
    plain = describe_model(EngineConfig(model=str(tmp_path)))
    assert plain.folder == plain.tokenizer_folder == tiny_checkpoint(DENSE)
    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {"<end>": 77}}}')
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    own = describe_model(EngineConfig(model=str(tmp_path)))
    assert (own.folder, own.tokenizer_folder) == (plain.folder, tmp_path)
    assert set(own.spec.eos_token_ids) - set(plain.spec.eos_token_ids) == {77}


def test_lora_modules_names_one_adapter(adapter):
    assert EngineConfig(model="m", lora_modules='{"name": "a", "path": "b=c"}').lora_module == ("a", "b=c")
    for given, message in [("folder", "must be NAME=FOLDER"), (["a=b", "c=d"], "takes one adapter")]:
        with pytest.raises(StartupError, match=message):
            EngineConfig(model="m", lora_modules=given)
    with pytest.raises(StartupError, match="only one is served at a time"):
        tiny_llm(adapter, lora_modules=f"a={adapter}")
    with pytest.raises(StartupError, match=r"adapter_config\.json is missing"):
        tiny_llm(tiny_checkpoint(DENSE), lora_modules=f"a={tiny_checkpoint(DENSE)}")
