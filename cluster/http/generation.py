"""One request's work, from its admission until it is sent or its client leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager

from fastapi import Response
from starlette.types import Receive, Scope, Send

from samebits.cluster.http.bodies import Body, StreamOptions
from samebits.cluster.http.choices import Json
from samebits.cluster.http.chunks import fragments, write_chunks
from samebits.cluster.http.errors import BusyError
from samebits.cluster.http.exchange import Exchange, exchange_of
from samebits.cluster.http.frontend import Frontend
from samebits.cluster.requests.handle import RequestHandle

# Once a response is ready, its client must read this much of it in each such time.
READER_PATIENCE = 60.0  # seconds
_LEAST_READ = 2**20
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


class _Work(Response):
    """A response that does the work as it is sent, so that one cancellation undoes any stage of it."""

    def __init__(self, frontend: Frontend, admission: AdmissionLimit, answer_count: int) -> None:
        super().__init__()
        self._frontend, self._admission, self._answer_count = frontend, admission, answer_count
        self._handle: RequestHandle | None = None
        self._ready = False

    async def _answer(self, exchange: Exchange, send: Send) -> None:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = exchange_of(scope)
        with ExitStack() as place:
            place.enter_context(self._admission.admit(self._answer_count))

            async def answer_and_leave() -> None:
                await self._answer(exchange, send)
                place.close()  # in the turn of the last write, before the client's next request is read

            tasks = [asyncio.create_task(answer_and_leave()), asyncio.create_task(_disconnected(receive))]
            try:
                await self._wait(tasks, exchange)
                if tasks[0].done():
                    tasks[0].result()
            finally:
                while tasks:  # a task that is left here would keep its error, and so the body, in a cycle
                    tasks.pop().cancel()
                await asyncio.sleep(0)  # they let go of what they hold, before the account is closed

    async def _wait(self, tasks: list[asyncio.Task[None]], exchange: Exchange) -> None:
        """For the first of them. A client that does not read must not keep its place for ever."""
        due = 0
        while not (await asyncio.wait(tasks, timeout=READER_PATIENCE, return_when=asyncio.FIRST_COMPLETED))[
            0
        ]:
            if exchange.sent_bytes < due:
                return
            if self._ready or (self._handle is not None and self._handle.over):
                due = exchange.sent_bytes + _LEAST_READ

    async def _send_json(
        self, value: Json, exchange: Exchange, send: Send, *headers: tuple[bytes, bytes]
    ) -> None:
        """With its length, if it is one chunk."""
        self._ready = True

        def start(*more: tuple[bytes, bytes]) -> Awaitable[None]:
            listed = [(b"content-type", b"application/json"), *headers, *more]
            return send({"type": "http.response.start", "status": 200, "headers": listed})

        async def write(chunk: bytes) -> None:
            if exchange.status is None:
                await start()
            await exchange.write(chunk)

        end = await write_chunks(fragments(value), write, self._frontend.turns)
        if exchange.status is None:
            await start((b"content-length", b"%d" % len(end)))
        await send({"type": "http.response.body", "body": end})


class Computation(_Work):
    """A response that needs no replica."""

    def __init__(
        self, frontend: Frontend, admission: AdmissionLimit, compute: Callable[[Exchange], Awaitable[Json]]
    ) -> None:
        super().__init__(frontend, admission, 1)
        self._compute = compute

    async def _answer(self, exchange: Exchange, send: Send) -> None:
        await self._send_json(await self._compute(exchange), exchange, send)


class Generation(_Work):
    def __init__(self, frontend: Frontend, admission: AdmissionLimit, body: Body) -> None:
        frontend.check(body)
        super().__init__(frontend, admission, body.answer_count())
        self._body = body

    async def _answer(self, exchange: Exchange, send: Send) -> None:
        async with self._frontend.reply(self._body, exchange) as reply:
            self._handle, rank = reply.handle, (b"x-samebits-rank", b"%d" % reply.handle.rank)
            if self._body.stream:
                await send(
                    {"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS, rank]}
                )
                end = await reply.stream(exchange.write, self._body.stream_options or StreamOptions())
            else:
                await reply.handle.finished()
        # The handle is closed by now, so a client that has its answer finds it in the metrics.
        if self._body.stream:
            await send({"type": "http.response.body", "body": end})
        else:
            await self._send_json(reply.response(), exchange, send, rank)


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
