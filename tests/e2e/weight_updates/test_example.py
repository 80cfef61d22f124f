import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from samebits.workers.checkpoints.locate import locate
from tests.support.checkpoints import SMOLLM2
from tests.support.documented import run
from tests.support.server import ENVIRONMENT, PATIENCE, REPOSITORY, Server

pytest.importorskip("ray")


@pytest.mark.slow
def test_the_example_has_no_gap_at_any_step_against_three_ranks(tmp_path):
    locate(SMOLLM2, weights=True)
    with Server(SMOLLM2, "-tp", "3", "--enable-weight-updates") as server:
        done = subprocess.run(
            [sys.executable, "examples/on_policy.py", "--url", server.ready().url, "--checkpoints", tmp_path],
            cwd=REPOSITORY,
            env=os.environ | ENVIRONMENT | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE,
        )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    _, rewards, gaps, usual, fingerprints = zip(*map(str.split, done.stdout.splitlines()[1:]), strict=True)
    assert gaps == ("0",) * 5
    assert all(0 < float(gap) < 1 for gap in usual)
    assert len(set(fingerprints)) == 5
    assert float(rewards[-1]) > float(rewards[0])


@pytest.mark.slow
def test_the_grpo_example_writes_no_gap_for_samebits_and_one_for_stock_trl(tmp_path):
    pytest.importorskip("trl")
    small = ["--model", locate(SMOLLM2, weights=True), "--steps", "2", "--prompts", "1", "--tokens", "12"]
    status, output = run([sys.executable, "examples/grpo.py", *small, "--json", tmp_path / "grpo.json"])
    assert status == 0, output
    results = json.loads((tmp_path / "grpo.json").read_text())
    print(results)
    ours, theirs = ([step["gap"] for step in results[name]["steps"]] for name in ("samebits", "trl"))
    assert ours == [0, 0] and [0 < gap < 1 for gap in theirs] == [True, True]

    status, output = run(
        [sys.executable, "examples/grpo_chart.py", tmp_path / "grpo.json", tmp_path / "a.svg"]
    )
    assert status == 0, output
    curves = ElementTree.parse(tmp_path / "a.svg").findall("{*}polyline[@stroke-width='2']")
    heights = [[float(point.split(",")[1]) for point in curve.get("points").split()] for curve in curves]
    _, _, stock, exact = heights  # the rewards, and then the gaps
    assert exact[0] == exact[1] > max(stock)
