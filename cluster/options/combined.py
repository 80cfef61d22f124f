"""From flags, keywords and vLLM's environment variables to what the engine, the front and the fleet take."""

import argparse
import logging
import os
from difflib import get_close_matches
from typing import Any, NamedTuple

from samebits.cluster.options.fleet import FleetOptions
from samebits.cluster.options.front import FrontOptions
from samebits.cluster.options.vllm import translate, undeclared_flags, with_vllms_spellings
from samebits.errors import StartupError
from samebits.workers.config import EngineConfig
from samebits.workers.options import Option, options_of

logger = logging.getLogger(__name__)

_HOLDERS: tuple[type, ...] = (EngineConfig, FrontOptions, FleetOptions)
OPTIONS = {each.name: with_vllms_spellings(each) for holder in _HOLDERS for each in options_of(holder)}
VLLM_FLAGS = undeclared_flags(OPTIONS)


class Options(NamedTuple):
    engine: EngineConfig
    front: FrontOptions
    fleet: FleetOptions


def from_keywords(model: str, **keywords: Any) -> Options:
    """A keyword that is None counts as not given. One error names all that is wrong."""
    ours, ignored, faults = translate(model, keywords, VLLM_FLAGS)
    faults += map(_no_such_option, sorted(keywords.keys() - OPTIONS - VLLM_FLAGS.keys()))
    holders = []
    for holder in _HOLDERS:
        values = {each.name: _value(each, ours.get(each.name)) for each in options_of(holder)}
        given = {name: value for name, value in values.items() if value is not None}
        try:
            holders.append(holder(**given, **({"model": model} if holder is EngineConfig else {})))
        except StartupError as error:  # it stops at its first fault
            faults += [str(error), *_faults(holder, given)]
    if not faults:
        faults = _conflicts(Options._make(holders))
    if faults:
        first, *others = dict.fromkeys(faults)
        raise StartupError(
            "\n- ".join(["These options cannot be used:", first, *others]) if others else first
        )
    if ignored:
        logger.warning("Ignoring vLLM's %s, which samebits has no use for.", ", ".join(ignored))
    return Options._make(holders)


def from_flags(args: argparse.Namespace) -> Options:
    ours = {name: value for name, value in vars(args).items() if name in OPTIONS}
    return from_keywords(args.model, **ours, **getattr(args, "vllm", {}))


def _conflicts(options: Options) -> list[str]:
    faults = []
    if options.fleet.cross_check and not options.engine.invariant:
        faults.append("--cross-check needs the same bits every time, which --no-invariant gives up.")
    if options.fleet.cross_check and options.engine.data_parallel_size < 2:
        faults.append("--cross-check needs a second replica. Set --data-parallel-size to 2 or more.")
    return faults


def _no_such_option(name: str) -> str:
    if near := get_close_matches(name, [*OPTIONS, *VLLM_FLAGS], 1, 0.8):
        return f"There is no option `{name}`. Did you mean `{near[0]}`?"
    return f"There is no option `{name}`. There are {', '.join(OPTIONS)}."


def _faults(holder: type, given: dict[str, Any]) -> list[str]:
    faults = []
    for each in options_of(holder):
        try:
            each.check(given.get(each.name, each.default_value()))
        except StartupError as error:
            faults.append(str(error))
    return faults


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
