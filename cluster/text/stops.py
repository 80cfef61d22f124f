"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence
from functools import lru_cache


@lru_cache(maxsize=4)
def _initials(stops: tuple[str, ...]) -> frozenset[str]:
    """The answers of a request share one set."""
    return frozenset(stop[0] for stop in stops)


class StopFilter:
    """Lets text through once it can no longer be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops = stops
        self._initials = _initials(tuple(stops))
        self._keep_stop = keep_stop
        self._held = ""
        self.found: str | None = None

    def add(self, piece: str, armed: bool = True) -> str:
        """A stop string counts if it ends in a piece that is `armed`."""
        text, seen = self._held + piece, len(self._held)
        if self._initials.isdisjoint(text):
            return text
        matches = [
            (start, len(stop), stop)
            for stop in self._stops
            if armed and (start := text.find(stop, max(seen - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            start, length, self.found = min(matches)
            self._held = ""
            return text[: start + length if self._keep_stop else start]
        safe = next((start for start in range(len(text)) if self._may_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_stop(self, end: str) -> bool:
        return end[0] in self._initials and any(stop.startswith(end) for stop in self._stops)
