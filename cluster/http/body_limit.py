"""The limits on a body's size, and on the time that it takes to arrive."""

import asyncio
import time

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

UPLOAD_PATIENCE = 60.0  # seconds without a byte, and how far an upload may fall behind the slowest rate
SLOWEST_RATE = 16 * 2**10  # bytes a second


class LimitBody:
    """Refuses by the stated length before a byte is read, or else once too many have come."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app = app
        self._limit = limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # Ray Serve sends lifespan events, which have no body
            await self._app(scope, receive, send)
            return
        received, began, whole = 0, 0.0, False

        async def receive_within_limit() -> Message:
            nonlocal received, began, whole
            if whole:  # the caller waits for the client to leave
                return await receive()
            if not began:
                check_size(stated_length(scope), self._limit)
                began = time.monotonic()
            behind = max(time.monotonic() - began - received / SLOWEST_RATE, 0)
            try:
                async with asyncio.timeout(UPLOAD_PATIENCE - behind):
                    message = await receive()
            except TimeoutError:
                cause = f"The body stopped or came too slowly, after {received} bytes. Send it again."
                raise HTTPException(408, cause, {"connection": "close"}) from None
            received, whole = received + len(message.get("body", b"")), not message.get("more_body")
            check_size(received, self._limit)
            return message

        await self._app(scope, receive_within_limit, send)


def stated_length(scope: Scope) -> int:
    """0 if the body comes in chunks."""
    stated = dict(scope["headers"]).get(b"content-length", b"")
    return int(stated) if stated.isdigit() else 0


def check_size(size: int, limit: int) -> None:
    if size > limit:
        advice = "Split the request, or raise --max-body-bytes."
        raise HTTPException(413, f"The body is larger than the limit of {limit} bytes. {advice}")
