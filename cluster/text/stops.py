"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFilter:
    """Lets text through once it can no longer be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""
        self.found: str | None = None

    def add(self, piece: str) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        matches = [(start, len(stop), stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            start, length, self.found = min(matches)
            self._held = ""
            return text[: start + length if self._keep_stop else start]
        safe = 0
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
