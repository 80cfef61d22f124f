"""`samebits serve`: a port, an embedded Ray, the replicas and uvicorn, started in that order."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
import uvloop

from samebits.cluster.connection import connected_ray
from samebits.cluster.http.app import create_app
from samebits.deploy.options import Options
from samebits.deploy.service import Prepared, open_service, prepare
from samebits.kernels.errors import StartupError

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(options: Options, host: str, port: int) -> int:
    with _listen(host, port) as listener:
        if not options.front.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("Anyone who can reach %s can use this server. Set --api-key.", host)
        prepared = prepare(options)
        logger.info("Starting Ray and the engine.")
        with connected_ray(options.fleet.ray_address):
            try:
                with suppress(asyncio.CancelledError):
                    uvloop.run(_run(prepared, listener))
            finally:
                for number in _STOP_SIGNALS:  # another Ctrl-C must not cut the clean-up short
                    signal.signal(number, signal.SIG_IGN)
    return 0


def _listen(host: str, port: int) -> socket.socket:
    """A client that connects while the model loads waits in the backlog."""
    if not 0 <= port <= 65535:
        raise StartupError(f"--port must be from 0 to 65535, not {port}.")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise StartupError(
            f"Cannot listen on {host} port {port}: {cause}. Choose another --port or --host."
        ) from None


async def _run(prepared: Prepared, listener: socket.socket) -> None:
    """Runs until a signal cancels it."""
    _cancel_on_signal()
    http: asyncio.Task[None] | None = None
    try:
        async with open_service(prepared) as service:
            name = service.served_name
            server = _Uvicorn(
                uvicorn.Config(
                    create_app(service),
                    lifespan="off",
                    log_level="warning",
                    timeout_keep_alive=75,  # longer than clients keep an idle connection, so they close first
                    timeout_graceful_shutdown=3,
                )
            )
            http = asyncio.create_task(server.serve([listener]))
            host, port = listener.getsockname()[:2]
            logger.info("Serving %s at http://%s:%d/v1", name, f"[{host}]" if ":" in host else host, port)
            await asyncio.shield(http)
    finally:
        if http is not None:  # the router has failed the open requests: let their clients hear why
            server.should_exit = True
            await http


def _cancel_on_signal() -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals stay with `_run`."""
        yield
