"""The bodies of requests."""

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator

from samebits.cluster.requests.intake import Intake, PromptText
from samebits.cluster.requests.limits import MAX_ANSWERS, MAX_CHOICES, MAX_PROMPTS
from samebits.cluster.requests.params import SamplingParams, StructuredOutputsParams
from samebits.cluster.text.limits import at_most
from samebits.errors import RequestError
from samebits.workers.validation import PRIORITY, RANGES

# Labels and hints, which cannot change an answer.
_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "spaces_between_special_tokens",
    "store",
    "user",
}
# What is not implemented, with the values that ask for nothing. Any other unknown field must be empty.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "use_beam_search": (False,),
}
_EMPTY: tuple[object, ...] = (None, [], {})
# vLLM's former names for the fields of `structured_outputs`.
_GUIDED = ("guided_choice", "guided_grammar", "guided_json", "guided_regex")

_Item = TypeVar("_Item")
List = Annotated[list[_Item], Field(fail_fast=True)]  # a million bad items must not make a million errors


def _whole(value: object) -> object:
    """A tool that holds every number as a float writes 16 as 16.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _whole_ids(given: object) -> object:
    """For the list as a whole, since a call for each of a million ids would be slow."""
    if not (isinstance(given, list) and float in map(type, given)):
        return given
    return [_whole(each) if isinstance(each, float) and abs(each) < 2**53 else each for each in given]


Whole = Annotated[int, BeforeValidator(_whole)]
Ids = Annotated[List[int], BeforeValidator(_whole_ids)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(_Strict):
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    misplaced: Any = Field(None, alias="schema")  # where some other servers take it

    def wish(self) -> StructuredOutputsParams | None:
        schema = self.json_schema.json_schema if self.json_schema else None
        if self.misplaced is not None or (schema is not None) != (self.type == "json_schema"):
            raise RequestError(
                'A schema is required with the type "json_schema", and is read nowhere else. Send '
                '{"type": "json_schema", "json_schema": {"schema": {...}}}.',
                "response_format",
            )
        if self.type == "json_object":
            return StructuredOutputsParams(json_object=True)
        return None if schema is None else StructuredOutputsParams(json=schema)


class StructuredOutputs(_Strict, extra="forbid"):
    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: List[str] | None = None
    grammar: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, given: object) -> object:
        """A client that dumps vLLM's own class sends every option of it, as null or false."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None and value is not False}

    def wish(self) -> StructuredOutputsParams:
        others = {name: value for name, value in vars(self).items() if name != "json_schema"}
        return StructuredOutputsParams(json=self.json_schema, **others)


class ForModel(_Strict, extra="allow"):
    """Null means the default."""

    model: str | None = None

    def refuse_unknown_fields(self) -> None:
        """Ignoring one would give an answer to another request than the one that was asked."""
        for name, value in (self.model_extra or {}).items():
            if value in _EMPTY or name in _IGNORED or value in _NEUTRAL.get(name, ()):
                continue
            advice = "Leave it out."
            if name in _GUIDED:
                advice = f"Send it as `structured_outputs.{name.removeprefix('guided_')}`."
            raise RequestError(f"`{name}` is not implemented, and would change the answer. {advice}", name)


