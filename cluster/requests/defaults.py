"""The sampling parameters that a model's makers recommend, in its generation_config.json."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samebits.cluster.options.front import FrontOptions
from samebits.errors import StartupError
from samebits.workers.checkpoints.files import GENERATION_CONFIG, read_json
from samebits.workers.validation import RANGES

logger = logging.getLogger(__name__)

# The ones that vLLM reads, with what each must be.
_SOUND = {
    "temperature": RANGES["temperature"],
    "top_p": RANGES["top_p"],
    "top_k": RANGES["top_k"]._replace(low=-1, high=math.inf),  # `Resolver` reads either end as every token
    "min_p": RANGES["min_p"],
    "repetition_penalty": RANGES["repetition_penalty"],
    "max_new_tokens": RANGES["max_tokens"]._replace(above=True, high=math.inf),  # the context bounds it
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
        if type(value) not in (int, float) or not _SOUND[name].holds(value):
            source = "--override-generation-config" if name in overrides else GENERATION_CONFIG
            raise StartupError(
                f"{name} in {source} must be {_SOUND[name]}, not {value!r}. "
                "Correct it with --override-generation-config."
            )
    if defaults:
        logger.info(
            "Sampling defaults: %s.", ", ".join(f"{name} {value}" for name, value in defaults.items())
        )
    return defaults
