"""vLLM's routes that lend the GPUs to a trainer."""

from typing import Annotated

from fastapi import Query

from samebits.cluster.fleet.control import PauseMode
from samebits.cluster.http.choices import Json
from samebits.cluster.http.weights import Controlled, state, trainer_routes

routes = trainer_routes()


@routes.post("/sleep")
async def sleep(control: Controlled, level: int = 1, mode: PauseMode = "wait") -> Json:
    await control.sleep(level, mode)
    return state(control) | await is_sleeping(control)


@routes.post("/wake_up")
async def wake_up(control: Controlled, tags: Annotated[list[str] | None, Query()] = None) -> Json:
    await control.wake_up(tags)
    return state(control) | await is_sleeping(control)


@routes.get("/is_sleeping")
async def is_sleeping(control: Controlled) -> Json:
    return {"is_sleeping": control.asleep is not None}
