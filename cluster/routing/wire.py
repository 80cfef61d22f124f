"""What the front and a rank say to each other: typed MessagePack, one message a step."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import msgspec

from samebits.workers.messages import EngineInfo, EngineStats, Update
from samebits.workers.orders import Order

HEARTBEAT_SECONDS = 0.5


# msgspec tells apart only its own structs, and the workers do without it. So each order carries its name.
_ORDER_DECODERS = {kind.__name__: msgspec.msgpack.Decoder(kind) for kind in get_args(Order)}


class Message(NamedTuple):
    """From the front. Where replicas share their experts, each gets a message of every number."""

    orders: Sequence[Order]
    number: int | None = None


class _Report(msgspec.Struct, tag=True):
    rank: int  # within the group


class Ready(_Report):
    info: EngineInfo


class Step(_Report):
    updates: list[Update]
    stats: EngineStats


class WeightsReport(_Report):
    """The answer to a weight order: the new weights' fingerprint, or why they were refused."""

    fingerprint: str | None
    refusal: str | None = None


class Heartbeat(_Report):
    computing: bool  # whether the step loop has used the processor since the last heartbeat
    advanced: bool  # whether a start or a weight update has come further since then
    stage: str  # of its start


class LogLine(_Report):
    level: int
    text: str


class Failed(_Report):
    """A rank's last word. A fault that was foreseen has no traceback."""

    reason: str
    traceback: str | None = None


Report = Ready | Step | WeightsReport | Heartbeat | LogLine | Failed


def _plain(value: Any) -> Any:
    """`LLM` takes numpy's numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be sent")


encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode
_decode_envelope = msgspec.msgpack.Decoder(tuple[list[tuple[str, msgspec.Raw]], int | None]).decode
decode_report = msgspec.msgpack.Decoder(Report).decode


def encode_message(message: Message) -> bytes:
    return encode(([(type(order).__name__, order) for order in message.orders], message.number))


def decode_message(data: bytes) -> Message:
    named, number = _decode_envelope(data)
    return Message([_ORDER_DECODERS[name].decode(order) for name, order in named], number)
