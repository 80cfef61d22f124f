"""The commands and their arguments."""

import argparse
import asyncio
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from samebits.cluster.options.combined import OPTIONS, from_flags
from samebits.cluster.options.fleet import FleetOptions
from samebits.cluster.options.front import FrontOptions
from samebits.deploy.bench import command as bench
from samebits.deploy.cli.flags import add_flag, add_flags
from samebits.deploy.smoke.endpoint_flags import add_endpoint_arguments
from samebits.errors import SamebitsError
from samebits.workers.config import EngineConfig


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(sys.argv[1:] if argv is None else argv)
    _log_to_stderr()
    try:
        status: int = args.run(args)
    except SamebitsError as error:
        print(f"samebits: error: {error}", file=sys.stderr)
        return int(args.failure)
    except KeyboardInterrupt:
        return 130
    return status


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="samebits", description="LLM serving that gives the same bits for the same request."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary, add_arguments, run in COMMANDS:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=run, failure=1)
        add_arguments(command)
    return parser.parse_args([_hyphenated(word) for word in argv])


def configure(args: argparse.Namespace) -> EngineConfig:
    return from_flags(args).engine


def _hyphenated(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a folder")
    add_flags(parser, EngineConfig)


def _add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="the port; 0 takes a free one (default: %(default)s)")
    add_flags(parser, FrontOptions)
    add_flags(parser, FleetOptions)
    _add_model_arguments(parser)


def _add_batch_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("batch").add_argument
    add("-i", "--input-file", type=Path, required=True, metavar="IN", help="the requests, one a line")
    add(
        "-o",
        "--output-file",
        type=Path,
        required=True,
        metavar="OUT",
        help="the answers, resumed if it exists",
    )
    add("--return-receipts", action="store_true", help="give every answer a receipt, for `samebits replay`")
    add_flags(parser, FrontOptions)
    add_flags(parser, FleetOptions)
    _add_model_arguments(parser)


def _add_replay_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    add = parser.add_argument
    add("receipts", type=Path, metavar="RECEIPTS", help="one receipt, response or batch answer a line")
    add_flag(parser, OPTIONS["skip_tokenizer_init"])
    add_flags(parser, FleetOptions)
    parser.set_defaults(failure=2)
    parser.epilog = "Exits 0 if all match, 1 on a mismatch, and 2 if it cannot check."


def _add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    bench.add_arguments(parser)
    _add_model_arguments(parser)


# Each command imports its own libraries, so that the others start quickly, and run without them.


def _serve(args: argparse.Namespace) -> int:
    from samebits.deploy.cli.http_server import serve

    return serve(from_flags(args), args.host, args.port)


def _run_batch(args: argparse.Namespace) -> int:
    from samebits.deploy.batch.command import run_batch

    return run_batch(from_flags(args), args.input_file, args.output_file, receipts=args.return_receipts)


def _replay(args: argparse.Namespace) -> int:
    from samebits.deploy.replay.command import replay

    return replay(from_flags(args), args.receipts)


def _smoke(args: argparse.Namespace) -> int:
    from samebits.deploy.smoke.report import smoke

    return 0 if asyncio.run(smoke(args.url, args.api_key, args.model, args.timeout)) else 1


def _bench(args: argparse.Namespace) -> int:
    return bench.run(configure(args), args)


COMMANDS = (
    ("serve", "Serve a model over OpenAI's protocol.", _add_serve_arguments, _serve),
    ("run-batch", "Answer a file in OpenAI's batch format.", _add_batch_arguments, _run_batch),
    ("replay", "Check receipts by recomputing their answers.", _add_replay_arguments, _replay),
    ("smoke", "Check that a live endpoint gives the same bits.", add_endpoint_arguments, _smoke),
    ("bench", "Measure offline throughput.", _add_bench_arguments, _bench),
)


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("samebits")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
