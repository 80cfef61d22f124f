import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from samebits.errors import StartupError
from samebits.workers.messages import Request, Sampling
from samebits.workers.models.spec_reader import read_spec
from tests.support.checkpoints import edit_config, tiny_checkpoint
from tests.support.engine import run, tiny_engine
from tests.support.specs import with_new_field

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 256}


def test_reading_a_spec_needs_no_torch():
    code = (
        "import sys, samebits.workers.checkpoints.locate, samebits.workers.models.spec_reader;"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("family", "old"),
    [
        ("qwen3", {"rope_theta": 1000000, "rope_scaling": None}),
        ("qwen2", {"rope_theta": 10000, "rope_scaling": YARN}),
        ("mixtral", {}),
    ],
)
def test_both_spellings_of_rope_give_one_model(copy_of, family, old):
    spec = read_spec(copy_of(family, without=["rope_parameters"], **old))
    assert spec == read_spec(tiny_checkpoint(family))
    assert spec.canonical() == read_spec(tiny_checkpoint(family)).canonical()


def test_yarn_added_to_a_new_config_keeps_its_theta_and_extends_its_length(copy_of):
    spec = read_spec(copy_of("qwen3", rope_scaling=YARN | {"original_max_position_embeddings": 2048}))
    assert (spec.rope.theta, spec.rope.scaling.factor, spec.max_positions) == (1e6, 8, 16384)


def test_canonical_form_holds_just_what_affects_bits(copy_of):
    def canonical(**changes):
        return read_spec(copy_of("granitemoe", **changes)).canonical()

    assert canonical() == canonical(max_position_embeddings=64, eos_token_id=7, dtype="float16", note="x")
    changes = ["rms_norm_eps", "logits_scaling", "attention_multiplier", "num_experts_per_tok"]
    assert len({canonical(), *(canonical(**{key: 2}) for key in changes)}) == 1 + len(changes)


@pytest.mark.parametrize("part", [None, "rope", "latent", "experts", "multipliers"])
@pytest.mark.parametrize(("default", "other"), [(None, 0), (1.0, 2.0), ((), (1, 3))])
def test_a_new_field_is_in_the_canonical_form_unless_at_its_default(part, default, other):
    spec = read_spec(tiny_checkpoint("deepseek_v3"))

    def canonical(value):
        grown = with_new_field(getattr(spec, part) if part else spec, "new", default=default, value=value)
        return (replace(spec, **{part: grown}) if part else grown).canonical()

    assert canonical(default) == spec.canonical()
    written = json.loads(canonical(other))
    assert json.dumps((written[part] if part else written)["new"]) == json.dumps(other)


def test_end_tokens_come_from_both_files(copy_of):
    folder = copy_of("llama", eos_token_id=[9, 2])
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 2, 384]}')
    assert read_spec(folder).eos_token_ids == (2, 7, 9)
    (folder / "generation_config.json").unlink()
    edit_config(folder, eos_token_id=None)
    assert read_spec(folder).eos_token_ids == ()


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer.json": {"added_tokens": [{"id": 5, "content": "<end>"}], "model": {"vocab": {"a": 0}}}},
        {"tokenizer.json": {"added_tokens": [], "model": {"vocab": {"<end>": 5}}}},
        {"tokenizer.json": {"added_tokens": [], "model": {"vocab": [[t, 0] for t in [*"abcde", "<end>"]]}}},
        {"vocab.json": {"<end>": 5}},
        {"vocab.json": {"a": 0}, "added_tokens.json": {"<end>": 5}},
    ],
)
def test_the_tokenizers_end_token_counts_too(copy_of, files):
    folder = copy_of("llama", eos_token_id=0)
    (folder / "generation_config.json").write_text('{"eos_token_id": 0}')
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    before = read_spec(folder)
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<end>"}}')
    assert (before.eos_token_ids, read_spec(folder).eos_token_ids) == ((0,), (0, 5))
    assert read_spec(folder).canonical() == before.canonical()
    (folder / next(iter(files))).write_text("{")  # --skip-tokenizer-init still serves such a folder
    assert read_spec(folder) == before


@pytest.mark.parametrize("names", [["FSDPLlamaForCausalLM"], ["LLaMAForCausalLM"], []])
def test_a_wrappers_name_for_the_architecture_is_accepted(copy_of, names):
    assert read_spec(copy_of("llama", architectures=names)) == read_spec(tiny_checkpoint("llama"))


