"""The command line's form of `FrontOptions`."""

import argparse
import json
from functools import partial

from samebits.cluster.assistant.formats import CALL_FORMATS, REASONING_PARSERS


def add_front_arguments(parser: argparse.ArgumentParser) -> None:
    """Every default is None here, which leaves it to `FrontOptions`."""
    add = parser.add_argument_group("protocol").add_argument
    switch = partial(add, action="store_true", default=None)
    add("--served-model-name", metavar="NAME", help="the model's name in the API (default: MODEL)")
    add("--api-key", metavar="KEY", help="require this bearer token but on /health (default: VLLM_API_KEY)")
    switch("--skip-tokenizer-init", help="take and give token ids only")
    add("--generation-config", metavar="auto|vllm", help="vllm ignores the model's sampling defaults")
    add("--override-generation-config", metavar="JSON", type=_json, help="sampling defaults of your own")
    add("--chat-template", metavar="FILE", help="a Jinja file, or a template, in place of the model's")
    add("--chat-template-date", metavar="YYYY-MM-DD", help="the date for a template that reads the clock")
    add("--default-chat-template-kwargs", metavar="JSON", type=_json, help="variables for the template")
    add("--reasoning-parser", metavar="|".join(REASONING_PARSERS), help="set reasoning apart from content")
    add("--tool-call-parser", metavar="|".join(CALL_FORMATS), help="read tool calls (Qwen3 writes hermes)")
    switch("--enable-auto-tool-choice", help="accepted as in vLLM; --tool-call-parser alone does it")
    add("--max-body-bytes", metavar="N", type=int, help="a larger request is a 413 (default: 32 MiB)")
    add("--max-open-answers", metavar="N", type=int, help="beyond these, a request is a 429 (default: 8192)")
    switch("--disable-log-stats", help="no line of throughput in the log")
    switch("--enable-weight-updates", help="serve /pause, /update_weights, /resume and /reset_prefix_cache")


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid JSON ({error})") from None
