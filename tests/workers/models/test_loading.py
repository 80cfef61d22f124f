import json
import logging
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file

from samebits.errors import StartupError
from tests.support.bits import assert_same_bits
from tests.support.checkpoints import read_tensors, tiny_checkpoint, write_tensors
from tests.support.forward import load, logits, random_tokens

KEYS = "model.layers.1.self_attn.k_proj.weight"


def remarks(caplog):
    return [record.getMessage() for record in caplog.records if record.name != "samebits.workers.progress"]


def change_tensors(folder, changes):
    """None removes a tensor."""
    tensors = read_tensors(folder) | changes
    write_tensors(folder, {name: tensor for name, tensor in tensors.items() if tensor is not None})
    return folder


def shard(folder):
    tensors = read_tensors(folder)
    places = {name: f"model-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def assert_same_model(folder, family):
    ours, original = load(folder), load(tiny_checkpoint(family))
    assert ours.weights_digest == original.weights_digest
    assert_same_bits(logits(ours, random_tokens(8)), logits(original, random_tokens(8)))


def assert_refused(folder, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        load(folder)


def test_the_file_split_changes_nothing(copy_of):
    assert_same_model(shard(copy_of("deepseek_v3_fp8")), "deepseek_v3_fp8")


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "deepseek_v2"])
def test_stacked_experts_are_the_same_model(tmp_path, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint(family))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert read_tensors(tmp_path).keys() != read_tensors(tiny_checkpoint(family)).keys()
    assert_same_model(tmp_path, family)


def test_a_family_may_store_its_experts_under_the_names_of_another(copy_of):
    def as_mixtral(name):
        for role, number in {"gate": 1, "up": 3, "down": 2}.items():
            name = name.replace(f"{role}_proj", f"w{number}")
        return name.replace(".mlp.", ".block_sparse_moe.")

    folder = copy_of("qwen3_moe")
    write_tensors(folder, {as_mixtral(name): tensor for name, tensor in read_tensors(folder).items()})
    assert_same_model(folder, "qwen3_moe")


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "fp16"), (torch.float32, "fp32")])
def test_other_floats_are_rounded_to_bf16_with_a_log_line(copy_of, caplog, dtype, name):
    tensors = {
        key: (value.float() * 1.003).to(dtype) for key, value in read_tensors(copy_of("llama")).items()
    }
    wide = change_tensors(copy_of("llama"), tensors)
    rounded = change_tensors(copy_of("llama"), {key: value.bfloat16() for key, value in tensors.items()})
    with caplog.at_level(logging.INFO, logger="samebits"):
        assert load(wide).weights_digest == load(rounded).weights_digest
    assert remarks(caplog) == [f"Casting {name} weights to bf16."]


def test_the_router_bias_stays_fp32(caplog):
    folder = tiny_checkpoint("deepseek_v3")
    with caplog.at_level(logging.INFO, logger="samebits"):
        bias = load(folder).layers[1].mlp.router_bias
    assert_same_bits(bias, read_tensors(folder)["model.layers.1.mlp.gate.e_score_correction_bias"])
    assert (bias.dtype, remarks(caplog)) == (torch.float32, [])


