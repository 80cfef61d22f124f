"""The routes."""

import json
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from samebits.cluster.http import adapters, costs, sleep, weights
from samebits.cluster.http.auth import RequireKey
from samebits.cluster.http.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from samebits.cluster.http.body_limit import LimitBody
from samebits.cluster.http.choices import Json
from samebits.cluster.http.chunks import rows
from samebits.cluster.http.errors import ERROR_SCHEMA, handle_errors
from samebits.cluster.http.exchange import Exchange, OpenExchange
from samebits.cluster.http.frontend import Frontend
from samebits.cluster.http.generation import AdmissionLimit, Computation, Generation
from samebits.cluster.http.token_api import GenerateBody
from samebits.cluster.http.uploads import BudgetedRoute
from samebits.errors import RequestError
from samebits.kernels import arithmetic
from samebits.version import release

routes = APIRouter(responses={"4XX": ERROR_SCHEMA, "5XX": ERROR_SCHEMA}, route_class=BudgetedRoute)
_MAY_STREAM: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}


def create_app(frontend: Frontend) -> FastAPI:
    # The pages that show the schema would load their scripts from the internet.
    app = FastAPI(title="samebits", docs_url=None, redoc_url=None)
    app.state.frontend = frontend
    app.state.admission = AdmissionLimit(frontend.front.max_open_answers)
    app.include_router(routes)
    for for_trainers in (weights.routes, adapters.routes, sleep.routes):
        app.include_router(for_trainers, include_in_schema=frontend.control is not None)
    handle_errors(app)
    app.add_middleware(LimitBody, limit=frontend.front.max_body_bytes)
    if api_key := frontend.front.api_key:
        app.add_middleware(RequireKey, key=api_key)
    count, log = frontend.metrics.count_response, frontend.front.enable_log_requests
    app.add_middleware(OpenExchange, budget=frontend.budget, count=count, log=log)
    return app


@routes.post("/v1/completions", responses=_MAY_STREAM)
async def completions(body: CompletionBody, request: Request) -> Response:
    return Generation(_frontend(request), request.app.state.admission, body)


@routes.post("/v1/chat/completions", responses=_MAY_STREAM)
async def chat_completions(body: ChatBody, request: Request) -> Response:
    return Generation(_frontend(request), request.app.state.admission, body)


@routes.post("/inference/v1/generate", responses=_MAY_STREAM)
async def generate(body: GenerateBody, request: Request) -> Response:
    return Generation(_frontend(request), request.app.state.admission, body.flattened())


@routes.get("/v1/models")
async def models(request: Request) -> Json:
    frontend = _frontend(request)
    card = {
        "object": "model",
        "created": frontend.created,
        "owned_by": "samebits",
        "root": frontend.model,
        "max_model_len": frontend.router.info.max_model_len,
    }
    if frontend.adapter:
        card |= {"root": frontend.adapter.path, "parent": frontend.base_names[0]}
    return {"object": "list", "data": [{"id": name} | card for name in frontend.served_names]}


@routes.post("/tokenize")
async def tokenize(body: TokenizeBody, request: Request) -> Response:
    frontend = _frontend(request)
    frontend.check(body)

    async def compute(exchange: Exchange) -> Json:
        [prompt] = await frontend.prompts(body, exchange)
        tokens, entry = prompt.token_ids, frontend.intake.need_tokenizer("prompt").vocabulary_entry
        return {
            "count": len(tokens),
            "max_model_len": frontend.router.info.max_model_len,
            "tokens": tokens,
            "token_strs": rows(lambda ids: list(map(entry, ids)), tokens) if body.return_token_strs else None,
        }

    return Computation(frontend, request.app.state.admission, compute)


@routes.post("/detokenize")
async def detokenize(body: DetokenizeBody, request: Request) -> Response:
    frontend = _frontend(request)
    frontend.check(body)

    def cost() -> int:
        size = frontend.router.info.vocab_size
        if not all(0 <= token_id < size for token_id in body.tokens):
            raise RequestError(f"This model's token ids are whole numbers from 0 to {size - 1}.", "tokens")
        return costs.of_detokenizing(body.tokens, frontend.intake.need_tokenizer("tokens"))

    async def compute(exchange: Exchange) -> Json:
        account, before = exchange.account, exchange.account.size
        await account.wait_for(before + await frontend.aside(cost, exchange), "Send fewer `tokens`", "tokens")
        text = await frontend.aside(
            lambda: frontend.intake.need_tokenizer("tokens").decode(body.tokens), exchange
        )
        account.resize(before + costs.of_prompt(text, 0, False))
        return {"prompt": text}

    return Computation(frontend, request.app.state.admission, compute)


@routes.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    intake = _frontend(request).intake
    tokenizer = intake.need_tokenizer(None)
    info = {"tokenizer_class": "PreTrainedTokenizerFast"} | tokenizer.config | tokenizer.named_tokens
    info["chat_template"] = intake.template and intake.template.source
    return Response(json.dumps(info), media_type="application/json")


@routes.get("/health", response_class=Response)
async def health(request: Request) -> Response:
    _frontend(request).router.check_health()
    return Response()


@routes.get("/version")
async def version() -> Json:
    return {"version": release(), "arithmetic": arithmetic.VERSION}


@routes.get("/cluster")
async def cluster(request: Request) -> Json:
    frontend = _frontend(request)
    checker = frontend.cross_checker
    return frontend.router.describe() | {"cross_check": checker.describe() if checker else None}


@routes.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    return Response(_frontend(request).metrics.exposition(), media_type=CONTENT_TYPE_LATEST)


def _frontend(request: Request) -> Frontend:
    frontend: Frontend = request.app.state.frontend
    return frontend
