import itertools
import json
from types import SimpleNamespace

import pytest

from samebits.deploy.bench import rehearsal
from tests.support.engine import DENSE, LATENT

EP = "--enable-expert-parallel"


@pytest.mark.parametrize(
    ("family", "flags", "layout"),
    [
        (DENSE, ["-tp", 8], "tp8"),
        (DENSE, [], "tp1"),
        (DENSE, ["-tp", 2, "-dp", 2, "--no-invariant", "--link", "h100"], "tp2-dp2"),
        (LATENT, ["-tp", 8, EP, "--link", "h100"], "tp8-ep"),
        (LATENT, ["-dp", 16, EP], "dp16-ep"),
    ],
)
def test_it_is_labelled_and_the_table_and_the_file_agree(bench_on, tmp_path, capsys, family, flags, layout):
    path, brief = tmp_path / "report.json", ["--workloads", "burst,rollout", "--runs", 1]
    assert bench_on(family, "--one-rank", *flags, *brief, "--json", path) == 0
    report, lines = json.loads(path.read_text()), capsys.readouterr().out.splitlines()
    assert lines[0].startswith("A rehearsal") and f"rank 0 of {layout}," in lines[0]
    assert report["rehearsal"] == {"layout": layout, "link": "h100" if "h100" in flags else "none"}
    assert f"of cache for {report['cache_tokens']:,} tokens" in lines[2]
    assert "fingerprint" not in report
    for line, (name, result) in zip(lines[-2:], report["workloads"].items(), strict=True):
        steps = [f"{result[f'{kind}_step_seconds'] * 1e3:.2f}" for kind in ("median", "longest")]
        assert line.split()[:1] + line.split()[4:] == [name, f"{result['tokens_per_second']:,.1f}", *steps]


def test_the_throughput_is_that_of_all_replicas(bench_on, tmp_path, monkeypatch):
    monkeypatch.setattr(rehearsal, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    rates = []
    for replicas in (1, 4):
        flags = ["--workloads", "single", "--runs", 1, "--json", tmp_path / "report.json"]
        assert bench_on(DENSE, "--one-rank", "-dp", replicas, *flags) == 0
        rates += json.loads((tmp_path / "report.json").read_text())["workloads"]["single"]["runs"]
    # A step takes one tick, and a ninth brings the eighth token back.
    assert rates == [8 / 9, 4 * 8 / 9]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--link", "h100"], "Add --one-rank"),
        (["--one-rank", "-tp", 3], "Use one of: 1, 2, 4, 8."),
        (["--one-rank", "-dp", 2, EP], "has no experts"),
    ],
)
def test_what_cannot_be_rehearsed_is_refused(bench_on, capsys, flags, message):
    assert bench_on(DENSE, *flags) == 1
    assert message in capsys.readouterr().err
