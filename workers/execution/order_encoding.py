"""A leader's orders as JSON. It follows the dataclasses' fields, so a new field needs no change here."""

import json
from dataclasses import fields, is_dataclass
from numbers import Integral
from typing import Any

from samebits.workers import messages, orders
from samebits.workers.orders import Order

_RECORDS = {
    name: kind
    for name, kind in (vars(messages) | vars(orders)).items()
    if isinstance(kind, type) and is_dataclass(kind)
}


def encode(order: Order) -> bytes:
    """One line."""
    return json.dumps(_tagged(order), default=_plain, separators=(",", ":")).encode()


def decode(line: bytes) -> Order:
    order: Order = json.loads(line, object_hook=_untagged)
    return order


def _tagged(value: Any) -> Any:
    if is_dataclass(value):
        return {type(value).__name__: [[f.name, _tagged(getattr(value, f.name))] for f in fields(value)]}
    return {"tuple": list(map(_tagged, value))} if isinstance(value, tuple) else value


def _untagged(tagged: dict[str, Any]) -> Any:
    [(kind, content)] = tagged.items()
    return tuple(content) if kind == "tuple" else _RECORDS[kind](**dict(content))


def _plain(value: Any) -> Any:
    """numpy's numbers and arrays pass validation, and JSON does not know them."""
    if isinstance(value, Integral):
        return int(value)
    return list(value) if hasattr(value, "__len__") else float(value)
