"""A bad update says what is wrong, and leaves the old weights serving."""

import shutil
from contextlib import closing

import pytest
import torch

from samebits.errors import RequestError, SamebitsError, StartupError
from samebits.workers import weight_updates
from samebits.workers.engine import Engine
from samebits.workers.messages import Checkpoint, Request, Sampling
from samebits.workers.models.spec_reader import read_spec
from tests.support.checkpoints import dequantize, edit_config, tiny_checkpoint
from tests.support.engine import DENSE, FP8, tiny_engine
from tests.support.specs import with_new_field
from tests.support.versions import checkpoint, fresh_state, generate, later_tensors, state, tiny_llm

# Among the last to be read, so that a write before the check would show.
LAST = "model.layers.1.mlp.down_proj.weight"
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def refuses():
    with tiny_llm(tiny_checkpoint(DENSE)) as llm:
        before = state(llm)

        def check(weights, message):
            with pytest.raises(RequestError, match=message):
                llm.update_weights(weights)
            assert state(llm) == before

        yield check


def with_one(tensor, value):
    tensor = tensor.clone()
    tensor[-1, -1] = value
    return tensor


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {LAST: None}, f"lacks the tensor {LAST}"),
        (lambda x: {LAST: x[1:].clone()}, f"{LAST} in .* has the shape"),
        (lambda x: {LAST: x.to(torch.int16)}, f"{LAST} in .* is stored as I16"),
        (lambda x: {"value_head.weight": x.clone()}, "does not use: value_head.weight"),
        (lambda x: {LAST: with_one(x, torch.nan)}, f"{LAST} holds a NaN or an infinity"),
        (lambda x: {LAST: with_one(x.float(), -3.4e38)}, f"{LAST} holds a NaN or an infinity"),
    ],
)
def test_a_folder_with_a_bad_tensor(refuses, tmp_path, change, message):
    later = later_tensors(DENSE)
    refuses(checkpoint(DENSE, tmp_path, later | change(later[LAST])), message)


def test_a_bad_folder(refuses, tmp_path):
    refuses(tmp_path / "absent", "absent is not a folder")
    refuses(tmp_path, "has neither model.safetensors")
    refuses(tiny_checkpoint(FP8), "quantization = FP8")
    weights = checkpoint(DENSE, tmp_path, later_tensors(DENSE)) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    refuses(tmp_path, "truncated or damaged")
    edit_config(tmp_path, rms_norm_eps=0.5)
    refuses(tmp_path, "of another model: it gives epsilon = 0.5")


def test_a_folder_without_a_config_is_checked_as_the_served_model(refuses, tmp_path):
    other = shutil.copytree(tiny_checkpoint(FP8), tmp_path / "other")
    later = checkpoint(DENSE, tmp_path / "later", later_tensors(DENSE))
    expected = fresh_state(later)
    for folder in (other, later):
        (folder / "config.json").unlink()
    refuses(other, "The old weights stay")
    with tiny_llm(tiny_checkpoint(DENSE)) as llm:
        llm.update_weights(later)
        assert state(llm) == expected


def test_a_field_that_only_one_side_sets_makes_another_model(monkeypatch):
    folder = tiny_checkpoint(DENSE)

    def update(*windows):
        served, given = (with_new_field(read_spec(folder), "window", default=0, value=x) for x in windows)
        monkeypatch.setattr(weight_updates, "read_spec", lambda *_: given)
        return weight_updates.matching_folder(served, Checkpoint(str(folder)))

    assert update(0, 0) == update(64, 64) == folder
    with pytest.raises(StartupError, match="gives window = 64, and the served one its default"):
        update(0, 64)
    with pytest.raises(StartupError, match="gives window = its default, and the served one 64"):
        update(64, 0)


def test_bad_named_tensors(refuses):
    later = later_tensors(DENSE)
    last = later[LAST]
    refuses({QUERY: later[QUERY]}, "lacks the tensor .*k_proj.* must come together")
    refuses({f"actor.{LAST}": last}, "does not use: actor.model")
    refuses(later | {LAST: last.T}, "has the shape")
    refuses({LAST: last.double()}, "is torch.float64")
    refuses({LAST: last.to("meta")}, "meta, sparse or sharded")
    refuses([(LAST, last), (LAST, last)], "given twice")
    refuses([last], "Entry 0 .* no named tensor")
    refuses(iter([]), "No tensor was given")
    refuses(None, "are a NoneType")


def test_fp8_matrices_stay_fp8_and_finite(tmp_path):
    later = later_tensors(FP8)
    dequantize(checkpoint(FP8, tmp_path, later), only="down_proj")
    with tiny_llm(tiny_checkpoint(FP8)) as llm:
        before = state(llm)
        with pytest.raises(RequestError, match=r"down_proj\.weight is FP8 in one version"):
            llm.update_weights(tmp_path)
        later[LAST].view(torch.uint8)[3, 3] = 0xFF
        with pytest.raises(RequestError, match=f"{LAST} holds a NaN"):
            llm.update_weights(later)
        assert state(llm) == before


def test_open_requests_keep_their_weights():
    with closing(tiny_engine(DENSE)) as engine:
        engine.add(Request(0, [1, 2], Sampling(max_tokens=2)))
        with pytest.raises(RequestError, match="requests are open"):
            engine.stage_weights(later_tensors(DENSE))


def test_weights_that_change_between_the_passes_serve_nothing(monkeypatch):
    later, commit = later_tensors(DENSE), Engine.commit_weights
    monkeypatch.setattr(Engine, "commit_weights", lambda engine: (later[LAST].neg_(), commit(engine)))
    with tiny_llm(tiny_checkpoint(DENSE)) as llm:
        with pytest.raises(SamebitsError, match="changed while they were being written"):
            llm.update_weights(later)
        with pytest.raises(SamebitsError, match="broke off halfway"):
            generate(llm)
