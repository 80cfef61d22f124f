"""Telling a group that hangs from one that is idle or slow."""

from samebits.cluster.routing.wire import HEARTBEAT_SECONDS

# Importing a large library from a slow disk can hold up a rank's heartbeat.
_SILENCE_WHILE_LOADING = 300
# A CPU can need minutes for one step of a large model. This many timeouts end even a step that computes.
_LONGEST_CPU_STEP = 60


class Watchdog:
    """It counts its own ticks and not the clock, so a front that was itself held up accuses nobody."""

    def __init__(self, ranks: int, timeout: float, *, on_cpu: bool) -> None:
        self._timeout = timeout
        self._on_cpu = on_cpu  # a wait for a GPU spins, so there the processor's time proves nothing
        self._silent = [0.0] * ranks
        self._since_step = self._since_work = 0.0

    def heard(self, rank: int) -> None:
        self._silent[rank] = 0

    def stepped(self) -> None:
        self._since_step = self._since_work = 0

    def computed(self) -> None:
        if self._on_cpu:
            self._since_work = 0

    def tick(self) -> None:
        self._silent = [seconds + HEARTBEAT_SECONDS for seconds in self._silent]
        self._since_step += HEARTBEAT_SECONDS
        self._since_work += HEARTBEAT_SECONDS

    def silent_rank(self, *, loading: bool) -> int | None:
        limit = max(self._timeout, _SILENCE_WHILE_LOADING) if loading else self._timeout
        return next((rank for rank, seconds in enumerate(self._silent) if seconds > limit), None)

    def stuck(self, *, owing: bool) -> bool:
        if not owing:
            self.stepped()
        return self._since_work > self._timeout or self._since_step > self._timeout * _LONGEST_CPU_STEP
