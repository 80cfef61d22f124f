"""The command line's form of the declared options."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any

from samebits.cluster.options.combined import OPTIONS, VLLM_FLAGS
from samebits.cluster.options.fleet import FleetOptions
from samebits.cluster.options.front import FrontOptions
from samebits.cluster.options.vllm_table import SHORT_FLAGS
from samebits.workers.config import EngineConfig
from samebits.workers.options import SWITCH, Kind, Option, options_of

GROUPS: dict[type, str] = {EngineConfig: "engine", FrontOptions: "protocol", FleetOptions: "cluster"}


def add_flags(parser: argparse.ArgumentParser, holder: type) -> None:
    group = parser.add_argument_group(GROUPS[holder])
    for option in options_of(holder):
        add_flag(group, OPTIONS[option.name])


def add_flag(parser: argparse._ActionsContainer, option: Option) -> None:
    """A flag that is not given is None, which leaves it to the environment and to the declared default."""
    kind = option.kind
    form: dict[str, Any]
    if kind.metavar:
        form = {"metavar": kind.metavar, "type": partial(_parse, kind), "choices": option.choices or None}
        if option.name == "served_model_name":
            form["nargs"] = "+"  # as in vLLM
    else:
        form = {"action": argparse.BooleanOptionalAction if kind is SWITCH else "store_true"}
    text = f"{option.help} (default: {default_text(option)})".replace("`", "").replace("%", "%%")
    parser.add_argument(*filter(None, [option.flag, option.short]), default=None, help=text, **form)


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """Those that the command has no flag for. They are left out of its help, and end up in `args.vllm`."""
    for flag in VLLM_FLAGS.values():
        negation = f"--no-{flag.flag[2:]}" if flag.takes == "nothing" else None
        names = list(filter(None, [flag.flag, SHORT_FLAGS.get(flag.name), negation]))
        if parser._option_string_actions.keys().isdisjoint(names):
            parser.add_argument(
                *names,
                action=_VllmFlag,
                nargs={"nothing": 0, "one": None, "several": "+"}[flag.takes],
                dest=flag.name,
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
            )


class _VllmFlag(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[Any] | None,
        option_string: str | None = None,
    ) -> None:
        switched_on = not (option_string or "").startswith("--no-")
        vars(namespace).setdefault("vllm", {})[self.dest] = switched_on if self.nargs == 0 else values


def default_text(option: Option) -> str:
    """In Markdown."""
    default = option.default
    text = option.shown or (("on" if default else "off") if isinstance(default, bool) else f"`{default}`")
    return f"`{option.variable}` if set, else {text}" if option.variable else text


def _parse(kind: Kind, text: str) -> object:
    try:
        return kind.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not {kind.wanted} ({error})") from None
