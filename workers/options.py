"""How an option is declared: once, on a dataclass field. Its flag, its check and its help come from there."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from samebits.errors import StartupError


class Kind(NamedTuple):
    """The values that an option takes."""

    metavar: str = ""  # a switch has none
    wanted: str = ""  # completes "must be"
    accepts: Callable[[Any], bool] = lambda _: True
    parse: Callable[[str], Any] = str  # from the command line


def whole(least: int = 1, most: float = 2**31 - 1) -> Kind:
    span = f"from {least} to {most}" if most < math.inf else f"above {least - 1}"

    def accepts(value: object) -> bool:
        return isinstance(value, int) and not isinstance(value, bool) and least <= value <= most

    return Kind("N", f"a whole number {span}", accepts, int)


def number(metavar: str, wanted: str, accepts: Callable[[float], bool]) -> Kind:
    return Kind(metavar, wanted, lambda value: isinstance(value, int | float) and accepts(value), float)


def seconds(least: float = 0) -> Kind:
    return number("SECONDS", f"a number of seconds, {least} or more", lambda value: least <= value < math.inf)


def one_of(choices: Iterable[str]) -> Kind:
    names = tuple(choices)
    wanted = " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    return Kind("|".join(names), wanted, lambda value: value in names)


SWITCH = Kind(wanted="True or False", accepts=lambda value: value in (True, False))  # --name and --no-name
PLAIN_SWITCH = Kind()  # --name alone, and as a keyword any true value
_KIND_OF_TYPE: dict[object, Kind] = {
    bool: SWITCH,
    int: whole(),
    str: Kind("NAME", "a name", lambda value: isinstance(value, str)),
    Mapping: Kind("JSON", "a JSON object", lambda value: isinstance(value, Mapping), json.loads),
}


@dataclass(frozen=True, kw_only=True)
class Option:
    name: str
    annotation: Any
    default: Any  # or a function that makes it
    help: str
    kind: Kind
    choices: tuple[str, ...]  # of a Literal
    shown: str | None
    short: str | None
    variable: str | None
    batch_setting: bool

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def default_value(self) -> Any:
        return self.default() if callable(self.default) else self.default

    def check(self, value: object) -> None:
        if not ((value is None and NoneType in get_args(self.annotation)) or self.kind.accepts(value)):
            name = (
                self.flag if self.kind.metavar else f"`{self.name}`"
            )  # only a keyword gives a switch a value
            raise StartupError(f"{name} must be {self.kind.wanted}, not {value!r}.")


def option(
    default: object,
    help: str,
    *,
    kind: Kind | None = None,
    shown: str | None = None,
    short: str | None = None,
    variable: str | None = None,
    batch_setting: bool = False,
    secret: bool = False,
) -> Any:
    """A dataclass field that is an option.

    default: a value, or a function that makes one.
    kind: its range. A bool, a count from 1, a name, a Literal or a Mapping gets one from its annotation.
    shown: the default in words. It is required where the default is None or a function.
    short: another flag for it.
    variable: an environment variable that counts where no flag or keyword is given. Constructors ignore it.
    batch_setting: it can change an answer without changing the fingerprint, so a batch's output records it.
    secret: it is left out of the dataclass's repr.
    """
    assert shown or not (default is None or callable(default)), "say in `shown` what the default comes to"
    declared = {
        "default": default,
        "help": help,
        "kind": kind,
        "shown": shown,
        "short": short,
        "variable": variable,
        "batch_setting": batch_setting,
    }
    if callable(default):
        return field(default_factory=default, repr=not secret, metadata=declared)
    return field(default=default, repr=not secret, metadata=declared)


@cache
def options_of(holder: type) -> tuple[Option, ...]:
    options = []
    for each in fields(holder):
        if each.metadata:
            base = get_args(each.type)[0] if get_origin(each.type) in (Union, UnionType) else each.type
            choices = get_args(base) if get_origin(base) is Literal else ()
            kind = each.metadata["kind"] or (
                one_of(choices) if choices else _KIND_OF_TYPE[get_origin(base) or base]
            )
            declared = {**each.metadata, "kind": kind}
            options.append(Option(name=each.name, annotation=each.type, choices=choices, **declared))
    return tuple(options)


def check_options(holder: object) -> None:
    kind: type = type(holder)
    for each in options_of(kind):
        each.check(getattr(holder, each.name))