def test_attn_factor_is_ignored_as_in_transformers_with_one_warning(copy_of, caplog):
    plain, folder = (copy_of("qwen3", rope_scaling=YARN | more) for more in ({}, {"attn_factor": 0.878}))
    assert read_spec(folder) == read_spec(folder) == read_spec(plain)
    [warning] = caplog.messages
    assert "rope_scaling.attn_factor" in warning


def test_an_adapter_beside_the_weights_is_not_silently_ignored(copy_of):
    folder = copy_of("llama")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(StartupError, match=r"adapter_config\.json .*merge_and_unload"):
        read_spec(folder)


def test_each_listed_end_token_stops_an_answer(copy_of):
    def answer(folder):
        with closing(tiny_engine("llama", model=str(folder))) as engine:
            sampling = Sampling(max_tokens=6, stop_token_ids=engine.info.eos_token_ids)
            return run(engine, [Request(0, [5, 6], sampling), Request(1, [7, 8], sampling)])

    folder = copy_of("llama")
    first, second = (free.token_ids for free in answer(folder))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [first[1], second[3]]}))
    stopped = [(each.token_ids, each.finish_reason) for each in answer(folder)]
    assert stopped == [(first[:2], "stop"), (second[:4], "stop")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(copy_of, encoding):
    config = copy_of("llama") / "config.json"
    config.write_text(config.read_text(), encoding=encoding, newline="\r\n")
    assert read_spec(config.parent) == read_spec(tiny_checkpoint("llama"))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "not valid JSON"), (b'{"a": "\xe9"}', "not valid JSON"), (b"[]", "JSON object"), (b"{}", "lacks")],
)
def test_a_broken_config_is_refused(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(StartupError, match=f"config.json .*{message}"):
        read_spec(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"model_type": "gemma"}, "model_type"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters.rope_type"),
        ("llama", {"rope_scaling": {"factor": 2}}, "rope_scaling.factor"),
        ("qwen2", {"rope_scaling": YARN | {"mrope_section": [4, 4, 8]}}, "rope_scaling.mrope_section"),
        ("llama", {"sliding_window": 64}, "sliding_window"),
        ("llama", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("qwen3", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("qwen3", {"quantization_config": {"quant_method": "mxfp4"}}, "quant_method"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config.1.skip"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}, "layer_types"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_text", {"linear_key_head_dim": 24}, "linear_key_head_dim"),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, "quant_method"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "weight_block_size"),
        ("qwen3", {"quantization_config": FP8 | {"activation_scheme": "static"}}, "activation_scheme"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(copy_of, family, changes, named):
    with pytest.raises(StartupError, match=f"{named} to .* does not implement"):
        read_spec(copy_of(family, **changes))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"use_sliding_window": False, "sliding_window": 64, "max_window_layers": 1}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 2}),
        ("mixtral", {"sliding_window": 2048}),
    ],
)
def test_a_window_that_never_applies_is_accepted(copy_of, family, changes):
    assert read_spec(copy_of(family, **changes)) == read_spec(tiny_checkpoint(family))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "hidden_size", "256"),
        ("llama", "num_hidden_layers", 0),
        ("llama", "num_key_value_heads", 3),
        ("llama", "head_dim", 33),
        ("llama", "rms_norm_eps", float("nan")),
        ("llama", "tie_word_embeddings", "false"),
        ("llama", "eos_token_id", "</s>"),
        ("llama", "rope_scaling", "yarn"),
        ("deepseek_v3", "num_experts_per_tok", 9),
        ("deepseek_v3", "n_group", 3),
        ("gpt_oss", "layer_types", ["full_attention"]),
        ("gemma4_text", "num_kv_shared_layers", 3),
        ("qwen3_5_text", "linear_num_key_heads", 3),
        ("deepseek_v3", "topk_group", 5),
    ],
)
def test_an_impossible_value_is_refused(copy_of, family, key, value):
    with pytest.raises(StartupError) as refusal:
        read_spec(copy_of(family, **{key: value}))
    assert f"sets {key} to {json.dumps(value)}. It must be" in str(refusal.value)


def test_kimi_k2_is_deepseek_v3(copy_of):
    assert read_spec(copy_of("deepseek_v3", model_type="kimi_k2")) == read_spec(
        tiny_checkpoint("deepseek_v3")
    )
