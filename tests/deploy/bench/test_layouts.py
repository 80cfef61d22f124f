"""`bench --layouts`, with one rank standing in for each layout. tests/e2e/layouts runs it on real ones."""

import json
import struct
from contextlib import nullcontext
from dataclasses import replace

import pytest

from samebits.deploy.bench.command import PRESETS
from samebits.deploy.bench.layout_names import layout_name, layout_options
from samebits.deploy.offline.llm import LLM
from samebits.errors import StartupError
from samebits.workers.config import EngineConfig
from samebits.workers.engine import Engine
from samebits.workers.execution import memory
from samebits.workers.models.spec_reader import read_spec
from tests.support.engine import DENSE

pytest.importorskip("ray")

from samebits.deploy.bench import layouts

BRIEF = ["--max-model-len", 32, "--workloads", "burst", "--runs", 1]


def test_a_node_gets_one_rank_and_each_way_to_use_all_its_gpus():
    def names(preset, device, ranks):
        config, spec = EngineConfig(model=preset, device=device), read_spec(PRESETS[preset])
        found = list(layouts.every_layout(config, spec, ranks))
        assert found == [replace(config, **layout_options(layout_name(each))) for each in found]
        return " ".join(map(layout_name, found))

    assert names("qwen3-32b", "cuda", 8) == (
        "tp1 tp8 tp8-symm_mem tp4-dp2 tp4-dp2-symm_mem tp2-dp4 tp2-dp4-symm_mem dp8"
    )
    assert names("deepseek-r1", "cuda", 2) == (
        "tp1 tp2 tp2-symm_mem tp2-ep tp2-ep-symm_mem dp2 dp2-ep dp2-ep-symm_mem"
    )
    assert names("deepseek-r1", "cpu", 2) == "tp1 tp2 tp2-ep dp2 dp2-ep"
    assert names("deepseek-r1", "cuda", 1) == "tp1"


@pytest.fixture
def faults(monkeypatch):
    """By layout: "start" if it does not start, or "bit" if its first logprob has the last bit flipped."""
    faults, flips, step = {}, [], Engine.step

    def one_rank(**options):
        config = EngineConfig(model="any", **{key: options[key] for key in layout_options("tp1")})
        if (fault := faults.get(layout_name(config))) == "start":
            raise StartupError("No room.")
        flips[:] = [fault] if fault else []
        return LLM(**options | layout_options("tp1"))

    def faulty_step(engine):
        updates = step(engine)
        if flips and (entries := [entry for update in updates for entry in update.prompt_logprobs or ()]):
            flips.clear()
            [bits] = struct.unpack("I", struct.pack("f", entries[0].logprob))
            [entries[0].logprob] = struct.unpack("f", struct.pack("I", bits ^ 1))
        return updates

    monkeypatch.setattr(layouts, "_CALLS", ((3, 12), (1, 5)))
    monkeypatch.setattr(layouts, "LLM", one_rank)
    monkeypatch.setattr(layouts, "connected_ray", nullcontext)
    monkeypatch.setattr(Engine, "step", faulty_step)
    return faults


@pytest.mark.parametrize(
    ("given", "verdicts", "last_line"),
    [
        ({}, ["same"] * 3, "All 3 layouts give the same bits."),
        ({"tp2": "bit"}, ["same", "DIFFERENT", "same"], "These differ from tp1: tp2."),
        ({"tp1": "start"}, ["-", "same", "same"], "tp1 failed: No room."),
    ],
)
def test_it_passes_only_if_all_run_and_agree(bench_on, faults, tmp_path, capsys, given, verdicts, last_line):
    faults |= given
    assert bench_on(DENSE, *BRIEF, "--json", tmp_path / "report.json", "--layouts") == bool(given)
    *rows, _, last = capsys.readouterr().out.splitlines()[-5:]
    results = json.loads((tmp_path / "report.json").read_text())["layouts"]
    assert (list(results), last) == (["tp1", "tp2", "dp2"], last_line)
    for row, verdict, (name, result) in zip(rows, verdicts, results.items(), strict=True):
        rates = [f"{each['tokens_per_second']:,.1f}" for each in result["workloads"].values()] or ["-"]
        assert row.split() == [name, result.get("digest", "-"), verdict, *rates]


def test_a_layout_whose_weights_do_not_fit_is_left_out(bench_on, monkeypatch, caplog, capsys):
    monkeypatch.setattr(memory, "available_host_memory", lambda: 2**20 + 2**19)
    assert bench_on(DENSE, *BRIEF, "--layouts") == 1
    assert "tp1 is left out: The weights need" in caplog.text
    assert "needs two layouts to compare, and has only tp2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-tp", 2, "--layouts"], "chooses the layouts itself"),
        (["--layouts", "tp2", "tp2-dp1"], "has only tp2"),
        (["--layouts", "tp1", "tp3"], "Use one of: 1, 2, 4, 8."),
    ],
)
def test_what_cannot_be_compared_is_refused(bench_on, capsys, flags, message):
    assert bench_on(DENSE, *flags) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["tp0"], ["ep"], [""], ["dp2-tp2"], ["--one-rank"]])
def test_bad_flags_are_refused(bench_on, capsys, flags):
    with pytest.raises(SystemExit):
        bench_on(DENSE, "--layouts", *flags)
    assert "argument --layouts" in capsys.readouterr().err.splitlines()[-1]
