"""A private Ray that listens on loopback, contacts nothing outside the machine, and leaves nothing behind."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants

from samebits.cluster.runtime.reaper import marking, reaper

# Tokens travel over ZeroMQ, so the store holds next to nothing. Ray's least is 75 MiB.
OBJECT_STORE_BYTES = 80 << 20
# A socket's path may have 107 bytes, and Ray's are up to 86 longer than the temporary root.
_LONGEST_TEMP_ROOT = 20


@contextmanager
def embedded_ray() -> Iterator[None]:
    """Ray's processes are set to die with the thread that enters this."""
    with scratch_home() as scratch, _environment(confinement()):
        real_home = {"HOME": str(Path.home())}  # where workers find the model and compile caches
        with _environment(daemon_environment(scratch)):
            _start(scratch, real_home)
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def scratch_home() -> Iterator[str]:
    """A private folder for Ray. On leaving it goes, with every process that has its `daemon_environment`."""
    root = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_ROOT else "/tmp"
    scratch = tempfile.mkdtemp(prefix="samebits-", dir=root)
    # Ray does not wait for its workers to go, stops nothing if its start is interrupted, and leaves its
    # agents behind if this process is killed.
    with reaper(scratch):
        # Without this file in its home, Ray asks the clouds' metadata addresses where it runs.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}\n")
        yield scratch


def daemon_environment(scratch: str) -> dict[str, str]:
    return {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()} | marking(scratch)


def confinement() -> dict[str, str]:
    """For Ray's processes and for those that connect to it."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address 127.0.0.1
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0/",  # Ray would report that reporting is off
    }


def _start(scratch: str, worker_environment: dict[str, str]) -> None:
    ray_constants.ENABLE_RAY_CLUSTER = False  # this process read the variable when it imported Ray
    ray.init(
        address="local",
        resources={"TPU": 0},  # looking for TPUs can ask Google's metadata address
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        logging_level=logging.ERROR,
        runtime_env={"env_vars": worker_environment},
        _temp_dir=f"{scratch}/ray",  # not `scratch` itself: Ray opens this one to every user
        _system_config={
            "enable_worker_prestart": False,
            "prestart_worker_first_driver": False,
            "worker_niceness": 0,  # by default the step loop would yield to every other process
        },
    )


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
