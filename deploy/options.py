"""From flags, keywords and vLLM's environment variables to what the engine and the text layer take."""

import os
from dataclasses import fields
from datetime import date
from typing import Any

from samebits.cluster.text.intake import Intake
from samebits.kernels.errors import StartupError
from samebits.workers.checkpoints.locate import locate
from samebits.workers.config import EngineConfig

ENGINE_OPTIONS = tuple(field.name for field in fields(EngineConfig) if field.name != "model")


def engine_config(model: str, **options: Any) -> EngineConfig:
    """An option that is None counts as not given."""
    if unknown := sorted(options.keys() - ENGINE_OPTIONS):
        raise StartupError(
            f"There is no option `{unknown[0]}`. The engine's are {', '.join(ENGINE_OPTIONS)}."
        )
    given = {name: value for name, value in options.items() if value is not None}
    if "invariant" not in given and (switch := os.environ.get("VLLM_BATCH_INVARIANT")):
        if switch not in ("0", "1"):
            raise StartupError(f"VLLM_BATCH_INVARIANT is {switch!r}. Set it to 0 or 1.")
        given["invariant"] = switch == "1"
    if backend := os.environ.get("VLLM_ATTENTION_BACKEND"):
        given.setdefault("attention_backend", backend)
    return EngineConfig(model=model, **given)


def load_intake(model: str, skip_tokenizer_init: bool, chat_template_date: date | str | None) -> Intake:
    if isinstance(chat_template_date, str):
        try:
            chat_template_date = date.fromisoformat(chat_template_date)
        except ValueError:
            raise StartupError(
                f"The chat template's date is {chat_template_date!r}. Write it as YYYY-MM-DD."
            ) from None
    return Intake(None if skip_tokenizer_init else locate(model, weights=False), chat_template_date)
