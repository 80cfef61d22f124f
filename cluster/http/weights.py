"""The routes of --enable-weight-updates."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict

from samebits.cluster.fleet.control import Control
from samebits.cluster.http.choices import Json
from samebits.cluster.http.errors import ERROR_SCHEMA
from samebits.cluster.http.metrics import Metrics
from samebits.errors import RequestError
from samebits.workers.checkpoints.locate import checkpoint_at


class _IfEnabled(APIRoute):
    """Refuses before the body is read. These routes are outside the memory budget, which a pause may fill."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            await _control(request)
            return await handler(request)

        return handle


routes = APIRouter(responses={"4XX": ERROR_SCHEMA, "5XX": ERROR_SCHEMA}, route_class=_IfEnabled)

Mode = Literal["wait", "abort"]


class PauseBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    mode: Mode = "wait"


class UpdateBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    weight_dir: str


async def _control(request: Request) -> Control:
    control: Control | None = request.app.state.frontend.control
    if control is None:
        raise HTTPException(404, "This route needs a server that was started with --enable-weight-updates.")
    return control


async def _metrics(request: Request) -> Metrics:
    metrics: Metrics = request.app.state.frontend.metrics
    return metrics


Controlled = Annotated[Control, Depends(_control)]
Measured = Annotated[Metrics, Depends(_metrics)]


@routes.post("/pause")
async def pause(
    control: Controlled, metrics: Measured, mode: Mode | None = None, body: PauseBody | None = None
) -> Json:
    """`mode` goes in the query, as in vLLM, or in the body."""
    metrics.pauses.inc()
    await control.pause(abort=(mode or (body or PauseBody()).mode) == "abort")
    return _state(control)


@routes.post("/resume")
async def resume(control: Controlled) -> Json:
    control.resume()
    return _state(control)


@routes.post("/update_weights")
async def update_weights(control: Controlled, metrics: Measured, body: UpdateBody) -> Json:
    try:
        with metrics.weight_update():
            fingerprint = await control.update_weights(checkpoint_at(body.weight_dir))
    except RequestError as error:
        raise RequestError(str(error), "weight_dir") from None
    return _state(control) | {"system_fingerprint": fingerprint}


@routes.post("/reset_prefix_cache")
async def reset_prefix_cache(control: Controlled) -> Json:
    control.reset_prefix_cache()
    return _state(control)


def _state(control: Control) -> Json:
    return {"paused": control.router.paused, "system_fingerprint": control.router.info.fingerprint}
