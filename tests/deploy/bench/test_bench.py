import json
import statistics
from dataclasses import replace
from functools import partial

import pytest

from samebits.deploy.bench import against_transformers
from samebits.deploy.bench.command import PRESETS, configure
from samebits.deploy.bench.workloads import USUAL, WORKLOADS
from samebits.workers.config import EngineConfig
from samebits.workers.engine import Engine
from samebits.workers.models.spec_reader import read_spec
from tests.support.checkpoints import FAMILIES, tiny_checkpoint


@pytest.fixture
def bench(bench_on):
    return partial(bench_on, FAMILIES[0], "--no-invariant")


def test_the_table_and_the_file_agree(bench, tmp_path, capsys):
    assert bench("--json", tmp_path / "report.json") == 0
    report = json.loads((tmp_path / "report.json").read_text())
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-len(USUAL) :]]
    assert [row[0] for row in rows] == list(report["workloads"]) == list(USUAL)
    for row, result in zip(rows, report["workloads"].values(), strict=True):
        assert len(result["runs"]) == 3
        assert result["tokens_per_second"] == statistics.median(result["runs"])
        assert row[4] == f"{result['tokens_per_second']:,.1f}"
    assert report["weight_bytes"] > 0
    assert "torch" in report["versions"]


def test_each_run_sends_fresh_greedy_prompts(bench, monkeypatch):
    requests, add = [], Engine.add
    monkeypatch.setattr(
        Engine, "add", lambda engine, request: requests.append(request) or add(engine, request)
    )
    assert bench("--workloads", "chat", "--runs", 2) == 0
    assert [request.sampling.max_tokens for request in requests] == [4] * 3 + [5] * 6
    assert len({tuple(request.prompt[:16]) for request in requests}) == 9
    assert {(request.sampling.temperature, request.sampling.stop_token_ids) for request in requests} == {
        (0, ())
    }


def test_the_sampled_workload_is_seeded_truncated_and_scored(bench, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "sampled", replace(WORKLOADS["sampled"], requests=2, tokens_out=3))
    requests, add = [], Engine.add
    monkeypatch.setattr(
        Engine, "add", lambda engine, request: requests.append(request) or add(engine, request)
    )
    assert bench("--workloads", "sampled", "--runs", 1) == 0
    assert {(r.sampling.top_p, r.sampling.seed, r.sampling.logprobs) for r in requests} == {(0.95, 42, 5)}


def test_a_workload_that_is_too_long_is_left_out_unless_asked_for(bench, capsys, caplog):
    assert bench("--max-model-len", 64, "--runs", 1) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("single")
    assert "Workload long needs 95 positions" in caplog.text
    assert bench("--max-model-len", 64, "--workloads", "burst,long") == 1
    assert "Raise --max-model-len" in capsys.readouterr().err


def test_a_file_that_cannot_be_written_is_refused(bench, tmp_path, capsys):
    assert bench("--json", tmp_path / "missing" / "report.json") == 1
    assert "a folder that exists" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [("--runs", 0), ("--workloads", "burst,huge")])
def test_bad_flags_are_refused(bench, flags, capsys):
    with pytest.raises(SystemExit):
        bench(*flags)
    assert f"argument {flags[0]}" in capsys.readouterr().err


def test_presets_are_models_that_can_be_served():
    specs = {name: read_spec(folder) for name, folder in PRESETS.items()}
    assert {name: (spec.uses_experts, spec.uses_mla, spec.uses_fp8) for name, spec in specs.items()} == {
        "qwen3-1.7b": (False, False, False),
        "qwen3-8b": (False, False, False),
        "qwen3-8b-fp8": (False, False, True),
        "qwen3-30b-a3b": (True, False, False),
        "deepseek-v2-lite": (True, True, False),
        "qwen3-32b": (False, False, False),
        "deepseek-r1": (True, True, True),
        "deepseek-r1-12": (True, True, True),
        "qwen3.5-9b": (False, False, False),
        "qwen3.5-35b-a3b": (True, False, False),
        "gpt-oss-20b": (True, False, False),
    }


def test_a_preset_implies_the_method_unless_told_otherwise():
    config = configure(EngineConfig(model="qwen3-8b"), ["burst", "chat"])
    assert (config.model, config.load_format) == (str(PRESETS["qwen3-8b"]), "dummy")
    assert (config.max_model_len, config.max_num_seqs, config.max_num_batched_tokens) == (768, 256, 8192)
    config = configure(EngineConfig(model="qwen3-8b", max_model_len=99, max_num_batched_tokens=77), ["burst"])
    assert (config.max_model_len, config.max_num_batched_tokens) == (99, 77)


def test_the_comparison_with_transformers_has_a_row_for_each(capsys):
    assert against_transformers.main([str(tiny_checkpoint(FAMILIES[0])), "--tokens", "8", "--runs", "1"]) == 0
    rows = [line.rsplit(maxsplit=2)[0] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert rows == ["samebits", "transformers bf16", "transformers fp32"]
