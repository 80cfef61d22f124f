"""The sampling parameters that a model's makers recommend, in its generation_config.json."""

import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from samebits.cluster.options.front import FrontOptions
from samebits.errors import StartupError
from samebits.workers.checkpoints.files import GENERATION_CONFIG, read_json

logger = logging.getLogger(__name__)

# The ones that vLLM reads, with what each must be.
_SOUND: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("0 or more", lambda value: 0 <= value < math.inf),
    "top_p": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "top_k": ("a whole number from -1", lambda value: type(value) is int and value >= -1),
    "min_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("above 0", lambda value: 0 < value < math.inf),
    "max_new_tokens": ("a whole number above 0", lambda value: type(value) is int and value > 0),
}


def read_defaults(folder: Path | None, front: FrontOptions) -> dict[str, Any]:
    overrides = front.override_generation_config
    if unknown := sorted(overrides.keys() - _SOUND.keys()):
        raise StartupError(f"--override-generation-config takes {', '.join(_SOUND)}, and not {unknown[0]}.")
    saved: Mapping[str, Any] = {}
    if folder and front.generation_config == "auto" and (folder / GENERATION_CONFIG).exists():
        saved = read_json(folder / GENERATION_CONFIG)
    given = {**saved, **overrides}
    defaults = {name: given[name] for name in _SOUND if given.get(name) is not None}
    for name, value in defaults.items():
        wanted, is_sound = _SOUND[name]
        if type(value) not in (int, float) or not is_sound(value):
            source = "--override-generation-config" if name in overrides else GENERATION_CONFIG
            raise StartupError(
                f"{name} in {source} must be {wanted}, not {value!r}. "
                "Correct it with --override-generation-config."
            )
    if defaults:
        logger.info(
            "Sampling defaults: %s.", ", ".join(f"{name} {value}" for name, value in defaults.items())
        )
    return defaults
