"""Where the replicas run, and which of them gets a request. This does not import Ray."""

import os
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class FleetOptions:
    ray_address: str | None = field(default_factory=lambda: os.environ.get("RAY_ADDRESS"))
    invariant_routing: Literal["rank0", "spread"] = "rank0"
