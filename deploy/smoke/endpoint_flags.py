"""The flags of the commands that talk to a live server."""

import argparse
import math
import os


def add_endpoint_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="any OpenAI-compatible server, with or without /v1")
    add(
        "--api-key",
        default=os.environ.get("VLLM_API_KEY"),
        metavar="KEY",
        help="sent as a bearer token (default: VLLM_API_KEY)",
    )
    add("--model", metavar="NAME", help="the model to ask for (default: the first of /v1/models)")
    add(
        "--timeout",
        type=_seconds,
        default=300.0,
        metavar="SECONDS",
        help="the longest silence (default: 300)",
    )


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
