"""From flags, keywords and vLLM's environment variables to what the engine, the front and the fleet take."""

import argparse
import os
from typing import Any, NamedTuple

from samebits.cluster.options.fleet import FleetOptions
from samebits.cluster.options.front import FrontOptions
from samebits.errors import StartupError
from samebits.workers.config import EngineConfig
from samebits.workers.options import Option, options_of

OPTIONS = {
    each.name: each for holder in (EngineConfig, FrontOptions, FleetOptions) for each in options_of(holder)
}


class Options(NamedTuple):
    engine: EngineConfig
    front: FrontOptions
    fleet: FleetOptions


def from_keywords(model: str, **keywords: Any) -> Options:
    """A keyword that is None counts as not given."""
    if unknown := sorted(keywords.keys() - OPTIONS):
        raise StartupError(f"There is no option `{unknown[0]}`. There are {', '.join(OPTIONS)}.")

    def given(holder: type) -> dict[str, Any]:
        values = {each.name: _value(each, keywords.get(each.name)) for each in options_of(holder)}
        return {name: value for name, value in values.items() if value is not None}

    return Options(
        EngineConfig(model=model, **given(EngineConfig)),
        FrontOptions(**given(FrontOptions)),
        FleetOptions(**given(FleetOptions)),
    )


def from_flags(args: argparse.Namespace) -> Options:
    return from_keywords(args.model, **{name: value for name, value in vars(args).items() if name in OPTIONS})


def _value(option: Option, given: object) -> object:
    """What was given, or else what the option's environment variable says."""
    if given is not None or not (option.variable and (text := os.environ.get(option.variable))):
        return given
    if not option.kind.metavar:
        if text not in ("0", "1"):
            raise StartupError(f"{option.variable} is {text!r}. Set it to 0 or 1.")
        return text == "1"
    try:
        return option.kind.parse(text)
    except ValueError:
        raise StartupError(f"{option.variable} must be {option.kind.wanted}, not {text!r}.") from None
