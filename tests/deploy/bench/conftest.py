import pytest

from samebits.deploy.bench.workloads import USUAL, WORKLOADS, Workload
from samebits.deploy.cli.commands import main
from tests.support.checkpoints import tiny_checkpoint


@pytest.fixture
def bench_on(monkeypatch):
    """Runs the command on a tiny model of a family, with workloads to match."""
    monkeypatch.setattr("samebits.deploy.cli.commands._log_to_stderr", lambda: None)
    small = [(5, 4, 6), (3, 40, 5), (1, 20, 8), (2, 90, 5), (2, 70, 4, False, 3)]
    for name, workload in zip(USUAL, small, strict=True):
        monkeypatch.setitem(WORKLOADS, name, Workload(*workload))

    def run(family, *flags):
        return main(["bench", str(tiny_checkpoint(family)), "--device", "cpu", *map(str, flags)])

    return run
