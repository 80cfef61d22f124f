"""The start of the embedded Ray: its settings, and a start that times out."""

import subprocess
import sys
from pathlib import Path

import pytest

from samebits.errors import StartupError
from tests.support.server import PATIENCE, REPOSITORY

ray = pytest.importorskip("ray")

TIMEOUT = "The current node timed out during startup. This could happen because the GCS is overloaded."

# The first start fails as Ray's does, once its daemons are running.
TIMEOUT_SCRIPT = f"""
import psutil, ray
from ray._private import services
from samebits.cluster.runtime.embedded_ray import embedded_ray

def time_out(*arguments, get_node=services.get_node):
    services.get_node = get_node
    raise Exception({TIMEOUT!r})

def raylets():
    return sum(each.name() == "raylet" and each.status() != "zombie" for each in psutil.Process().children())

services.get_node = time_out
with embedded_ray():
    print(ray.get(ray.remote(lambda: "ran").remote()), raylets())
print(raylets())
"""

METRICS_SCRIPT = """
import ray
from ray.util.metrics import Counter
from samebits.cluster.runtime.embedded_ray import embedded_ray

@ray.remote
def settings():
    Counter("of_a_user").inc()  # a program that shares this Ray may still call it
    config = ray._private.state.state.get_system_config()
    return config.get("enable_metrics_collection"), config.get("enable_open_telemetry")

with embedded_ray():
    print(*ray.get(settings.remote()))
"""


def run(script):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.slow
def test_workers_export_no_ray_metrics():
    done = run(METRICS_SCRIPT)
    assert done.stdout.split() == ["False", "False"], done.stderr


@pytest.mark.slow
def test_the_second_try_runs_and_nothing_is_left_of_the_first():
    done = run(TIMEOUT_SCRIPT)
    assert done.stdout.split() == ["ran", "1", "0"], done.stderr
    assert "Trying again" in done.stderr and "Traceback" not in done.stderr


def test_the_last_failure_is_one_line(monkeypatch):
    from samebits.cluster.runtime.embedded_ray import embedded_ray

    folders = []

    def time_out(**settings):
        folders.append(Path(settings["_temp_dir"]).parent)
        raise Exception(TIMEOUT)

    monkeypatch.setattr(ray, "init", time_out)
    with (
        pytest.raises(StartupError, match=r"2 tries \(The current node timed out during startup\)"),
        embedded_ray(),
    ):
        pass
    assert len(set(folders)) == 2 and not any(folder.exists() for folder in folders)
