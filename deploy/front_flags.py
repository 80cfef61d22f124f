"""The command line's form of `FrontOptions`."""

import argparse


def add_front_arguments(parser: argparse.ArgumentParser) -> None:
    """Every default is None here, which leaves it to `FrontOptions`."""
    add = parser.add_argument_group("protocol").add_argument
    add("--served-model-name", metavar="NAME", help="the model's name in the API (default: MODEL)")
    add("--api-key", metavar="KEY", help="require this bearer token but on /health (default: VLLM_API_KEY)")
    add("--skip-tokenizer-init", action="store_true", default=None, help="take and give token ids only")
    add("--chat-template-date", metavar="YYYY-MM-DD", help="the date for a template that reads the clock")
