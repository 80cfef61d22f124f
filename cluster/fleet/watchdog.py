"""Telling a group that hangs from one that is idle or slow."""

from samebits.cluster.routing.wire import HEARTBEAT_SECONDS

# Importing a large library from a slow disk can hold up a rank's heartbeat.
_SILENCE_WHILE_LOADING = 300
# Compiling uses the processor and shows no other progress. So does a wait for a hung GPU, which this ends.
_LONGEST_COMPILATION = 1800
# A CPU can need minutes for one step of a large model. This many timeouts end even a step that computes.
_LONGEST_CPU_STEP = 60


class Watchdog:
    """It counts its own ticks and not the clock, so a front that was itself held up accuses nobody."""

    def __init__(self, ranks: int, timeout: float, *, on_cpu: bool) -> None:
        self._timeout = timeout
        self._on_cpu = on_cpu  # a wait for a GPU spins, so there the processor's time proves nothing
        self._silent = [0.0] * ranks
        self._since_step = self._since_work = 0.0
        self._since_advance = self._since_progress = 0.0  # while it loads

    def heard(self, rank: int) -> None:
        self._silent[rank] = 0

    def stepped(self) -> None:
        self._since_step = self._since_work = 0

    def computed(self) -> None:
        if self._on_cpu:
            self._since_work = 0

    def progressed(self, *, advanced: bool, computing: bool) -> bool:
        """Whether a heartbeat shows that loading, at the start or for an update, comes further."""
        if advanced:
            self._since_advance = 0
        if progressing := advanced or (computing and self._since_advance < _LONGEST_COMPILATION):
            self._since_progress = 0
        return progressing

    def tick(self) -> None:
        self._silent = [seconds + HEARTBEAT_SECONDS for seconds in self._silent]
        self._since_step += HEARTBEAT_SECONDS
        self._since_work += HEARTBEAT_SECONDS
        self._since_advance += HEARTBEAT_SECONDS
        self._since_progress += HEARTBEAT_SECONDS

    def silent_rank(self, *, loading: bool) -> int | None:
        limit = max(self._timeout, _SILENCE_WHILE_LOADING) if loading else self._timeout
        return next((rank for rank, seconds in enumerate(self._silent) if seconds > limit), None)

    def update_stuck(self, *, updating: bool) -> bool:
        """A slow disk is given long, since every group would be restarted for it."""
        if not updating:
            self._since_progress = 0
        return self._since_progress > max(self._timeout, _SILENCE_WHILE_LOADING)

    def stuck(self, *, owing: bool) -> bool:
        if not owing:
            self.stepped()
        return self._since_work > self._timeout or self._since_step > self._timeout * _LONGEST_CPU_STEP
