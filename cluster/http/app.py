"""The routes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from samebits.cluster.front_options import FrontOptions
from samebits.cluster.http.auth import RequireKey
from samebits.cluster.http.bodies import Body, ChatBody, CompletionBody
from samebits.cluster.http.choices import ChatChoices, Choices, CompletionChoices, Json
from samebits.cluster.http.errors import UnknownModelError, handle_errors
from samebits.cluster.http.replies import Reply
from samebits.cluster.router import Router
from samebits.cluster.text.answer import Answer
from samebits.cluster.text.intake import Intake
from samebits.cluster.text.params import SamplingParams
from samebits.cluster.text.tokenizer import Prompt

routes = APIRouter()


@dataclass(frozen=True, kw_only=True)
class Service:
    """All that the routes know. Whoever hosts the app starts the router and stops it."""

    model: str
    front: FrontOptions
    intake: Intake
    router: Router
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def served_name(self) -> str:
        return self.front.served_model_name or self.model


def create_app(service: Service) -> FastAPI:
    # The pages that show the schema would load their scripts from the internet.
    app = FastAPI(title="samebits", docs_url=None, redoc_url=None)
    app.state.service = service
    app.include_router(routes)
    handle_errors(app)
    if api_key := service.front.api_key:
        app.add_middleware(RequireKey, key=api_key)
    return app


@routes.get("/health")
async def health(request: Request) -> Response:
    _service(request).router.first_ready()
    return Response()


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


@routes.post("/v1/completions")
async def completions(body: CompletionBody, request: Request) -> Response:
    intake = _service(request).intake

    def prompts() -> list[Prompt]:
        return [intake.prompt(given, body.add_special_tokens) for given in body.prompts()]

    choices = CompletionChoices(body, intake.tokenizer)
    return await _respond(request, body, prompts, body.sampling_params(), choices)


@routes.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, request: Request) -> Response:
    intake = _service(request).intake

    def prompts() -> list[Prompt]:
        return [intake.chat_prompt(body.messages, body.add_generation_prompt, body.chat_template_kwargs)]

    choices = ChatChoices(body, intake.tokenizer)
    return await _respond(request, body, prompts, body.sampling_params(), choices)


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _respond(
    request: Request,
    body: Body,
    prompts: Callable[[], list[Prompt]],
    params: SamplingParams,
    choices: Choices,
) -> Response:
    service = _service(request)
    router = service.router
    if body.model and body.model != service.served_name:
        message = f"The model {body.model!r} is not served here. Ask for {service.served_name!r}."
        raise UnknownModelError(message, "model")

    def open_answers() -> list[Answer]:
        tokenized = prompts()
        opened = service.intake.open(tokenized, [params] * len(tokenized), router.info)
        return [answer for of_one_prompt in opened for answer in of_one_prompt]

    # A long prompt must not hold up the streams of others while it is tokenized.
    ticket = router.submit(await asyncio.to_thread(open_answers), body.invariant)
    reply = Reply(ticket, choices, service.served_name, router.info.fingerprint)
    headers = {"x-samebits-rank": str(ticket.rank)}
    if body.stream:
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        stream = _EventStream(reply.events(include_usage), headers=headers | {"cache-control": "no-cache"})
        stream.when_over = lambda: router.release(ticket)
        return stream
    departure = asyncio.create_task(_disconnected(request))
    departure.add_done_callback(lambda _: router.release(ticket))
    try:
        return Response(await reply.whole(), headers=headers, media_type="application/json")
    finally:
        departure.cancel()


async def _disconnected(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


class _EventStream(StreamingResponse):
    """A generator's own `finally` would not run for a client that left before the first event."""

    media_type = "text/event-stream"
    when_over: Callable[[], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self.when_over()
