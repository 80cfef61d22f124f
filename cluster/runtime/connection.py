"""Connecting this process to the Ray that the user named, or to one of its own."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError

from samebits.cluster.runtime.embedded_ray import dead_daemon, embedded_ray
from samebits.errors import StartupError
from samebits.workers.progress import progress

_REMEDY = "Run this on a node of the cluster, with its head's HOST:PORT or `auto`"


@contextmanager
def connected_ray(address: str | None) -> Iterator[None]:
    """A process that is already connected, as in Ray Serve, stays so. Without an address, Ray is embedded."""
    if ray.is_initialized():
        yield
    elif not address or address == "local":
        progress.begin("Starting Ray")
        with embedded_ray():
            yield
    else:
        progress.begin("Connecting to Ray")
        _connect(address)
        try:
            yield
        finally:
            ray.shutdown()


def ray_failure() -> str | None:
    """Why Ray must not be called. A call would hang, or start a new cluster with Ray's own defaults."""
    if not ray.is_initialized():
        return "Ray was shut down while samebits was using it."
    if daemon := dead_daemon():
        return f"The embedded Ray's {daemon} died. It was killed or ran out of memory. Start samebits again."
    return None


def _connect(address: str) -> None:
    if "://" in address:
        raise StartupError(f"The workers could not reach this process through {address}. {_REMEDY}.")
    try:
        if address != "auto":  # Ray would try a wrong address for minutes
            parts = urlsplit(f"//{address}")
            if not parts.hostname or parts.port is None:
                raise ValueError("that is not HOST:PORT")
            socket.create_connection((parts.hostname, parts.port), timeout=10).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except AuthenticationError:
        raise StartupError(
            f"Ray at {address} refused this process. Set RAY_AUTH_MODE=token and its RAY_AUTH_TOKEN."
        ) from None
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise StartupError(
            f"Cannot connect to Ray at {address}: {cause}. {_REMEDY}, or leave out --ray-address and "
            "RAY_ADDRESS to use an embedded Ray."
        ) from None
