"""The documented check of a node's layouts, on CPU ranks."""

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.documented import documented, run
from tests.support.engine import LATENT

pytest.importorskip("ray")
pytestmark = pytest.mark.slow


def compare(*flags):
    model = {"deepseek-v2-lite": tiny_checkpoint(LATENT)}
    command = documented("reference/benchmarks.md", "deepseek-v2-lite --layouts", model)
    brief = ["--device", "cpu", "--max-model-len", "128", "--workloads", "tiny", "--runs", "1"]
    script = (
        "import sys; from samebits.deploy.bench.workloads import WORKLOADS, Workload; "
        "WORKLOADS['tiny'] = Workload(4, 4, 4); from samebits.deploy.cli import main; sys.exit(main())"
    )
    python, _, _, *words = command
    status, output = run([python, "-c", script, *words, *flags, *brief])
    print(output)
    rows = [line.split() for line in output.splitlines() if line.startswith(("tp", "dp"))]
    return status, {name: verdict for name, _, verdict, *_ in rows}


def test_every_layout_gives_the_same_bits():
    assert compare() == (0, dict.fromkeys(["tp1", "tp2", "tp2-ep", "dp2", "dp2-ep"], "same"))


def test_without_invariance_it_fails():
    assert compare("tp1", "tp2", "--no-invariant") == (1, {"tp1": "same", "tp2": "DIFFERENT"})
