"""A private Ray that listens on loopback, contacts nothing outside the machine, and leaves nothing behind."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import ray
from ray._private import ray_constants

# Tokens travel over ZeroMQ, so the store holds next to nothing. Ray's least is 75 MiB.
_OBJECT_STORE_BYTES = 80 << 20
# A socket's path may have 107 bytes, and Ray's are up to 86 longer than the temporary root.
_LONGEST_TEMP_ROOT = 20


def private_directory() -> tempfile.TemporaryDirectory[str]:
    """One that only this user can enter, with a path short enough for Unix sockets."""
    root = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_ROOT else "/tmp"
    return tempfile.TemporaryDirectory(prefix="samebits-", dir=root, ignore_cleanup_errors=True)


@contextmanager
def embedded_ray() -> Iterator[None]:
    """Call it on the main thread: Ray's processes are set to die with the thread that started them."""
    with private_directory() as scratch, _environment(_confinement()):
        # Without this file in its home, Ray asks the clouds' metadata addresses where it runs.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}\n")
        scratch_home = {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()}
        real_home = {"HOME": str(Path.home())}  # where workers find the model and compile caches
        earlier, daemons = set(psutil.Process().children()), set()
        try:
            with _environment(scratch_home):
                try:
                    _start(scratch, real_home)
                finally:
                    daemons = set(psutil.Process().children()) - earlier
            yield
        finally:
            _stop(daemons)


def _confinement() -> dict[str, str]:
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
        object_store_memory=_OBJECT_STORE_BYTES,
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


def _stop(daemons: set[psutil.Process]) -> None:
    """Ray does not wait for its workers to go, and stops nothing if its start was interrupted."""
    started = ray.is_initialized()
    family = list(daemons)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            if not started:
                process.suspend()  # or it could have a child between being listed and being killed
            family += process.children()
    try:
        if started:
            ray.shutdown()
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=5)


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
