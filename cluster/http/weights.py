"""The routes of --enable-weight-updates."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException, Request
from pydantic import BaseModel, ConfigDict

from samebits.cluster.fleet.control import Control
from samebits.cluster.http.choices import Json
from samebits.cluster.http.errors import ERROR_SCHEMA
from samebits.errors import RequestError
from samebits.workers.checkpoints.locate import checkpoint_at

routes = APIRouter(responses={"4XX": ERROR_SCHEMA, "5XX": ERROR_SCHEMA})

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


Controlled = Annotated[Control, Depends(_control)]


@routes.post("/pause")
async def pause(control: Controlled, mode: Mode | None = None, body: PauseBody | None = None) -> Json:
    """`mode` goes in the query, as in vLLM, or in the body."""
    await control.pause(abort=(mode or (body or PauseBody()).mode) == "abort")
    return _state(control)


@routes.post("/resume")
async def resume(control: Controlled) -> Json:
    control.resume()
    return _state(control)


@routes.post("/update_weights")
async def update_weights(control: Controlled, body: UpdateBody) -> Json:
    try:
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
