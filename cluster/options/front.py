"""How the front reads requests and writes answers. This imports neither FastAPI nor Ray."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from samebits.cluster.assistant.formats import CALL_FORMATS, REASONING_PARSERS
from samebits.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class FrontOptions:
    served_model_name: str | None = None
    api_key: str | None = field(default_factory=lambda: os.environ.get("VLLM_API_KEY"), repr=False)
    skip_tokenizer_init: bool = False
    generation_config: str = "auto"  # "vllm" ignores the model's sampling defaults
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    chat_template: str | os.PathLike[str] | None = None  # a file, or the template itself
    chat_template_date: date | str | None = None
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    enable_auto_tool_choice: bool = False  # vLLM asks for it; here the parser is enough
    max_body_bytes: int = 32 * 2**20
    max_open_answers: int = 8192
    disable_log_stats: bool = False
    enable_weight_updates: bool = False

    def __post_init__(self) -> None:
        self.template_date  # noqa: B018
        if self.api_key and not (self.api_key.strip() and self.api_key.strip().isprintable()):
            raise StartupError("--api-key (or VLLM_API_KEY) must be one line of printable text.")
        _check_among("--generation-config", self.generation_config, ("auto", "vllm"))
        _check_among("--reasoning-parser", self.reasoning_parser, REASONING_PARSERS)
        _check_among("--tool-call-parser", self.tool_call_parser, CALL_FORMATS)
        if self.enable_auto_tool_choice and not self.tool_call_parser:
            raise StartupError(
                f"--enable-auto-tool-choice needs --tool-call-parser {'|'.join(CALL_FORMATS)}."
            )
        for name in ("override_generation_config", "default_chat_template_kwargs"):
            if not isinstance(value := getattr(self, name), Mapping):
                raise StartupError(f"--{name.replace('_', '-')} must be a JSON object, not {value!r}.")
        for name in ("max_body_bytes", "max_open_answers"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise StartupError(
                    f"--{name.replace('_', '-')} must be a whole number above 0, not {value!r}."
                )

    @property
    def template_date(self) -> date | None:
        if not isinstance(given := self.chat_template_date, str):
            return given
        try:
            return date.fromisoformat(given)
        except ValueError:
            raise StartupError(f"The chat template's date is {given!r}. Write it as YYYY-MM-DD.") from None


def _check_among(flag: str, value: str | None, known: Collection[str]) -> None:
    if value is not None and value not in list(known):
        raise StartupError(f"{flag} must be one of {', '.join(known)}, not {value!r}.")