def test_the_prediction_layer_and_stored_frequencies_are_skipped(copy_of):
    spare = ["model.layers.2.eh_proj.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    folder = copy_of("deepseek_v3", num_nextn_predict_layers=1)
    assert_same_model(change_tensors(folder, {name: torch.ones(4) for name in spare}), "deepseek_v3")
    assert_refused(
        change_tensors(folder, {"model.layers.3.eh_proj.weight": torch.ones(4)}), "layers.3.eh_proj"
    )


@pytest.mark.parametrize(
    ("family", "rename"),
    [
        ("llama", "_orig_mod.{}".format),
        ("mixtral", "module._orig_mod.{}".format),
        ("qwen2", lambda name: name.replace(".self_attn.", "._checkpoint_wrapped_module.self_attn.")),
    ],
)
def test_a_trainers_wrappers_and_value_head_are_left_out_with_a_log_line(copy_of, caplog, family, rename):
    folder = copy_of(family)
    tensors = read_tensors(folder) | {"v_head.summary.weight": torch.ones(1, 4)}
    write_tensors(folder, {rename(name): tensor for name, tensor in tensors.items()})
    with caplog.at_level(logging.INFO, logger="samebits"):
        assert_same_model(folder, family)
    assert [message.split()[0] for message in remarks(caplog)] == ["Reading", "Skipping"]


def test_a_tensor_under_two_names_is_refused(copy_of):
    assert_refused(change_tensors(copy_of("llama"), {f"module.{KEYS}": torch.ones(4)}), "one tensor twice")


def test_a_tied_head_may_be_stored_only_as_a_copy(copy_of):
    folder = copy_of("qwen2")
    head = read_tensors(folder)["model.embed_tokens.weight"]
    assert_same_model(change_tensors(folder, {"lm_head.weight": head}), "qwen2")
    head[-1, -1] += 1
    assert_refused(change_tensors(folder, {"lm_head.weight": head}), "Set tie_word_embeddings to false")


def test_a_loaded_model_does_not_depend_on_its_files(copy_of):
    file = copy_of("llama") / "model.safetensors"
    model = load(file.parent)
    before = logits(model, random_tokens(8))
    file.write_bytes(bytes(file.stat().st_size))
    assert_same_bits(logits(model, random_tokens(8)), before)


@pytest.mark.parametrize("dummy", [False, True])
def test_the_meta_device_loads_shapes_alone(dummy):
    folder = tiny_checkpoint("deepseek_v3_fp8")
    model = load(folder, dummy=dummy, device="meta", invariant=False)
    assert model.head.values.is_meta
    assert model.weight_bytes == load(folder, invariant=False).weight_bytes


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", KEYS),
        ("llama", "lm_head.weight"),
        ("qwen3_fp8", f"{KEYS}_scale_inv"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.0.w3.weight"),
        ("granitemoe", "model.layers.0.block_sparse_moe.input_linear.weight"),
    ],
)
def test_a_missing_tensor_is_named(copy_of, family, name):
    assert_refused(change_tensors(copy_of(family), {name: None}), f"lacks the tensor {name}.")


@pytest.mark.parametrize(
    ("family", "name", "tensor", "message"),
    [
        ("qwen3", "model.layers.0.self_attn.q_proj.bias", torch.ones(256), "does not use"),
        ("qwen3", f"{KEYS}_scale_inv", torch.ones(1, 2), "does not use"),
        ("qwen3", KEYS, torch.ones(256, 64), "shape [256, 64], where [64, 256] is expected"),
        ("qwen3_fp8", f"{KEYS}_scale_inv", torch.ones(2, 2), "shape [2, 2], where [1, 2] is expected"),
        ("qwen3", KEYS, torch.ones(64, 256, dtype=torch.int8), "stored as I8"),
        ("qwen3", KEYS, torch.ones(64, 256).to(torch.float8_e4m3fn), "quantization_config"),
    ],
)
def test_a_surplus_or_misshapen_tensor_is_named(copy_of, family, name, tensor, message):
    folder = change_tensors(copy_of(family), {name: tensor})
    assert_refused(folder, name)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "is truncated"),
        (lambda file: file.write_bytes(b""), "is truncated"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "is only a git-lfs"),
        (lambda file: file.write_bytes(file.with_stem("model-0").read_bytes()), "repeats"),
    ],
    ids=["missing", "truncated", "empty", "pointer", "repeated"],
)
def test_a_bad_shard_is_named(copy_of, damage, message):
    folder = shard(copy_of("llama"))
    damage(folder / "model-1.safetensors")
    assert_refused(folder, f"model-1.safetensors {message}")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", "convert .bin weights"),
        ("model-00001-of-00002.safetensors", "need their index"),
        ("notes.txt", "--load-format dummy"),
    ],
)
def test_a_folder_without_readable_weights_is_refused(copy_of, name, message):
    folder = copy_of("llama")
    (folder / "model.safetensors").rename(folder / name)
    assert_refused(folder, message)
    assert load(folder, dummy=True).weight_bytes == load(tiny_checkpoint("llama")).weight_bytes
