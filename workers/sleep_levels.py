"""vLLM's arguments of sleep and wake, as the parts that an engine gives up. This does not import torch."""

from collections.abc import Iterable
from typing import Literal

from samebits.errors import RequestError

Part = Literal["weights", "kv_cache"]
Asleep = tuple[Part, ...] | None  # None is awake. With no part, it only takes no requests.

_TAGS = ("weights", "kv_cache", "scheduling")


def after_sleep(asleep: Asleep, level: int) -> tuple[Part, ...]:
    """Level 2 keeps the weights on the host as level 1 does, so that no wake can serve lost ones."""
    if type(level) is not int or not 0 <= level <= 2:
        raise RequestError(f"`level` must be 0, 1 or 2, not {level!r}.", "level")
    return ("weights", "kv_cache") if level else asleep or ()


def after_wake(asleep: Asleep, tags: Iterable[str] | None) -> Asleep:
    """Without tags, all of it wakes."""
    listed = [tags] if isinstance(tags, str) else list(tags or _TAGS)
    if unknown := [tag for tag in listed if tag not in _TAGS]:
        raise RequestError(f"`tags` may hold {', '.join(_TAGS)}, and not {unknown[0]!r}.", "tags")
    return tuple(part for part in asleep or () if part not in listed) or None
