"""uvicorn's connection, with the limits that it lacks: pass it as `http=`."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

IDLE_PATIENCE = 75.0  # seconds; a connection is dropped after one or two of these
_HEAD_BYTES = 64 * 2**10


class LimitedConnection(HttpToolsProtocol):
    """uvicorn times only the silence after a response. It waits for ever for a request that is begun or never
    sent, and for a closed connection's last bytes to be read, and it takes headers of any length.
    """

    _head_bytes: int | None = None  # while a request's line and headers are arriving

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._next_look = self.loop.call_later(IDLE_PATIENCE, self._look, True, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > _HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's headers are too long.")

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def _look(self, was_idle: bool, last_request: object) -> None:
        idle = self.cycle is None or self.cycle.response_complete or self.transport.is_closing()
        if idle and was_idle and self.cycle is last_request:
            self.transport.abort()
        else:
            self._next_look = self.loop.call_later(IDLE_PATIENCE, self._look, idle, self.cycle)
