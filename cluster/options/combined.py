"""From flags, keywords and vLLM's environment variables to what the engine, the front and the fleet take."""

import argparse
import os
from dataclasses import fields
from typing import Any, NamedTuple

from samebits.cluster.options.fleet import FleetOptions
from samebits.cluster.options.front import FrontOptions
from samebits.errors import StartupError
from samebits.workers.config import EngineConfig

ENGINE_OPTIONS = tuple(field.name for field in fields(EngineConfig) if field.name != "model")
_FRONT_OPTIONS = tuple(field.name for field in fields(FrontOptions))
_FLEET_OPTIONS = tuple(field.name for field in fields(FleetOptions))
_ALL_OPTIONS = ENGINE_OPTIONS + _FRONT_OPTIONS + _FLEET_OPTIONS


class Options(NamedTuple):
    engine: EngineConfig
    front: FrontOptions
    fleet: FleetOptions


def from_keywords(model: str, **keywords: Any) -> Options:
    """A keyword that is None counts as not given."""
    if unknown := sorted(keywords.keys() - _ALL_OPTIONS):
        raise StartupError(f"There is no option `{unknown[0]}`. There are {', '.join(_ALL_OPTIONS)}.")

    def given(names: tuple[str, ...]) -> dict[str, Any]:
        return {name: keywords[name] for name in names if keywords.get(name) is not None}

    return Options(
        _engine_config(model, given(ENGINE_OPTIONS)),
        FrontOptions(**given(_FRONT_OPTIONS)),
        FleetOptions(**given(_FLEET_OPTIONS)),
    )


def from_flags(args: argparse.Namespace) -> Options:
    return from_keywords(args.model, **{k: value for k, value in vars(args).items() if k in _ALL_OPTIONS})


def _engine_config(model: str, given: dict[str, Any]) -> EngineConfig:
    if "invariant" not in given and (switch := os.environ.get("VLLM_BATCH_INVARIANT")):
        if switch not in ("0", "1"):
            raise StartupError(f"VLLM_BATCH_INVARIANT is {switch!r}. Set it to 0 or 1.")
        given["invariant"] = switch == "1"
    if backend := os.environ.get("VLLM_ATTENTION_BACKEND"):
        given.setdefault("attention_backend", backend)
    return EngineConfig(model=model, **given)