class Conversation(_Strict):
    """What makes a chat prompt, beside the messages."""

    tools: List[dict[str, Any]] | None = None
    documents: List[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def chat_text(self, intake: Intake, messages: list[dict[str, Any]], **more: Any) -> PromptText:
        goes_on = bool(self.continue_final_message)
        variables = (self.chat_template_kwargs or {}) | (
            {"documents": self.documents} if self.documents else {}
        )
        if effort := self.reasoning_effort:  # some templates know only whether to think
            variables = {"enable_thinking": effort != "none", **variables, "reasoning_effort": effort}
        return intake.chat_text(
            messages,
            not goes_on if self.add_generation_prompt is None else self.add_generation_prompt,
            variables,
            tools=self.tools,
            continue_final_message=goes_on,
            add_special_tokens=bool(self.add_special_tokens),
            **more,
        )


if TYPE_CHECKING:
    _Numbers = ForModel
else:
    # A field for each number of `Sampling`, whose range `check_request` judges. No request names a
    # `choice`, and `logprobs` is a count for completions and a switch for chat.
    _Numbers = create_model(
        "Numbers",
        __base__=ForModel,
        **{
            name: ((Whole if allowed.whole else float) | None, None)
            for name, allowed in RANGES.items()
            if name not in ("choice", "logprobs")
        },
    )


class Body(_Numbers):
    """What the routes that generate share."""

    prompt_field: ClassVar[str]

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    invariant: bool | None = None
    return_receipt: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    n: Whole | None = None
    max_tokens: Whole | None = None
    max_completion_tokens: Whole | None = None
    stop: str | List[str] | None = None
    stop_token_ids: Ids | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    logit_bias: dict[str, Any] | None = None
    allowed_token_ids: Ids | None = None
    bad_words: List[str] | None = None
    prompt_logprobs: Whole | None = None
    truncate_prompt_tokens: Whole | None = None
    cache_salt: str | None = None
    priority: Any = Field(None, description="A whole number. The lower runs first.")

    def resolved_priority(self) -> int:
        """Any other value is taken for a label, which cannot change an answer."""
        given = _whole(self.priority)
        return given if isinstance(given, int) and PRIORITY.holds(given) else 0

    def answer_count(self) -> int:
        """Known before anything is tokenized. A bad `n` is refused later."""
        return self.n if self.n and 0 < self.n <= MAX_CHOICES else 1

    def may_need_grammar(self) -> bool:
        return bool(self.response_format or self.structured_outputs)

    def prompts(self, intake: Intake) -> list[PromptText | list[int]]:
        raise NotImplementedError

    def sampling_params(self, intake: Intake) -> SamplingParams:
        raise NotImplementedError

    def _params(self, intake: Intake, **particular: Any) -> SamplingParams:
        wish = self.response_format.wish() if self.response_format else None
        if self.structured_outputs:
            if wish:
                message = "Give `response_format` or `structured_outputs`, and not both."
                raise RequestError(message, "response_format")
            wish = self.structured_outputs.wish()
        given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(self, name)) is not None}
        length = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        given |= {"max_tokens": length, "structured_outputs": wish}
        given["allowed_token_ids"] = self.allowed_token_ids or None  # an empty field asks for nothing
        return intake.default_params(**given | particular)


_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)} & Body.model_fields.keys()


class CompletionBody(Body):
    prompt_field = "prompt"

    prompt: str | Ids | List[str] | List[Ids]
    max_tokens: Whole | None = 16  # null fills the context
    logprobs: Whole | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None

    def answer_count(self) -> int:
        prompts = len(self._listed())
        at_most(MAX_PROMPTS, prompts, "prompts", "prompt")
        at_most(MAX_ANSWERS, prompts * super().answer_count(), "answers over all the prompts", "n")
        return prompts * super().answer_count()

    def prompts(self, intake: Intake) -> list[PromptText | list[int]]:
        special, offsets = self.add_special_tokens is not False, bool(self.echo)
        return [
            PromptText(each, special, offsets) if isinstance(each, str) else each for each in self._listed()
        ]

    def sampling_params(self, intake: Intake) -> SamplingParams:
        scored = self.prompt_logprobs
        if self.echo and self.logprobs is not None:
            scored = self.logprobs if scored is None else scored
        return self._params(intake, logprobs=self.logprobs, prompt_logprobs=scored)

    def _listed(self) -> list[str | list[int]]:
        given: Any = self.prompt
        return [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given


class ChatBody(Conversation, Body):
    prompt_field = "messages"

    messages: List[dict[str, Any]]
    logprobs: bool | None = None
    top_logprobs: Whole | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None

    def may_need_grammar(self) -> bool:
        return bool(self.tools) or super().may_need_grammar()

    def prompts(self, intake: Intake) -> list[PromptText | list[int]]:
        choice = "auto" if self.tool_choice is None else self.tool_choice
        parallel = self.parallel_tool_calls is not False
        return [self.chat_text(intake, self.messages, tool_choice=choice, parallel_tool_calls=parallel)]

    def sampling_params(self, intake: Intake) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        return self._params(intake, logprobs=(self.top_logprobs or 0) if self.logprobs else None)


class TokenizeBody(Conversation, ForModel):
    prompt: str | None = None
    messages: List[dict[str, Any]] | None = None
    return_token_strs: bool | None = None

    def prompts(self, intake: Intake) -> list[PromptText | list[int]]:
        if self.prompt is not None and self.messages is None:
            return [PromptText(self.prompt, self.add_special_tokens is not False)]
        if self.prompt is None and self.messages is not None:
            return [self.chat_text(intake, self.messages)]
        raise RequestError("Send either `prompt` or `messages`.", "prompt")


class DetokenizeBody(ForModel):
    tokens: Ids
