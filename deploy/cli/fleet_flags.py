"""The command line's form of `FleetOptions`."""

import argparse

from samebits.cluster.options.fleet import FleetOptions


def add_fleet_arguments(parser: argparse.ArgumentParser) -> None:
    """Every default is None here, which leaves it to `FleetOptions`."""
    add = parser.add_argument_group("cluster").add_argument
    add("--ray-address", metavar="ADDRESS", help="a standing Ray cluster (default: RAY_ADDRESS, or embedded)")
    add(
        "--invariant-routing",
        choices=["rank0", "spread"],
        help="where invariant requests go (default: rank0)",
    )
    add("--share-gpu", action="store_true", default=None, help="put every rank on one GPU, for tests")
    for name, meaning in (
        ("hang_timeout", "a worker that is silent or stuck for this long is restarted"),
        ("replica_wait", "how long a request waits while no replica is up, before a 503"),
        ("drain_timeout", "how long SIGTERM waits for open requests"),
    ):
        flag, default = "--" + name.replace("_", "-"), getattr(FleetOptions, name)
        add(flag, type=float, metavar="SECONDS", help=f"{meaning} (default: {default})")
