"""vLLM's routes that load and unload a LoRA adapter."""

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field

from samebits.cluster.fleet.control import UnknownAdapterError
from samebits.cluster.http.choices import Json
from samebits.cluster.http.errors import UnknownModelError
from samebits.cluster.http.weights import Controlled, Measured, state, trainer_routes
from samebits.errors import RequestError
from samebits.workers.checkpoints.locate import adapter_at

routes = trainer_routes()


class LoadBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    lora_name: str = Field(min_length=1)
    lora_path: str
    load_inplace: bool = False  # loading always replaces
    is_3d_lora_weight: bool = False  # the tensors tell


class UnloadBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    lora_name: str
    lora_int_id: int | None = None


@routes.post("/load_lora_adapter")  # prime-rl's name for it
@routes.post("/v1/load_lora_adapter")
async def load_lora_adapter(control: Controlled, metrics: Measured, body: LoadBody, request: Request) -> Json:
    if body.lora_name in request.app.state.frontend.base_names:
        raise RequestError(f"{body.lora_name!r} is the base model's name. Choose another.", "lora_name")
    try:
        with metrics.weight_update():
            fingerprint = await control.load_adapter(body.lora_name, adapter_at(body.lora_path))
    except RequestError as error:
        raise RequestError(str(error), "lora_path") from None
    return state(control) | {"system_fingerprint": fingerprint}


@routes.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(control: Controlled, metrics: Measured, body: UnloadBody) -> Json:
    try:
        with metrics.weight_update():
            fingerprint = await control.unload_adapter(body.lora_name)
    except UnknownAdapterError as error:
        raise UnknownModelError(str(error), "lora_name") from None
    return state(control) | {"system_fingerprint": fingerprint}
