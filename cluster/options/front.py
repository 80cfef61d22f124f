"""How the front reads requests and writes answers. This imports neither FastAPI nor Ray."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from samebits.cluster.assistant.formats import CALL_FORMATS, REASONING_PARSERS
from samebits.errors import StartupError
from samebits.workers.options import PLAIN_SWITCH, Kind, check_options, one_of, option, whole


@dataclass(frozen=True, kw_only=True)
class FrontOptions:
    served_model_name: str | Sequence[str] | None = option(
        None,
        "The model's names in the API. A request may use any, and a response has the first.",
        kind=Kind("NAME"),
        shown="MODEL",
    )
    api_key: str | None = option(
        lambda: os.environ.get("VLLM_API_KEY"),
        "Require this bearer token on every route but `/health`.",
        kind=Kind("KEY"),  # checked below, where the refusal does not quote it
        shown="`VLLM_API_KEY` if set, else no key",
        secret=True,
    )
    skip_tokenizer_init: bool = option(
        False,
        "Load no tokenizer. Prompts and answers are token ids only.",
        kind=PLAIN_SWITCH,
        batch_setting=True,
    )
    generation_config: str | None = option(
        "auto",
        "`auto` takes the sampling defaults in the model's generation_config.json. `vllm` ignores them.",
        kind=one_of(["auto", "vllm"]),
        batch_setting=True,
    )
    override_generation_config: Mapping[str, Any] = option(
        dict,
        'Sampling defaults that replace the model\'s, such as `{"temperature": 0.6}`.',
        shown="none",
        batch_setting=True,
    )
    seed: int | None = option(
        None,
        "Seeds the seeds that are drawn for requests without one, so that the same requests in the same "
        "order get the same answers.",
        kind=whole(least=0, most=2**63 - 1),
        shown="none",
        batch_setting=True,
    )
    chat_template: str | os.PathLike[str] | None = option(
        None,
        "A Jinja chat template: a file, or the template itself.",
        kind=Kind("FILE"),
        shown="the model's",
        batch_setting=True,
    )
    chat_template_date: date | str | None = option(
        None,
        "The date for a chat template that writes today's into the prompt.",
        kind=Kind("YYYY-MM-DD"),
        shown="today",
        batch_setting=True,
    )
    default_chat_template_kwargs: Mapping[str, Any] = option(
        dict,
        "Variables for the chat template. A request's `chat_template_kwargs` override them.",
        shown="none",
        batch_setting=True,
    )
    reasoning_parser: str | None = option(
        None,
        "Return the model's reasoning apart from `content`.",
        kind=one_of(REASONING_PARSERS),
        shown="`openai_gptoss` for a model that writes harmony, else none",
        batch_setting=True,
    )
    tool_call_parser: str | None = option(
        None,
        "Read tool calls in this format. Qwen3 writes `hermes`, and Qwen3.5 `qwen3_coder`.",
        kind=one_of(CALL_FORMATS),
        shown="`openai` for a model that writes harmony, else none",
        batch_setting=True,
    )
    enable_auto_tool_choice: bool = option(
        False, "Accepted as in vLLM. It needs `--tool-call-parser`, which alone is enough.", kind=PLAIN_SWITCH
    )
    max_logprobs: int = option(
        20,
        "The most top tokens that `logprobs` or `prompt_logprobs` may ask for. -1 allows the whole "
        "vocabulary.",
        kind=whole(least=-1),
    )
    max_body_bytes: int = option(
        32 * 2**20, "A request with a larger body gets a 413.", kind=whole(most=math.inf), shown="32 MiB"
    )
    max_open_answers: int = option(
        8192,
        "The most answers running or queued, where a request counts as its prompts times `n`. Beyond "
        "that, a request gets a 429.",
        kind=whole(most=math.inf),
    )
    max_front_memory: int = option(
        2 * 2**30,
        "The bytes that the bodies and answers of open HTTP requests may take. Beyond that, a request waits "
        "or gets a 429.",
        kind=whole(least=2**24, most=math.inf)._replace(metavar="BYTES"),
        shown="2 GiB",
    )
    log_level: str | None = option(
        None,
        "Log only what is at least this severe.",
        kind=one_of(["debug", "info", "warning", "error", "critical"])._replace(parse=str.lower),
        shown="`info`",
        variable="VLLM_LOGGING_LEVEL",
    )
    enable_log_requests: bool = option(
        False, "Log a line for each request, without its prompt or its answer.", kind=PLAIN_SWITCH
    )
    enable_request_id_headers: bool = option(
        False, "Accepted as in vLLM. Every response has `X-Request-Id` without it.", kind=PLAIN_SWITCH
    )
    disable_log_stats: bool = option(False, "Do not log throughput every 10 seconds.", kind=PLAIN_SWITCH)
    enable_weight_updates: bool = option(
        False, "Serve the routes for trainers, such as `/pause` and `/update_weights`.", kind=PLAIN_SWITCH
    )

    def __post_init__(self) -> None:
        check_options(self)
        self.template_date  # noqa: B018
        if self.api_key and not (self.api_key.strip() and self.api_key.strip().isprintable()):
            raise StartupError("--api-key (or VLLM_API_KEY) must be one line of printable text.")
        if self.enable_auto_tool_choice and not self.tool_call_parser:
            raise StartupError(
                f"--enable-auto-tool-choice needs --tool-call-parser {'|'.join(CALL_FORMATS)}."
            )

    def served_names(self, model: str) -> list[str]:
        given = self.served_model_name or model
        return list(dict.fromkeys(map(str, given))) if isinstance(given, list | tuple) else [str(given)]

    @property
    def template_date(self) -> date | None:
        if not isinstance(given := self.chat_template_date, str):
            return given
        try:
            return date.fromisoformat(given)
        except ValueError:
            raise StartupError(f"--chat-template-date is {given!r}. Write it as YYYY-MM-DD.") from None
