"""What every HTTP request gets: an id, an account in the memory budget, and a line in the log."""

import logging
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from samebits.cluster.http.budget import Account, MemoryBudget
from samebits.cluster.http.errors import explain
from samebits.cluster.requests.answer import Answer

logger = logging.getLogger(__name__)

_SOUND_ID = re.compile(rb"[!-~]{1,128}")  # it cannot break a header or a line of the log
_POLLED = ("/health", "/metrics")


class Exchange:
    """One request and its response. A batch makes one too, without a connection."""

    def __init__(self, budget: MemoryBudget, request_id: str | None = None, send: Send | None = None) -> None:
        self.id = request_id or uuid.uuid4().hex
        self.account = Account(budget)
        self.body_bytes = 0
        self.sent_bytes = 0  # through `write`
        self.status: int | None = None
        self.summary = ""  # of its answers, for the log
        self._send = send

    def write(self, chunk: bytes) -> Awaitable[None]:
        """More of a response that has started. It skips the middleware, which would cost every token."""
        assert self._send is not None
        self.sent_bytes += len(chunk)
        return self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    def summarize(self, answers: Sequence[Answer]) -> None:
        prompts = sum(len(each.prompt.token_ids) for each in answers if each.request.sampling.choice == 0)
        ends = ",".join(sorted({each.finish_reason or "abort" for each in answers}))
        self.summary = (
            f" answers={len(answers)} prompt_tokens={prompts}"
            f" completion_tokens={sum(len(each.token_ids) for each in answers)}"
            f" finish_reason={ends} fingerprint={answers[0].fingerprint}"
        )


class OpenExchange:
    """The outermost middleware. It leaves the exchange in the scope."""

    def __init__(self, app: ASGIApp, budget: MemoryBudget, count: Callable[[int], None], log: bool) -> None:
        self._app, self._budget, self._count, self._log = app, budget, count, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given, arrived = dict(scope["headers"]).get(b"x-request-id", b""), time.monotonic()
        exchange = Exchange(self._budget, given.decode() if _SOUND_ID.fullmatch(given) else None, send)
        scope["samebits.exchange"] = exchange
        path = scope["path"].removeprefix(scope.get("root_path", ""))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", exchange.id.encode())]
                if path not in _POLLED:
                    self._count(message["status"])
            await send(message)

        try:
            with exchange.account.held():
                await self._app(scope, receive, send_with_id)
        except Exception as error:
            if exchange.status is None:
                await explain(error)(scope, receive, send_with_id)
            error.add_note(f"The request's id is {exchange.id}.")
            raise
        finally:
            if self._log:
                logger.log(
                    logging.DEBUG if path in _POLLED else logging.INFO,
                    "%s %a status=%s id=%s client=%s seconds=%.3f%s",
                    scope["method"],
                    path[:200],
                    exchange.status or "none",
                    exchange.id,
                    (scope.get("client") or ["unknown"])[0],
                    time.monotonic() - arrived,
                    exchange.summary,
                )


def exchange_of(scope: Scope) -> Exchange:
    exchange: Exchange = scope["samebits.exchange"]
    return exchange
