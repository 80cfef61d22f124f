"""The benchmark's sender against a real server. On a GPU, this is a push over NCCL that needs no vLLM."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE
from tests.support.layouts import one_rank
from tests.support.pushing import WITHOUT_NCCL
from tests.support.server import ENVIRONMENT, PATIENCE, REPOSITORY

pytest.importorskip("ray")

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def bench(environment, *arguments):
    command = [sys.executable, "-m", "samebits.deploy.bench.push", *arguments]
    variables = os.environ | ENVIRONMENT | environment
    return subprocess.run(
        command, cwd=REPOSITORY, env=variables, capture_output=True, text=True, timeout=PATIENCE
    )


@pytest.mark.parametrize(
    "environment",
    [
        pytest.param(WITHOUT_NCCL | NO_GPU, id="socket", marks=pytest.mark.slow),
        pytest.param({"NCCL_DEBUG": "WARN"}, id="nccl", marks=pytest.mark.gpu),
    ],
)
def test_a_server_with_random_weights_gets_the_fingerprint_of_the_pushed_ones(environment, tmp_path):
    folder = tiny_checkpoint(DENSE)
    done = bench(environment, folder, "--chunk-bytes", "50000", "--json", tmp_path / "push.json")
    assert done.returncode == 0, done.stdout + done.stderr
    report, fingerprint = json.loads((tmp_path / "push.json").read_text()), one_rank(folder)[0].fingerprint
    assert [run["fingerprint"] for run in report["runs"]] == [fingerprint] * 2
    assert report["bytes"] > 3 * 50000
    assert report["fingerprint_before"] not in (None, fingerprint)


@pytest.mark.slow
def test_without_a_gpu_it_says_so():
    done = bench(NO_GPU)
    assert done.returncode == 1 and "no GPU" in done.stderr and "Traceback" not in done.stderr
