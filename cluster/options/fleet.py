"""Where the replicas run, and which of them gets a request. This does not import Ray."""

import os
from dataclasses import dataclass
from typing import Literal

from samebits.errors import StartupError
from samebits.workers.options import PLAIN_SWITCH, Kind, check_options, number, option, seconds


@dataclass(frozen=True, kw_only=True)
class FleetOptions:
    ray_address: str | None = option(
        lambda: os.environ.get("RAY_ADDRESS"),
        "An existing Ray cluster to run on: its head's `HOST:PORT`, or `auto`.",
        kind=Kind("ADDRESS"),
        shown="`RAY_ADDRESS` if set, else an embedded Ray",
    )
    invariant_routing: Literal["rank0", "spread"] = option(
        "rank0",
        "Which replica gets an invariant request. `rank0` is the lowest DP rank that is up. `spread` "
        "chooses by load and cached prefix, and changes no answer.",
    )
    cross_check: float = option(
        0,
        "The share of a server's answers that a second replica recomputes. A replica at fault is restarted.",
        kind=number("FRACTION", "a number from 0 to 1", lambda share: 0 <= share <= 1),
    )
    weight_digest_interval: float = option(
        60,
        "With `--cross-check`, how often each replica checks a digest of the weights in its memory.",
        kind=seconds(least=1),
    )
    share_gpu: bool = option(False, "Put every rank on one GPU, to test a layout.", kind=PLAIN_SWITCH)
    hang_timeout: float = option(
        30, "A worker that is silent or stuck for this long is restarted.", kind=seconds(least=2)
    )
    replica_wait: float = option(
        120,
        "How long a request waits while no replica is up and none makes progress in loading, before it gets "
        "a 503.",
        kind=seconds(),
    )
    max_restart_delay: float = option(
        30, "The longest wait before a worker that keeps failing is started again.", kind=seconds()
    )
    weight_push_timeout: float = option(
        300,
        "How long the server waits for a trainer to join its NCCL group, and for each broadcast of weights.",
        kind=seconds(least=1),
    )
    drain_timeout: float = option(
        120, "How long the server waits for open requests after SIGTERM.", kind=seconds()
    )

    def __post_init__(self) -> None:
        check_options(self)

    def refuse_cross_check(self) -> None:
        """A job would keep answers that a later check finds wrong, and end before the last check."""
        if self.cross_check:
            raise StartupError(
                "--cross-check is for servers. To check a job, ask for receipts and run `samebits replay`."
            )
