"""The command line's form of the declared options."""

import argparse
from functools import partial
from typing import Any

from samebits.cluster.options.fleet import FleetOptions
from samebits.cluster.options.front import FrontOptions
from samebits.workers.config import EngineConfig
from samebits.workers.options import SWITCH, Kind, Option, options_of

GROUPS: dict[type, str] = {EngineConfig: "engine", FrontOptions: "protocol", FleetOptions: "cluster"}


def add_flags(parser: argparse.ArgumentParser, holder: type) -> None:
    group = parser.add_argument_group(GROUPS[holder])
    for option in options_of(holder):
        add_flag(group, option)


def add_flag(parser: argparse._ActionsContainer, option: Option) -> None:
    """A flag that is not given is None, which leaves it to the environment and to the declared default."""
    kind = option.kind
    form: dict[str, Any]
    if kind.metavar:
        form = {"metavar": kind.metavar, "type": partial(_parse, kind), "choices": option.choices or None}
    else:
        form = {"action": argparse.BooleanOptionalAction if kind is SWITCH else "store_true"}
    text = f"{option.help} (default: {default_text(option)})".replace("`", "").replace("%", "%%")
    parser.add_argument(*filter(None, [option.flag, option.short]), default=None, help=text, **form)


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
