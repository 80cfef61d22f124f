"""The two ends of a group's ZeroMQ connections. CURVE encrypts them, and admits only the group's own key.

A connection that breaks is never mended, since what was lost with it would be a gap in an answer.
"""

import hmac
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from samebits.cluster.routing import wire
from samebits.errors import StartupError

_WELCOME_SECONDS = 60
_REPORTS_AT_ONCE = 64


@dataclass(frozen=True)
class WireCredentials:
    """Where a rank finds the front, and the keys. It travels through Ray."""

    orders: str
    reports: str
    front_key: bytes
    public_key: bytes
    secret_key: bytes = field(repr=False)


class FrontSockets:
    """It listens on `host` alone, and belongs to one event loop."""

    def __init__(self, host: str) -> None:
        self._context = zmq.asyncio.Context()
        front_key, self._secret_key = zmq.curve_keypair()
        rank_keys = zmq.curve_keypair()
        self._guard = AsyncioAuthenticator(self._context)
        self._guard.configure_curve_callback(credentials_provider=_OnlyKey(rank_keys[0]))
        self._guard.start()
        self._orders, self._reports = self._listen(zmq.ROUTER, host), self._listen(zmq.PULL, host)
        # The same two, without a future for each message.
        self._orders_now: zmq.Socket[bytes] = zmq.Socket.shadow(self._orders)
        self._reports_now: zmq.Socket[bytes] = zmq.Socket.shadow(self._reports)
        addresses = (each.getsockopt_string(zmq.LAST_ENDPOINT) for each in (self._orders, self._reports))
        self.credentials = WireCredentials(next(addresses), next(addresses), front_key, *rank_keys)

    async def welcome(self, ranks: int) -> None:
        """Orders for a rank would be dropped until it has called, so it waits for this reply."""
        for _ in range(ranks):
            caller, *_ = await self._orders.recv_multipart()
            self._orders_now.send_multipart([caller, b""])

    def send(self, rank: int, message: wire.Message) -> None:
        if not self._orders.closed:  # its shadow would not know
            self._orders_now.send_multipart([b"%d" % rank, wire.encode_message(message)])

    async def receive(self) -> Iterator[wire.Report]:
        """One report and the backlog behind it, so that a front that is behind writes larger pieces."""
        messages = [await self._reports.recv()]
        while len(messages) < _REPORTS_AT_ONCE and self._reports_now.getsockopt(zmq.EVENTS):
            messages.append(self._reports_now.recv())
        return map(wire.decode_report, messages)

    def close(self) -> None:
        self._guard.stop()
        self._context.destroy(linger=0)

    def _listen(self, kind: int, host: str) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.curve_server, socket.curve_secretkey = True, self._secret_key
        socket.sndhwm, socket.ipv6 = 0, ":" in host
        socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        return socket


class _OnlyKey:
    def __init__(self, key: bytes) -> None:
        self._key = key

    def callback(self, domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self._key)


class RankSockets:
    """Any thread may send, since any thread may log. Each other method is for one thread."""

    def __init__(self, credentials: WireCredentials, rank: int) -> None:
        self.rank = rank
        self._credentials = credentials
        self._breaks = zmq.Poller()
        self._sending = threading.Lock()
        self._reports = self._connect(zmq.PUSH, credentials.reports)
        self._orders = self._connect(zmq.DEALER, credentials.orders)
        self._orders.send(b"")
        if not self._orders.poll(_WELCOME_SECONDS * 1000):
            raise StartupError(
                f"A worker cannot reach the front at {credentials.orders}. Let the cluster's nodes reach "
                "each other on every TCP port."
            )
        self._orders.recv()

    def send(self, report: wire.Report) -> None:
        encoded = wire.encode(report)
        with self._sending:
            self._reports.send(encoded)

    @property
    def has_orders(self) -> bool:
        return bool(self._orders.poll(0))

    def receive(self) -> wire.Message:
        return wire.decode_message(self._orders.recv())

    def wait_until_broken(self) -> None:
        self._breaks.poll()

    def _connect(self, kind: int, address: str) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        socket.curve_serverkey = self._credentials.front_key
        socket.curve_publickey = self._credentials.public_key
        socket.curve_secretkey = self._credentials.secret_key
        socket.routing_id = b"%d" % self.rank
        socket.sndhwm, socket.linger, socket.reconnect_ivl, socket.ipv6 = 0, 0, -1, "[" in address
        self._breaks.register(socket.get_monitor_socket(zmq.EVENT_DISCONNECTED), zmq.POLLIN)
        socket.connect(address)
        return socket
