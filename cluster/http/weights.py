"""The routes of --enable-weight-updates."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, SkipValidation

from samebits.cluster.fleet.control import Control, PauseMode
from samebits.cluster.fleet.pushes import Pushes
from samebits.cluster.http.choices import Json
from samebits.cluster.http.errors import ERROR_SCHEMA
from samebits.cluster.http.metrics import Metrics
from samebits.cluster.http.parsing import validate
from samebits.cluster.http.push_bodies import FinishBody, InitBody, StartBody, UpdateInfo
from samebits.errors import RequestError
from samebits.workers.checkpoints.locate import checkpoint_at
from samebits.workers.pushes.protocol import PushedTensor


class _IfEnabled(APIRoute):
    """Refuses before the body is read. These routes are outside the memory budget, which a pause may fill."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            await _control(request)
            return await handler(request)

        return handle


def trainer_routes() -> APIRouter:
    return APIRouter(responses={"4XX": ERROR_SCHEMA, "5XX": ERROR_SCHEMA}, route_class=_IfEnabled)


routes = trainer_routes()


class PauseBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    mode: PauseMode = "wait"
    clear_cache: bool = False


class UpdateBody(BaseModel):
    model_config = ConfigDict(extra="allow")

    weight_dir: str | None = None
    update_info: SkipValidation[UpdateInfo | None] = None  # the route must know of its refusal

    def source(self) -> str | tuple[list[PushedTensor], int]:
        """A folder, or some tensors and the rank that sends them."""
        if (self.weight_dir is None) == (self.update_info is None):
            raise RequestError("Send either `weight_dir` or `update_info`.", "weight_dir")
        for name in self.model_extra or ():
            raise RequestError(f"`{name}` is not implemented. Leave it out.", name)
        if self.weight_dir is not None:
            return self.weight_dir
        info = validate(self.update_info, UpdateInfo)
        return info.tensors(), info.src


async def _control(request: Request) -> Control:
    control: Control | None = request.app.state.frontend.control
    if control is None:
        raise HTTPException(404, "This route needs a server that was started with --enable-weight-updates.")
    return control


async def _metrics(request: Request) -> Metrics:
    metrics: Metrics = request.app.state.frontend.metrics
    return metrics


async def _pushes(request: Request) -> Pushes:
    pushes: Pushes = request.app.state.frontend.pushes
    return pushes


Pushed = Annotated[Pushes, Depends(_pushes)]
Controlled = Annotated[Control, Depends(_control)]
Measured = Annotated[Metrics, Depends(_metrics)]


@routes.post("/pause")
async def pause(
    control: Controlled,
    metrics: Measured,
    mode: PauseMode | None = None,
    clear_cache: bool | None = None,
    body: PauseBody | None = None,
) -> Json:
    """`mode` and `clear_cache` go in the query, as in vLLM, or in the body."""
    body = body or PauseBody()
    metrics.pauses.inc()
    await control.pause(mode or body.mode)
    if body.clear_cache if clear_cache is None else clear_cache:
        control.reset_prefix_cache()
    return state(control)


@routes.get("/is_paused")
async def is_paused(control: Controlled) -> Json:
    return {"is_paused": control.router.paused}


@routes.post("/resume")
async def resume(control: Controlled) -> Json:
    control.resume()
    return state(control)


@routes.post("/update_weights")
async def update_weights(control: Controlled, pushes: Pushed, metrics: Measured, body: UpdateBody) -> Json:
    """`weight_dir` is a whole update. `update_info` announces some tensors of a push."""
    try:
        source = body.source()
    except RequestError:
        if body.update_info is not None:
            pushes.disconnect()  # or the next call would take these broadcasts for its own
        raise
    if not isinstance(source, str):
        await pushes.receive(*source)
        return state(control)
    try:
        with metrics.weight_update():
            fingerprint = await control.update_weights(checkpoint_at(source))
    except RequestError as error:
        raise RequestError(str(error), "weight_dir") from None
    await pushes.remove_unneeded()
    return state(control) | {"system_fingerprint": fingerprint}


@routes.get("/get_world_size")
async def get_world_size(pushes: Pushed) -> Json:
    """How many ranks join a trainer's NCCL group: one for each node."""
    return {"world_size": len(pushes.nodes())}


@routes.post("/init_weight_transfer_engine")
async def init_weight_transfer_engine(control: Controlled, pushes: Pushed, body: InitBody) -> Json:
    await pushes.connect(body.init_info.group())
    return state(control)


@routes.post("/start_weight_update")
async def start_weight_update(control: Controlled, pushes: Pushed, body: StartBody | None = None) -> Json:
    await pushes.start()
    return state(control)


@routes.post("/finish_weight_update")
async def finish_weight_update(
    control: Controlled, pushes: Pushed, metrics: Measured, body: FinishBody | None = None
) -> Json:
    with metrics.weight_update():
        fingerprint = await pushes.finish()
    return state(control) | {"system_fingerprint": fingerprint}


@routes.post("/shutdown_weight_transfer_engine")
async def shutdown_weight_transfer_engine(control: Controlled, pushes: Pushed) -> Json:
    pushes.disconnect()
    return state(control)


@routes.post("/reset_prefix_cache")
async def reset_prefix_cache(control: Controlled) -> Json:
    control.reset_prefix_cache()
    return state(control) | {"success": True}


@routes.get("/server_info")
async def server_info(control: Controlled, request: Request) -> Json:
    """The parts of vLLM's configuration that trainers read. It is JSON whatever `config_format` says."""
    frontend, info, config = request.app.state.frontend, control.router.info, control.fleet.config
    adapter = control.adapter
    return state(control) | {
        "lora_adapter": adapter._asdict() if adapter else None,
        "vllm_config": {
            "model_config": {
                "model": frontend.model,
                "served_model_name": frontend.served_name,
                "dtype": "torch.bfloat16",
                "max_model_len": info.max_model_len,
                "max_logprobs": frontend.front.max_logprobs,
                "logprobs_mode": info.logprobs_mode,
                "return_sampling_mask": False,
            },
            "parallel_config": {
                "tensor_parallel_size": config.tensor_parallel_size,
                "data_parallel_size": config.data_parallel_size,
                "enable_expert_parallel": config.enable_expert_parallel,
            },
            # Given one, TRL's asynchronous trainer would load several adapters at once. Without, it merges.
            "lora_config": None,
            "weight_transfer_config": {"backend": "nccl"} if info.device == "cuda" else None,
        },
    }


def state(control: Control) -> Json:
    return {"paused": control.router.paused, "system_fingerprint": control.router.info.fingerprint}
