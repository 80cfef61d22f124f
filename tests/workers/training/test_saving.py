import errno
import json
import os
import shutil

import pytest
import torch
import transformers

from samebits.errors import SamebitsError
from samebits.workers.checkpoints.locate import locate
from samebits.workers.training import saving
from samebits.workers.training.model import TrainableModel
from tests.support.bits import assert_same_bits, same_bits
from tests.support.checkpoints import SMOLLM2, dequantize, read_tensors, tiny_checkpoint
from tests.support.engine import DENSE, LATENT
from tests.support.rollouts import random_tokens, take_a_step, tiny_model


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same_bits(found[name], tensor)


def trained(family):
    model = tiny_model(family)
    take_a_step(model, model.pack(random_tokens(9), random_tokens(9)))
    return model


@pytest.mark.parametrize("family", ["qwen2", "granitemoe", "mixtral", "deepseek_v3_fp8"])
def test_transformers_loads_the_shards_as_it_loads_the_source(family, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SHARD_BYTES", 10**6)
    tiny_model(family).save_pretrained(tmp_path / "saved")
    assert len(list((tmp_path / "saved").glob("*.safetensors"))) > 1
    dequantize(source := shutil.copytree(tiny_checkpoint(family), tmp_path / "source"))
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert_same_tensors(load(tmp_path / "saved").state_dict(), load(source).state_dict())
    assert_same_tensors(dict(TrainableModel(tmp_path / "saved").named_weights()), read_tensors(source))


def test_experts_that_transformers_saved_as_stacks_give_the_same_bits_and_gradients(tmp_path):
    source = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint("qwen3_moe"))
    source.save_pretrained(tmp_path, save_original_format=False)
    stacked, apart = TrainableModel(tmp_path, device="cpu"), tiny_model("qwen3_moe")
    batch = apart.pack(random_tokens(30), random_tokens(30))
    for model in (stacked, apart):
        take_a_step(model, batch)
    assert stacked.state_dict().keys() == source.state_dict().keys()
    assert_same_bits(stacked(batch).detach(), apart(batch).detach())


def test_named_weights_are_copies_of_what_is_saved(tmp_path):
    model = trained(LATENT)
    model.save_pretrained(tmp_path)
    weights = dict(model.named_weights())
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert_same_tensors(weights, read_tensors(tmp_path))
    assert weights["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32


def test_saving_in_fp32_keeps_every_bit_of_the_parameters(tmp_path):
    model = trained(DENSE)
    model.save_pretrained(tmp_path, dtype=torch.float32)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"
    assert_same_tensors(TrainableModel(tmp_path).state_dict(), model.state_dict())
    head = model.state_dict()["lm_head.weight"]
    assert not same_bits(head, head.bfloat16().float())


def test_the_tokenizer_and_the_defaults_are_saved_even_once_the_source_is_gone(tmp_path):
    source, published = (
        shutil.copytree(tiny_checkpoint(DENSE), tmp_path / "source"),
        locate(SMOLLM2, weights=False),
    )
    names = ["generation_config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"]
    for name in names:
        shutil.copyfile(published / name, source / name)
    model = TrainableModel(source)
    shutil.rmtree(source)
    model.save_pretrained(saved := tmp_path / "runs" / "step 1")
    assert all((saved / name).read_bytes() == (published / name).read_bytes() for name in names)
    assert transformers.AutoTokenizer.from_pretrained(saved).chat_template
    assert len({path.stat().st_mode for path in saved.iterdir()}) == 1
    assert saved.stat().st_mode == saved.parent.stat().st_mode


def test_a_save_that_fails_midway_leaves_nothing(tmp_path, monkeypatch):
    save_file, shards = saving.save_file, []

    def fill_the_disk(tensors, path, metadata):
        assert not (tmp_path / "saved").exists()  # so a kill at this point leaves no checkpoint either
        if shards:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        shards.append(path)
        save_file(tensors, path, metadata)

    monkeypatch.setattr(saving, "SHARD_BYTES", 10**6)
    monkeypatch.setattr(saving, "save_file", fill_the_disk)
    with pytest.raises(SamebitsError, match="No space left"):
        tiny_model(DENSE).save_pretrained(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("target", "message"), [(".", "exists"), ("notes", "exists"), ("notes/in", "Cannot save")]
)
def test_nothing_is_overwritten(tmp_path, target, message):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(SamebitsError, match=message):
        tiny_model(DENSE).save_pretrained(tmp_path / target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
