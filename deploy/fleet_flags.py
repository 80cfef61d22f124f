"""The command line's form of `FleetOptions`."""

import argparse


def add_fleet_arguments(parser: argparse.ArgumentParser) -> None:
    """Every default is None here, which leaves it to `FleetOptions`."""
    add = parser.add_argument_group("cluster").add_argument
    add("--ray-address", metavar="ADDRESS", help="a standing Ray cluster (default: RAY_ADDRESS, or embedded)")
    add(
        "--invariant-routing",
        choices=["rank0", "spread"],
        help="where invariant requests go (default: rank0)",
    )
