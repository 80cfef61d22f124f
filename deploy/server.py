"""`samebits serve`: a port, an embedded Ray, the replicas and uvicorn, started in that order."""

import argparse
import asyncio
import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import uvicorn
import uvloop

from samebits.cluster.embedded_ray import embedded_ray
from samebits.cluster.http.app import Service, create_app
from samebits.cluster.router import start_router
from samebits.cluster.text.intake import Intake
from samebits.deploy.options import load_intake
from samebits.kernels.errors import StartupError
from samebits.workers.checkpoints.locate import locate
from samebits.workers.config import EngineConfig
from samebits.workers.models.spec import read_spec

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(config: EngineConfig, args: argparse.Namespace) -> int:
    with _listen(args.host, args.port) as listener:
        if not args.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("Anyone who can reach %s can use this server. Set --api-key.", args.host)
        # What can be refused is refused before Ray starts, and a download shows its progress here.
        folder = locate(config.model, weights=False)
        read_spec(folder)
        intake = load_intake(str(folder), args.skip_tokenizer_init, args.chat_template_date)
        if config.load_format != "dummy":
            folder = locate(config.model, weights=True)
        logger.info("Starting Ray and the engine.")
        with embedded_ray():
            try:
                with suppress(asyncio.CancelledError):
                    uvloop.run(_run(replace(config, model=str(folder)), args, intake, listener))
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


async def _run(
    config: EngineConfig, args: argparse.Namespace, intake: Intake, listener: socket.socket
) -> None:
    """Runs until a signal cancels it."""
    _cancel_on_signal()
    http: asyncio.Task[None] | None = None
    try:
        async with start_router(config) as router:
            name = args.served_model_name or args.model
            service = Service(model=args.model, served_name=name, intake=intake, router=router)
            server = _Uvicorn(
                uvicorn.Config(
                    create_app(service, args.api_key),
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
