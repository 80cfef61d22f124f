"""What the front and a replica say to each other: typed MessagePack over ZeroMQ, one message a step."""

import threading
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import zmq

from samebits.workers.messages import EngineInfo, Request, Update

Socket = TypeVar("Socket", bound=zmq.Socket[Any])


class Orders(msgspec.Struct):
    """The one message from the front."""

    add: list[Request] = []
    abort: list[int] = []


class Ready(msgspec.Struct, tag=True):
    info: EngineInfo


class Step(msgspec.Struct, tag=True):
    updates: list[Update]


class LogLine(msgspec.Struct, tag=True):
    level: int
    text: str


class Failed(msgspec.Struct, tag=True):
    """The replica's last message."""

    reason: str


Report = Ready | Step | LogLine | Failed

decode_orders = msgspec.msgpack.Decoder(Orders).decode
decode_report = msgspec.msgpack.Decoder(Report).decode


@dataclass(frozen=True)
class Addresses:
    """Each side binds the address that it reads from, so either may start first."""

    orders: str
    reports: str


def bind_inbox(context: zmq.Context[Socket], address: str) -> Socket:
    inbox = context.socket(zmq.PULL)
    inbox.bind(address)
    return inbox


class Outbox:
    """Never blocks and never drops. Any thread may send, since any thread may log."""

    def __init__(self, address: str) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        self._socket.setsockopt(zmq.SNDHWM, 0)
        self._socket.connect(address)
        self._lock = threading.Lock()

    def send(self, message: Orders | Report) -> None:
        encoded = msgspec.msgpack.encode(message)
        with self._lock:
            self._socket.send(encoded)

    def close(self) -> None:
        self._socket.close(linger=0)
