"""One request for answers, from its admission until it is sent or its client leaves."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, contextmanager

from fastapi import Response
from starlette.types import Receive, Scope, Send

from samebits.cluster.http.bodies import ChatBody, CompletionBody, StreamOptions
from samebits.cluster.http.errors import BusyError
from samebits.cluster.http.frontend import Frontend
from samebits.cluster.requests.handle import RequestHandle

READER_PATIENCE = 60.0  # seconds, once its answers are whole
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class AdmissionLimit:
    """Counts the answers that are being prepared, waiting, running or still being sent."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.inside = 0

    @contextmanager
    def admit(self, count: int) -> Iterator[None]:
        # A request larger than the limit gets in alone, or no retry would ever help it.
        if self.inside and self.inside + count > self._limit:
            raise BusyError(
                f"The server has {self.inside} answers open, and its limit is {self._limit} "
                "(--max-open-answers). Try again shortly."
            )
        self.inside += count
        try:
            yield
        finally:
            self.inside -= count


class Generation(Response):
    """A response that does the work as it is sent, so that one cancellation undoes any stage of it."""

    def __init__(
        self, frontend: Frontend, admission: AdmissionLimit, body: CompletionBody | ChatBody, body_bytes: int
    ) -> None:
        super().__init__()
        self._frontend, self._admission, self._body, self._body_bytes = frontend, admission, body, body_bytes
        self._handle: RequestHandle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._frontend.check(self._body)
        with ExitStack() as place:
            place.enter_context(self._admission.admit(self._body.answer_count()))

            async def answer_and_leave() -> None:
                await self._answer(scope, receive, send)
                place.close()  # in the turn of the last write, before the client's next request is read

            work = asyncio.create_task(answer_and_leave())
            departure = asyncio.create_task(_disconnected(receive))
            try:
                await self._wait([work, departure])
            finally:
                work.cancel()
                departure.cancel()
            if work.done():
                work.result()

    async def _wait(self, tasks: list[asyncio.Task[None]]) -> None:
        """For the first of them. A client that never reads its stream must not keep its place for ever."""
        overdue = False
        while True:
            done, _ = await asyncio.wait(tasks, timeout=READER_PATIENCE, return_when=asyncio.FIRST_COMPLETED)
            if done or overdue:
                return
            overdue = self._handle is not None and self._handle.over

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        def write(events: bytes) -> Awaitable[None]:
            return send({"type": "http.response.body", "body": events, "more_body": True})

        async with self._frontend.reply(self._body, self._body_bytes) as reply:
            rank = str(reply.handle.rank)
            if self._body.stream:
                self._handle = reply.handle
                headers = [*_STREAM_HEADERS, (b"x-samebits-rank", rank.encode())]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                end = await reply.stream(write, self._body.stream_options or StreamOptions())
            else:
                end = await reply.whole()
        # The handle is closed by now, so a client that has its answer finds it in the metrics.
        if self._body.stream:
            await send({"type": "http.response.body", "body": end})
        else:
            await Response(end, 200, {"x-samebits-rank": rank}, "application/json")(scope, receive, send)


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
