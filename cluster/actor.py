"""What runs inside a Ray actor: an engine, and the loop that feeds it from the wire."""

import logging
from typing import TYPE_CHECKING, NoReturn

import zmq

from samebits.cluster import wire
from samebits.kernels.errors import RequestError, SamebitsError
from samebits.workers.config import EngineConfig
from samebits.workers.messages import Update

if TYPE_CHECKING:
    from samebits.workers.engine import Engine

logger = logging.getLogger(__name__)


class RankActor:
    def __init__(self, addresses: wire.Addresses) -> None:
        self._inbox: zmq.Socket[bytes] = wire.bind_inbox(zmq.Context.instance(), addresses.orders)
        self._outbox = wire.Outbox(addresses.reports)
        package_logger = logging.getLogger("samebits")
        package_logger.handlers = [_LogToFront(self._outbox)]
        package_logger.setLevel(logging.INFO)
        package_logger.propagate = False

    def run(self, config: EngineConfig) -> None:
        """Returns only after a failure. That goes over the wire, so that it follows the last log line."""
        try:
            from samebits.workers.engine import Engine  # here, so that the front never loads torch

            engine = Engine(config)
            self._outbox.send(wire.Ready(engine.info))
            self._serve(engine)
        except SamebitsError as error:
            self._outbox.send(wire.Failed(str(error)))
        except Exception as error:
            logger.exception("The engine failed.")
            self._outbox.send(wire.Failed(f"The engine failed with {type(error).__name__}: {error}"))

    def _serve(self, engine: "Engine") -> NoReturn:
        while True:
            while not engine.busy or self._inbox.poll(0):  # an idle replica sleeps in `recv`
                self._obey(engine, wire.decode_orders(self._inbox.recv()))
            if updates := engine.step():
                self._outbox.send(wire.Step(updates))

    def _obey(self, engine: "Engine", orders: wire.Orders) -> None:
        for request in orders.add:
            try:
                engine.add(request)
            except RequestError as error:
                self._outbox.send(wire.Step([Update(request.id, finish_reason="error", error=str(error))]))
        for request_id in orders.abort:
            engine.abort(request_id)


class _LogToFront(logging.Handler):
    def __init__(self, outbox: wire.Outbox) -> None:
        super().__init__()
        self._outbox = outbox

    def emit(self, record: logging.LogRecord) -> None:
        self._outbox.send(wire.LogLine(record.levelno, self.format(record)))
