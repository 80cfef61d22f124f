"""The routes."""

import json
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from msgspec.json import encode
from prometheus_client import CONTENT_TYPE_LATEST

from samebits.cluster.http import weights
from samebits.cluster.http.auth import RequireKey
from samebits.cluster.http.bodies import ChatBody, CompletionBody, DetokenizeBody, ForModel, TokenizeBody
from samebits.cluster.http.body_limit import LimitBody
from samebits.cluster.http.choices import Json
from samebits.cluster.http.errors import ERROR_SCHEMA, handle_errors
from samebits.cluster.http.generation import Door, Generation
from samebits.cluster.http.service import Service
from samebits.kernels.errors import RequestError

__all__ = ["Service", "create_app"]

routes = APIRouter(responses={"4XX": ERROR_SCHEMA, "5XX": ERROR_SCHEMA})
_MAY_STREAM: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}


def create_app(service: Service) -> FastAPI:
    # The pages that show the schema would load their scripts from the internet.
    app = FastAPI(title="samebits", docs_url=None, redoc_url=None)
    app.state.service = service
    app.state.door = Door(service.front.max_open_answers)
    app.include_router(routes)
    app.include_router(weights.routes, include_in_schema=service.control is not None)
    handle_errors(app)
    app.add_middleware(LimitBody, limit=service.front.max_body_bytes)
    if api_key := service.front.api_key:
        app.add_middleware(RequireKey, key=api_key)
    return app


@routes.post("/v1/completions", responses=_MAY_STREAM)
async def completions(body: CompletionBody, request: Request) -> Response:
    return Generation(_service(request), request.app.state.door, body, len(await request.body()))


@routes.post("/v1/chat/completions", responses=_MAY_STREAM)
async def chat_completions(body: ChatBody, request: Request) -> Response:
    return Generation(_service(request), request.app.state.door, body, len(await request.body()))


@routes.get("/v1/models")
async def models(request: Request) -> Json:
    service = _service(request)
    card = {
        "id": service.served_name,
        "object": "model",
        "created": service.created,
        "owned_by": "samebits",
        "root": service.model,
        "max_model_len": service.router.info.max_model_len,
    }
    return {"object": "list", "data": [card]}


@routes.post("/tokenize")
async def tokenize(body: TokenizeBody, request: Request) -> Response:
    service = _service(request)
    intake = service.intake

    def work() -> Json:
        if body.prompt is not None and body.messages is None:
            tokens = intake.prompt(body.prompt, body.add_special_tokens is not False).token_ids
        elif body.prompt is None and body.messages is not None:
            tokens = body.chat_prompt(intake, body.messages).token_ids
        else:
            raise RequestError("Send either `prompt` or `messages`.", "prompt")
        entry = intake.need_tokenizer("prompt").vocabulary_entry
        return {
            "count": len(tokens),
            "max_model_len": service.router.info.max_model_len,
            "tokens": tokens,
            "token_strs": list(map(entry, tokens)) if body.return_token_strs else None,
        }

    return await _aside(request, body, work)


@routes.post("/detokenize")
async def detokenize(body: DetokenizeBody, request: Request) -> Response:
    service = _service(request)

    def work() -> Json:
        size = service.router.info.vocab_size
        if not all(0 <= token_id < size for token_id in body.tokens):
            raise RequestError(f"This model's token ids are whole numbers from 0 to {size - 1}.", "tokens")
        return {"prompt": service.intake.need_tokenizer("tokens").decode(body.tokens)}

    return await _aside(request, body, work)


@routes.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    intake = _service(request).intake
    tokenizer = intake.need_tokenizer(None)
    info = {"tokenizer_class": "PreTrainedTokenizerFast"} | tokenizer.config | tokenizer.named_tokens
    info["chat_template"] = intake.template and intake.template.source
    return Response(json.dumps(info), media_type="application/json")


@routes.get("/health", response_class=Response)
async def health(request: Request) -> Response:
    _service(request).router.check_health()
    return Response()


@routes.get("/cluster")
async def cluster(request: Request) -> Json:
    return _service(request).router.describe()


@routes.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    return Response(_service(request).metrics.exposition(), media_type=CONTENT_TYPE_LATEST)


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _aside(request: Request, body: ForModel, work: Callable[[], Json]) -> Response:
    service = _service(request)
    service.check(body)
    with request.app.state.door.admit(1):
        encoded = await service.aside(lambda: encode(work()), len(await request.body()))
    return Response(encoded, media_type="application/json")
