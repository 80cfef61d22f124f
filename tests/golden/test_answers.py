"""Answers that a GPU gave, recomputed to the bit. tests/support/record_answers.py writes them."""

import json
from pathlib import Path

import pytest
import torch

from tests.support import record_answers
from tests.support.checkpoints import FAMILIES, quick_or_slow
from tests.support.recording import compute

ANSWERS = Path(__file__).with_name("answers")
GROUPS = Path(__file__).with_name("groups")
NAMES = ["smollm2", *FAMILIES]


def read(name, folder=ANSWERS):
    recorded = json.loads((folder / f"{name}.json").read_text())
    assert recorded["device"].startswith("NVIDIA H100") and recorded["graph_replays"] > 0
    return recorded


def check(recorded, **options):
    fingerprint, answers, stats = compute(recorded["model"], recorded["waves"], **options)
    assert fingerprint == recorded["fingerprint"], "the weights, the model's config or the arithmetic changed"
    assert answers == recorded["answers"]
    return stats


@pytest.mark.parametrize("name", ["smollm2", *quick_or_slow(FAMILIES)])
def test_a_cpu_computes_the_recorded_bits(name):
    check(read(name), device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_computes_the_recorded_bits(name, eager):
    stats = check(read(name), device="cuda", enforce_eager=eager)
    assert (stats.graph_replays == 0) == eager


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["qwen3", "deepseek_v3"])
def test_samples_whose_prompt_a_gpu_read_once_get_the_recorded_bits(name, device):
    recorded = read(name, GROUPS)
    assert recorded["steps_with_shared_prefixes"] >= len(recorded["waves"])
    check(recorded, device=device)


@pytest.mark.parametrize("name", quick_or_slow(FAMILIES))
def test_control_stock_kernels_compute_other_bits(name):
    recorded = read(name)
    _, answers, _ = compute(name, recorded["waves"], device="cpu", invariant=False)
    assert answers != recorded["answers"]


def test_the_recorder_refuses_a_cpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        record_answers.main([str(tmp_path)])
    assert "needs a GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
