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
from samebits.deploy.cli.flags import add_flag, add_flags, add_vllm_flags
from samebits.deploy.cli.words import plain_words, read_config
from samebits.deploy.smoke.endpoint_flags import add_endpoint_arguments
from samebits.errors import SamebitsError
from samebits.kernels import arithmetic
from samebits.version import release
from samebits.workers.config import EngineConfig
from samebits.workers.options import options_of

_MODEL_HELP = "a Hugging Face name or a folder"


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
    parser.add_argument(
        "--version", action="version", version=f"samebits {release()}, arithmetic {arithmetic.VERSION}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    words = plain_words(argv)
    for name, summary, add_arguments, run in COMMANDS:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=run, failure=1)
        add_arguments(command)
        if name in words[:1] and "--tensor-parallel-size" in command._option_string_actions:
            add_vllm_flags(command)
    chosen = commands.choices.get(words[0]) if words else None
    if chosen is None or "--config" not in chosen._option_string_actions:
        return parser.parse_args(words)
    configured_model, configured = _configured(chosen, words)
    args = parser.parse_args([words[0], *configured, *words[1:]])  # the last of two flags wins
    args.model = _model(chosen, args, configured_model)
    return args


def configure(args: argparse.Namespace) -> EngineConfig:
    return from_flags(args).engine


def _configured(command: argparse.ArgumentParser, words: list[str]) -> tuple[str | None, list[str]]:
    """The model and the flags of `--config`. They are read first, because they may be required ones."""
    finder = argparse.ArgumentParser(prog=command.prog, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path, action="append", default=[])
    if not (paths := finder.parse_known_args(words)[0].config):
        return None, []
    if len(paths) > 1:
        command.error("give --config once")
    try:
        model, flags = read_config(paths[0], command)
    except SamebitsError as error:
        command.error(str(error))
    return model, [*flags, f"--config={paths[0]}"]  # which keeps MODEL from joining a list of values


def _model(command: argparse.ArgumentParser, args: argparse.Namespace, configured: str | None) -> str:
    given = {model for model in (args.model, args.model_flag) if model is not None}
    if len(given) > 1:
        command.error(f"there are two models, {args.model} and --model {args.model_flag}")
    names = getattr(args, "served_model_name", None) or []
    if not given and configured is None and len(names) > 1:  # `--served-model-name NAME MODEL`
        given.add(names.pop())
    if (model := next(iter(given), configured)) is None:
        command.error("the following arguments are required: MODEL")
    return str(model)


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=_MODEL_HELP)
    add("--model", dest="model_flag", metavar="MODEL", help="another way to give MODEL")
    add("--config", type=Path, metavar="FILE", help="a YAML file of flags; the command line wins over it")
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
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL_HELP)
    add("receipts", type=Path, metavar="RECEIPTS", help="one receipt, response or batch answer a line")
    add(
        "--weights",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FOLDER",
        help="further versions of the model's weights, for answers that were given after an update",
    )
    add("--input", type=Path, metavar="REQUESTS", help="a batch's input, to check the answers against")
    add("--json", type=Path, metavar="REPORT", help="also write what was found to this file")
    add_flags(parser, EngineConfig)
    for option in options_of(FrontOptions):
        if option.batch_setting:  # these decide what a request becomes, and how its answer is written
            add_flag(parser, OPTIONS[option.name])
    add_flags(parser, FleetOptions)
    parser.set_defaults(failure=2)
    parser.epilog = "Exits 0 if all match, 1 on a mismatch, and 2 if it cannot check."


def _add_diff_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, metavar="A", help="a batch's output, responses or receipts")
    parser.add_argument("second", type=Path, metavar="B", help="the same, of another run")
    parser.set_defaults(failure=2)
    parser.epilog = "Exits 0 if the answers are equal, 1 if they are not, and 2 if it cannot tell."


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

    return replay(from_flags(args), args.receipts, args.weights, args.input, args.json)


def _diff(args: argparse.Namespace) -> int:
    from samebits.deploy.replay.diff import diff

    return diff(args.first, args.second)


def _smoke(args: argparse.Namespace) -> int:
    from samebits.deploy.smoke.report import smoke

    return 0 if asyncio.run(smoke(args.url, args.api_key, args.model, args.timeout)) else 1


def _bench(args: argparse.Namespace) -> int:
    return bench.run(configure(args), args)


COMMANDS = (
    ("serve", "Serve a model over OpenAI's protocol.", _add_serve_arguments, _serve),
    ("run-batch", "Answer a file in OpenAI's batch format.", _add_batch_arguments, _run_batch),
    ("replay", "Check receipts by recomputing their answers.", _add_replay_arguments, _replay),
    ("diff", "Compare the answers of two runs, without a model.", _add_diff_arguments, _diff),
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
