"""How far this process has come in starting. Like the log, it is one for the whole process."""

import logging
import time

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5


class Progress:
    """Any thread may read it. `advances` only grows, so a reader can tell slow work from none."""

    def __init__(self) -> None:
        self.stage = "Starting."
        self.advances = 0
        self._name = ""
        self._done = self._total = 0
        self._logged_at = 0.0

    def begin(self, name: str, total: int = 0) -> None:
        """A stage that knows its `total` of advances also logs each tenth of them, if it is slow."""
        self._name, self._done, self._total = name, 0, total
        self.advances += 1
        self._log(f"{name}.")

    def advance(self) -> None:
        self.advances += 1
        self._done += 1
        if self._done < self._total and (tenths := 10 * self._done // self._total):
            stage = f"{self._name}: {10 * tenths}%."
            if stage != self.stage and time.monotonic() - self._logged_at >= _SECONDS_BETWEEN_LINES:
                self._log(stage)

    def _log(self, stage: str) -> None:
        self.stage, self._logged_at = stage, time.monotonic()
        logger.info("%s", stage)


progress = Progress()
