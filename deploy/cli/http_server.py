"""`samebits serve`: uvicorn, Ray and the replicas, started in that order."""

import asyncio
import gc
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import uvicorn
import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from samebits.cluster.http.app import create_app
from samebits.cluster.http.connections import LimitedConnection
from samebits.cluster.http.errors import explain
from samebits.cluster.launch import Prepared, open_frontend, prepare
from samebits.cluster.options.combined import Options
from samebits.cluster.requests.handle import UnavailableError
from samebits.cluster.runtime.connection import connected_ray
from samebits.errors import StartupError
from samebits.workers.progress import progress

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(options: Options, host: str, port: int) -> int:
    with _listen(host, port) as listener, ExitStack() as connection:
        if not options.front.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("Anyone who can reach %s can use this server. Set --api-key.", host)
        runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        http = _Http(listener, runner.get_loop())
        try:
            with _running_aside(runner.get_loop()):
                prepared = prepare(options)
                connection.enter_context(connected_ray(options.fleet.ray_address))
            with suppress(asyncio.CancelledError):
                runner.run(_run(prepared, http))
        finally:
            with runner:
                runner.run(http.close())
            for number in _STOP_SIGNALS:  # another Ctrl-C must not cut the clean-up short
                signal.signal(number, signal.SIG_IGN)
    return 0


@contextmanager
def _running_aside(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """A download and Ray's start block, and only on the main thread can Ctrl-C end them."""
    thread = threading.Thread(target=loop.run_forever, name="samebits-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


def _listen(host: str, port: int) -> socket.socket:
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


class _Http:
    """Listens from the first moment. Until it has an app, `/health` is a 503 and other requests wait."""

    def __init__(self, listener: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._app: ASGIApp | None = None
        self._has_app = asyncio.Event()
        self._server = _Uvicorn(
            uvicorn.Config(
                self,
                http=LimitedConnection,
                lifespan="off",
                log_level="warning",
                timeout_keep_alive=75,  # longer than clients keep an idle connection, so they close first
                timeout_graceful_shutdown=3,
            )
        )
        self.serving = loop.create_task(self._server.serve([listener]))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app is None and scope["path"] != "/health":
            await self._has_app.wait()
        app = self._app or explain(UnavailableError(f"The server is starting. {progress.stage}"))
        await app(scope, receive, send)

    def open(self, app: ASGIApp) -> None:
        self._app = app
        self._has_app.set()

    async def close(self) -> None:
        """The router has failed the open requests by now: this lets their clients hear why."""
        self.open(self._app or explain(UnavailableError("The server did not start. Its log has the cause.")))
        self._server.should_exit = True
        await self.serving


async def _run(prepared: Prepared, http: _Http) -> None:
    """Runs until a signal stops it, or every replica is given up."""
    signals = _Signals()
    async with open_frontend(prepared) as frontend:
        router = frontend.router
        http.open(create_app(frontend))
        gc.freeze()  # or a full collection walks all of Ray's and FastAPI's objects while streams wait
        ends = [http.serving, asyncio.create_task(router.given_up()), signals.first_sigterm()]
        logger.info("Serving %s at %s/v1", frontend.served_name, http.url)
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if router.fatal_error:
            raise StartupError(router.fatal_error)
        await router.drain()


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
