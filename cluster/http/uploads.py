"""Reading a body within the memory budget."""

import re
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from samebits.cluster.http import costs
from samebits.cluster.http.body_limit import check_size, stated_length
from samebits.cluster.http.exchange import exchange_of
from samebits.cluster.http.frontend import LARGE_BODY_BYTES, Frontend
from samebits.cluster.http.parsing import parse

_Body = TypeVar("_Body", bound=BaseModel)
_Result = TypeVar("_Result")

_JSON = re.compile(r"\s*application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)
_ADVICE = "Send a smaller body"
_CLIENT_LEFT = 499  # nginx's status, which only the log sees


class BudgetedRoute(APIRoute):
    """For an endpoint of `body` and `request`. FastAPI would parse the body uncounted, on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if (kind := get_type_hints(self.endpoint).get("body")) is None:
            return super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                response: Response = await self.endpoint(await _read(request, kind), request)
            except ClientDisconnect:
                return Response(status_code=_CLIENT_LEFT)
            return response

        return handle


async def _read(request: Request, kind: type[_Body]) -> _Body:
    """Leaves the account at what the parsed body takes."""
    frontend: Frontend = request.app.state.frontend
    exchange, stated = exchange_of(request.scope), stated_length(request.scope)
    account = exchange.account
    check_size(stated, frontend.front.max_body_bytes)
    account.take(costs.REQUEST + min(stated, LARGE_BODY_BYTES), _ADVICE)  # the connection has that already
    await account.wait_for(costs.REQUEST + stated * 9 // 8, _ADVICE)
    raw = bytearray()

    async def run(work: Callable[[], _Result]) -> _Result:
        large = len(raw) > LARGE_BODY_BYTES
        return await frontend.aside(work, exchange, frontend.parsers) if large else work()

    try:
        async for chunk in request.stream():
            account.take(costs.REQUEST + (len(raw) + len(chunk)) * 9 // 8, _ADVICE)
            raw += chunk
        if not _JSON.match(request.headers.get("content-type", "")):
            raw.clear()
        exchange.body_bytes = len(raw)
        cost = await run(lambda: costs.of_parsing(raw))
        await account.wait_for(costs.REQUEST + sum(cost), _ADVICE)
        body = await run(lambda: parse(raw, kind))
    finally:
        raw = bytearray()  # an error's traceback would keep it until the next garbage collection
    account.resize(costs.REQUEST + cost.kept)
    return body
