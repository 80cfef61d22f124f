"""Receipts that an H100 gave, replayed. If these fail, the code is wrong: the files are never made again."""

import shutil
from pathlib import Path

import pytest
import torch

from samebits.workers.checkpoints.locate import locate
from tests.support import record_receipts
from tests.support.checkpoints import FAMILIES, SMOLLM2
from tests.support.receipt_files import read, replay, with_another_token, with_sampling

H100 = Path(__file__).with_name("receipts")


def recorded(name):
    receipts = read(H100 / f"{name}.jsonl")
    assert all(each["recorded_on"]["device"].startswith("NVIDIA H100") for each in receipts)
    return receipts


def check(name, receipts, *flags):
    """The last two lines are the controls."""
    first, count = receipts[0], len(receipts)
    other_seed = with_sampling(first, seed=first["sampling"]["seed"] + 1)
    result = replay(
        record_receipts.model_of(name), [*receipts, with_another_token(first, 9), other_seed], *flags
    )
    assert result.lines[-1:] == [f"{count} matched, 2 differed, 0 unchecked."], result
    assert result.lines[0].startswith(f"line {count + 1}: mismatch. Token 10 of ")
    assert result.lines[1].startswith(f"line {count + 2}: mismatch. Token ")
    assert result.status == 1


@pytest.mark.parametrize("name", ["smollm2", *FAMILIES])
def test_a_cpu_passes_an_h100s_receipts_but_not_another_token_or_seed(name):
    check(name, recorded(name))


@pytest.mark.gpu
def test_a_gpu_passes_them_too():
    check("smollm2", recorded("smollm2"), "--device", "cuda", "--max-num-seqs", "8", "--enforce-eager")


def test_one_changed_weight_bit_fails_them(tmp_path):
    receipts = recorded("smollm2")
    for file in locate(SMOLLM2, weights=True).iterdir():
        if file.is_file():
            shutil.copyfile(file, tmp_path / file.name)
    weights = tmp_path / "model.safetensors"
    with weights.open("r+b") as file:
        place = file.seek(-1_000_000, 2)  # the low byte of a bf16 number
        [byte] = file.read(1)
        file.seek(place)
        file.write(bytes([byte ^ 1]))
    result = replay(tmp_path, receipts)
    weights.unlink()
    assert (result.status, result.lines[-1]) == (2, f"0 matched, 0 differed, {len(receipts)} unchecked.")
    assert all("Other weights" in line for line in result.lines[:-1])


def test_the_recorder_writes_what_replays_and_only_once(tmp_path, capsys):
    name = FAMILIES[0]
    path = tmp_path / f"{name}.jsonl"
    record_receipts.record(name, "cpu", {"device": "cpu"}, path)
    check(name, before := read(path))
    with pytest.raises(SystemExit):
        record_receipts.main([str(tmp_path), name])
    assert "never recorded again" in capsys.readouterr().err
    assert read(path) == before


def test_the_recorder_refuses_a_cpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        record_receipts.main([str(tmp_path)])
    assert "needs a GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
