"""`samebits serve`: a port, Ray, the replicas and uvicorn, started in that order."""

import asyncio
import gc
import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
import uvloop

from samebits.cluster.http.app import create_app
from samebits.cluster.launch import Prepared, open_frontend, prepare
from samebits.cluster.options.combined import Options
from samebits.cluster.runtime.connection import connected_ray
from samebits.errors import StartupError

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
    """Runs until a signal stops it, or every replica is given up."""
    signals = _Signals()
    http: asyncio.Task[None] | None = None
    try:
        async with open_frontend(prepared) as frontend:
            name, router = frontend.served_name, frontend.router
            server = _Uvicorn(
                uvicorn.Config(
                    create_app(frontend),
                    lifespan="off",
                    log_level="warning",
                    timeout_keep_alive=75,  # longer than clients keep an idle connection, so they close first
                    timeout_graceful_shutdown=3,
                )
            )
            gc.freeze()  # or a full collection walks all of Ray's and FastAPI's objects while streams wait
            http = asyncio.create_task(server.serve([listener]))
            host, port = listener.getsockname()[:2]
            logger.info("Serving %s at http://%s:%d/v1", name, f"[{host}]" if ":" in host else host, port)
            ends = [http, asyncio.create_task(router.given_up()), signals.first_sigterm()]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if router.fatal_error:
                raise StartupError(router.fatal_error)
            await router.drain()
    finally:
        if http is not None:  # the router has failed the open requests: let their clients hear why
            server.should_exit = True
            await http


class _Signals:
    """Either signal cancels the task that made this."""

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._sigterm: asyncio.Future[None] | None = None
        for number in _STOP_SIGNALS:
            task.get_loop().add_signal_handler(number, self._handle, number)

    def first_sigterm(self) -> asyncio.Future[None]:
        """The next SIGTERM completes this instead."""
        self._sigterm = self._task.get_loop().create_future()
        return self._sigterm

    def _handle(self, number: int) -> None:
        if number == signal.SIGTERM and self._sigterm is not None and not self._sigterm.done():
            self._sigterm.set_result(None)
        elif not self._task.cancelling():
            self._task.cancel()


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals stay with `_run`."""
        yield
