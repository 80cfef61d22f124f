"""How the front reads requests and writes answers. This imports neither FastAPI nor Ray."""

import os
from dataclasses import dataclass, field
from datetime import date

from samebits.kernels.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class FrontOptions:
    served_model_name: str | None = None
    api_key: str | None = field(default_factory=lambda: os.environ.get("VLLM_API_KEY"), repr=False)
    skip_tokenizer_init: bool = False
    chat_template_date: date | str | None = None

    def __post_init__(self) -> None:
        self.template_date  # noqa: B018

    @property
    def template_date(self) -> date | None:
        if not isinstance(given := self.chat_template_date, str):
            return given
        try:
            return date.fromisoformat(given)
        except ValueError:
            raise StartupError(f"The chat template's date is {given!r}. Write it as YYYY-MM-DD.") from None
