"""The `samebits` command."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from samebits.deploy.bench import command as bench
from samebits.deploy.options import ENGINE_OPTIONS, engine_config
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
        _add_engine_arguments(command)
        command.set_defaults(run=run)
    return parser.parse_args([_hyphenated(word) for word in argv])


def configure(args: argparse.Namespace) -> EngineConfig:
    options = {name: value for name, value in vars(args).items() if name in ENGINE_OPTIONS}
    return engine_config(args.model, **options)


def _hyphenated(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    """Every default is None here, which leaves it to the environment and to `EngineConfig`."""
    add = parser.add_argument_group("engine").add_argument
    switch = argparse.BooleanOptionalAction
    add("--invariant", action=switch, help="give the same bits for the same request (default: on)")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--attention-backend", metavar="NAME", help="default: the best for the device and the model")
    add("--block-size", type=int, metavar="N", help="tokens in a cache block (default: the backend's)")
    add("--max-model-len", type=int, metavar="N", help="the most tokens in a prompt and its answer")
    add("--max-num-seqs", type=int, metavar="N", help="the most requests in a step")
    add("--max-num-batched-tokens", type=int, metavar="N", help="the most tokens in a step")
    add("--num-gpu-blocks-override", type=int, metavar="N", help="blocks in the cache, on a CPU too")
    add("--gpu-memory-utilization", type=float, metavar="SHARE", help="how much of the GPU's memory to use")
    add("--enable-prefix-caching", action=switch, help="reuse the cache of earlier prompts (default: on)")
    add("--enforce-eager", action=switch, help="run without CUDA graphs (default: off)")
    add("--load-format", choices=["auto", "dummy"], help="dummy makes random weights, the same everywhere")


def _add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--served-model-name", metavar="NAME", help="the model's name in the API (default: MODEL)")
    add(
        "--api-key",
        default=os.environ.get("VLLM_API_KEY"),
        metavar="KEY",
        help="require this bearer token everywhere but /health (default: VLLM_API_KEY)",
    )
    add("--skip-tokenizer-init", action="store_true", help="take and give token ids only")
    add("--chat-template-date", metavar="YYYY-MM-DD", help="the date for a template that reads the clock")


def _serve(config: EngineConfig, args: argparse.Namespace) -> int:
    from samebits.deploy.server import serve  # the other commands run without Ray and FastAPI

    return serve(config, args)


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("samebits")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
