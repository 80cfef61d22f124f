"""A private Ray that listens on loopback, contacts nothing outside the machine, and leaves nothing behind."""

import functools
import logging
import os
import secrets
import signal
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants, worker

from samebits.cluster.runtime.reaper import marking, reaper
from samebits.errors import StartupError

logger = logging.getLogger(__name__)

# Tokens travel over ZeroMQ, so the store holds next to nothing. Ray's least is 75 MiB.
OBJECT_STORE_BYTES = 80 << 20
# A socket's path may have 107 bytes, and Ray's are up to 86 longer than the temporary root.
_LONGEST_TEMP_ROOT = 20
_ATTEMPTS = 2
_VITAL = (ray_constants.PROCESS_TYPE_GCS_SERVER, ray_constants.PROCESS_TYPE_RAYLET)

_daemons: dict[str, Any] = {}  # the running embedded Ray's `Popen`s, by name


@contextmanager
def embedded_ray() -> Iterator[None]:
    """Ray's processes are set to die with the thread that enters this."""
    with _environment(_own_confinement()), _started():
        yield


def is_embedded() -> bool:
    return bool(_daemons)


def dead_daemon() -> str | None:
    """The name of a process that the embedded Ray has lost, and cannot do without."""
    return next((name for name in _VITAL if name in _daemons and _daemons[name].poll() is not None), None)


@contextmanager
def _started() -> Iterator[None]:
    """A busy machine can miss Ray's fixed time limits, so a start that fails is tried again, afresh."""
    real_home = {"HOME": str(Path.home())}  # where workers find the model and compile caches
    for attempt in range(1, _ATTEMPTS + 1):
        with scratch_home() as scratch:
            try:
                with _environment(daemon_environment(scratch)), _sigterm_blocked():
                    _start(scratch, real_home)
            except Exception as error:  # Ray raises a bare one at a timeout
                cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
                ray.shutdown()
            else:
                try:
                    yield
                finally:
                    _stop()
                return
        if attempt < _ATTEMPTS:
            logger.warning("Ray did not start (%s). Trying again.", cause)
    raise StartupError(f"Ray did not start in {_ATTEMPTS} tries ({cause}). Is the machine overloaded?")


@contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Ray's processes inherit this. systemd signals them all at once, and a drain needs them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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


# Ray reads its token once in a process, so a later embedded Ray must have the same.
_own_confinement = functools.cache(confinement)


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
            # Nothing reads Ray's metrics, and their thread can crash a starting worker. It takes both.
            "enable_metrics_collection": False,
            "enable_open_telemetry": False,
            "enable_worker_prestart": False,
            "prestart_worker_first_driver": False,
            "worker_niceness": 0,  # by default the step loop would yield to every other process
        },
    )
    node: Any = worker._global_node
    _daemons.update(node.live_processes() + node.dead_processes())


def _stop() -> None:
    for process in _daemons.values():
        process.terminate = process.kill  # Ray would wait a second for each to take a blocked SIGTERM
    try:
        ray.shutdown()
    finally:
        _daemons.clear()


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
