"""The Ray Serve application: the app of `samebits serve`, behind Serve's proxy."""

import asyncio
import json
import logging
import math
import os
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any

import ray
from fastapi import FastAPI
from pydantic import TypeAdapter, ValidationError
from ray import serve
from ray.serve._private import replica as serve_replica
from ray.util import get_node_ip_address

from samebits.cluster.http.app import create_app
from samebits.cluster.launch import open_frontend, prepare
from samebits.cluster.options.combined import OPTIONS, Options, from_keywords
from samebits.errors import SamebitsError, StartupError

logger = logging.getLogger(__name__)

_GPU_WAIT_SECONDS = 60  # how long one start waits for GPUs that are busy


def build_app(arguments: Mapping[str, Any]) -> serve.Application:
    """`arguments` are `model` and the flags of `samebits serve`, as keywords."""
    options = read_arguments(arguments)
    drain_seconds = options.fleet.drain_timeout
    deployment = serve.deployment(
        serve.ingress()(Front),
        name="samebits",
        ray_actor_options={"num_cpus": 0},  # workers on a CPU may claim every core
        max_ongoing_requests=1_000_000,  # the front has a queue and a limit of its own
        # A redeploy stops the old front first. Surging would wait for GPUs that the old one never frees.
        max_surge_percent=0,
        graceful_shutdown_timeout_s=drain_seconds + 10,
        # Enough starts to outlast the old front's drain. Then a model that cannot load is an error.
        max_constructor_retry_count=1 + math.ceil(drain_seconds / _GPU_WAIT_SECONDS),
        logging_config={"enable_access_log": False},
    )
    application: serve.Application = deployment.bind(options)
    return application


def read_arguments(arguments: Mapping[str, Any]) -> Options:
    types = {"model": str} | {name: option.annotation for name, option in OPTIONS.items()}
    keywords = {name.replace("-", "_"): value for name, value in arguments.items() if value is not None}
    for name in keywords.keys() & types.keys():
        keywords[name] = _typed(name, keywords[name], TypeAdapter(types[name]))
    if "model" not in keywords:
        raise StartupError("Give the argument `model`: a Hugging Face name or a folder.")
    if "ray_address" in keywords:
        raise StartupError("Leave `ray_address` out: the workers run on the cluster that Ray Serve runs on.")
    return from_keywords(**keywords)


def _typed(name: str, value: Any, adapter: TypeAdapter[Any]) -> Any:
    """From a command line, Serve passes every value as a string."""
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        with suppress(ValueError, TypeError):
            if isinstance(parsed := json.loads(value), dict | list):
                return adapter.validate_python(parsed)
        raise StartupError(f"The argument `{name}` is malformed: {error.errors()[0]['msg']}.") from None


class Front:
    """One replica in Serve's terms. It owns the workers, so Ray ends them if it dies."""

    async def __init__(self, options: Options) -> None:  # type: ignore[misc]
        self._resources = AsyncExitStack()
        _log_with_serve()
        _stay_on_loopback()
        if not options.front.api_key:  # neither given nor set where the application was built
            options = options._replace(front=replace(options.front, api_key=os.environ.get("VLLM_API_KEY")))
        if not options.front.api_key:
            logger.warning("Anyone who can reach Ray Serve's proxy can use this model. Set `api_key`.")
        prepared = await asyncio.to_thread(prepare, options)
        self._frontend = await self._resources.enter_async_context(open_frontend(prepared))

    async def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._frontend)

    async def check_health(self) -> None:
        """While a worker restarts, open requests wait for it. Replacing the front would lose them."""
        if reason := self._frontend.router.fatal_error:
            raise SamebitsError(reason)

    async def __del__(self) -> None:
        """Serve awaits this once the open requests have ended."""
        await self._resources.aclose()


def _log_with_serve() -> None:
    package = logging.getLogger("samebits")
    package.handlers = list(logging.getLogger("ray.serve").handlers)
    package.setLevel(logging.INFO)
    package.propagate = False


def _stay_on_loopback() -> None:
    """Serve opens a replica's gRPC port on every interface, even if Ray is on loopback. It has no flag."""
    name = "add_port_to_grpc_server"
    node = get_node_ip_address()  # type: ignore[no-untyped-call]
    if node != "127.0.0.1":
        return
    if (add_port := getattr(serve_replica, name, None)) is None:
        raise StartupError(
            f"Ray {ray.__version__} would open a port of this loopback cluster on every interface, and "
            "samebits cannot prevent that. Install the release of Ray that samebits requires."
        )
    setattr(serve_replica, name, lambda server, at: add_port(server, at.replace("[::]", node)))
