"""The `samebits` command."""

import argparse
import logging
import sys
from collections.abc import Sequence

from samebits.deploy.bench import command as bench
from samebits.deploy.engine_flags import add_engine_arguments
from samebits.deploy.fleet_flags import add_fleet_arguments
from samebits.deploy.front_flags import add_front_arguments
from samebits.deploy.options import from_flags
from samebits.kernels.errors import SamebitsError
from samebits.workers.config import EngineConfig


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(sys.argv[1:] if argv is None else argv)
    _log_to_stderr()
    try:
        status: int = args.run(configure(args), args)
    except SamebitsError as error:
        print(f"samebits: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="samebits", description="LLM serving that gives the same bits for the same request."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary, add_arguments, run in (
        ("serve", "Serve a model over OpenAI's protocol.", _add_serve_arguments, _serve),
        ("bench", "Measure offline throughput.", bench.add_arguments, bench.run),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
        add_arguments(command)
        add_engine_arguments(command)
        command.set_defaults(run=run)
    return parser.parse_args([_hyphenated(word) for word in argv])


def configure(args: argparse.Namespace) -> EngineConfig:
    return from_flags(args).engine


def _hyphenated(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add_front_arguments(parser)
    add_fleet_arguments(parser)


def _serve(config: EngineConfig, args: argparse.Namespace) -> int:
    from samebits.deploy.server import serve  # the other commands run without Ray and FastAPI

    return serve(from_flags(args), args.host, args.port)


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("samebits")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
