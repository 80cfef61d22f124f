"""The bodies of requests."""

from dataclasses import fields
from typing import Any

from pydantic import BaseModel, ConfigDict

from samebits.cluster.text.params import SamplingParams, require_neutral
from samebits.kernels.errors import RequestError

# Labels and hints, which cannot change an answer.
_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "priority",
    "prompt_cache_key",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# What is not implemented, with the values that ask for nothing. Any other unknown field must be null.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "add_special_tokens": (False,),
    "bad_words": ([],),
    "best_of": (1,),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "return_receipt": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
}
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)}


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None


class Body(BaseModel):
    """What completions and chat share. Null means the default."""

    model_config = ConfigDict(strict=True, extra="allow")

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    invariant: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    logit_bias: dict[str, float] | None = None

    def _params(self, **particular: Any) -> SamplingParams:
        for name, value in (self.model_extra or {}).items():
            if name not in _IGNORED:
                require_neutral(name, value, *_NEUTRAL.get(name, ()))
        shared = {name: getattr(self, name) for name in _SAMPLING_FIELDS & Body.model_fields.keys()}
        given = {name: value for name, value in shared.items() if value is not None}
        return SamplingParams(**given, **particular)


class CompletionBody(Body):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: int | None = 16  # null fills the context
    logprobs: int | None = None
    echo: bool | None = None
    add_special_tokens: bool = True

    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        return [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given

    def sampling_params(self) -> SamplingParams:
        scored = self.logprobs if self.echo else None
        return self._params(max_tokens=self.max_tokens, logprobs=self.logprobs, prompt_logprobs=scored)


class ChatBody(Body):
    messages: list[dict[str, Any]]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] | None = None

    def sampling_params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        return self._params(
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )
