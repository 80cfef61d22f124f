"""A standing Ray, started with `ray start` as a user's would be. The `standing_ray` fixture shares one."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.server import ENVIRONMENT, PATIENCE, REPOSITORY

RAY = [sys.executable, "-m", "ray.scripts.scripts"]


@dataclass(frozen=True)
class StandingRay:
    address: str
    dashboard_url: str
    # For a client's process, on top of os.environ: the token, the loopback settings and RAY_ADDRESS.
    environment: dict


# Linux gives ports from 32768 on to whoever asks for any, and Ray's defaults end at 19999.
_PORTS = iter(range(20000, 32768))
_claims = []


def free_port():
    """One that stays free until it is used. A named socket claims it among the tests' processes."""
    for port in _PORTS:
        with socket.socket(socket.AF_UNIX) as claim, socket.socket() as probe, suppress(OSError):
            claim.bind(f"\0samebits-test-port-{port}")
            probe.bind(("127.0.0.1", port))
            _claims.append(claim.dup())
            return port
    raise AssertionError("No port is free.")


@contextmanager
def ray_node(environment, *flags, prefix=()):
    """Yields the folder whose mark its processes bear. `prefix` goes before the command."""
    from samebits.cluster.runtime.embedded_ray import OBJECT_STORE_BYTES, daemon_environment, scratch_home

    with scratch_home() as scratch:
        for cache in (".cache", ".triton"):  # the workers keep this home
            Path(scratch, cache).symlink_to(Path.home() / cache)
            (Path.home() / cache).mkdir(exist_ok=True)
        settings = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")])),
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_worker_niceness": "0",
        }
        log = Path(scratch, "start.log")
        with log.open("w") as output:
            started = subprocess.run(
                [
                    *(*prefix, *RAY, "start", "--disable-usage-stats", f"--temp-dir={scratch}/ray"),
                    *(f"--resources={json.dumps({'TPU': 0})}", f"--object-store-memory={OBJECT_STORE_BYTES}"),
                    *(
                        "--min-worker-port=0",
                        "--max-worker-port=0",
                        f"--ray-client-server-port={free_port()}",
                    ),
                    *(f"--dashboard-agent-listen-port={free_port()}", *flags),
                ],
                env=os.environ | ENVIRONMENT | environment | settings | daemon_environment(scratch),
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=PATIENCE,
            )
        assert started.returncode == 0, log.read_text()
        yield scratch


@contextmanager
def start_standing_ray(*, gpus=0):
    """On loopback alone. It claims many CPUs, so that several servers fit. `gpus=None` takes real ones."""
    from samebits.cluster.runtime.embedded_ray import confinement

    port, dashboard_port, environment = free_port(), free_port(), confinement()
    flags = ["--head", f"--port={port}", "--num-cpus=64", *([] if gpus is None else [f"--num-gpus={gpus}"])]
    flags += ["--include-dashboard=true", "--dashboard-host=127.0.0.1", f"--dashboard-port={dashboard_port}"]
    with ray_node(environment, *flags):
        address = f"127.0.0.1:{port}"
        yield StandingRay(
            address, f"http://127.0.0.1:{dashboard_port}", environment | {"RAY_ADDRESS": address}
        )
