"""Where the replicas run, and which of them gets a request. This does not import Ray."""

import math
import os
from dataclasses import dataclass, field
from typing import Literal

from samebits.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class FleetOptions:
    ray_address: str | None = field(default_factory=lambda: os.environ.get("RAY_ADDRESS"))
    invariant_routing: Literal["rank0", "spread"] = "rank0"
    share_gpu: bool = False
    # In seconds.
    hang_timeout: float = 30
    replica_wait: float = 120
    drain_timeout: float = 120

    def __post_init__(self) -> None:
        if (routing := self.invariant_routing) not in ("rank0", "spread"):
            raise StartupError(f"--invariant-routing must be rank0 or spread, not {routing!r}.")
        for flag, seconds, least in (
            ("--hang-timeout", self.hang_timeout, 2),
            ("--replica-wait", self.replica_wait, 0),
            ("--drain-timeout", self.drain_timeout, 0),
        ):
            if not (isinstance(seconds, int | float) and least <= seconds < math.inf):
                raise StartupError(f"{flag} must be a number of seconds, {least} or more, not {seconds!r}.")
