"""What the front and a rank say to each other: typed MessagePack, one message a step."""

from typing import Any

import msgspec

from samebits.workers.messages import Checkpoint, EngineInfo, EngineStats, Request, Update

HEARTBEAT_SECONDS = 0.5


class Orders(msgspec.Struct, omit_defaults=True):
    """The one message from the front. Where replicas share their experts, each gets every number."""

    add: list[Request] = []
    abort: list[int] = []
    number: int | None = None
    reset_cache: bool = False
    # The phases of a weight update. A replica answers either with a WeightsReport.
    stage: Checkpoint | None = None
    commit: bool = False


class _Report(msgspec.Struct, tag=True):
    rank: int  # within the group


class Ready(_Report):
    info: EngineInfo


class Step(_Report):
    updates: list[Update]
    stats: EngineStats


class WeightsReport(_Report):
    """The fingerprint of the new weights, or why they were refused."""

    fingerprint: str | None
    refusal: str | None = None


class Heartbeat(_Report):
    computing: bool  # whether the step loop has used the processor since the last heartbeat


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
decode_orders = msgspec.msgpack.Decoder(Orders).decode
decode_report = msgspec.msgpack.Decoder(Report).decode
