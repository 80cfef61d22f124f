"""A model's chat template, run in a sandbox because it is code that came with the checkpoint."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from samebits.cluster.options.front import FrontOptions
from samebits.cluster.text.tokenizer import Tokenizer
from samebits.errors import RequestError, StartupError

logger = logging.getLogger(__name__)

Message = Mapping[str, Any]

_GOES_ON = "\0the answer goes on here\0"


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], today: date | None) -> None:
        self.source = source
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = lambda pattern: (today or datetime.now()).strftime(pattern)
        try:
            self._template = sandbox.from_string(source, dict(named_tokens))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"Line {error.lineno} of the chat template is not valid Jinja ({error.message}). "
                "Correct it, or give another with --chat-template."
            ) from None
        if today is None and "strftime_now" in source:
            logger.warning(
                "The chat template reads the clock, so the same messages make another prompt tomorrow. "
                "Pin the date with --chat-template-date YYYY-MM-DD."
            )

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
        continue_final_message: bool = False,
    ) -> str:
        if not messages:
            raise RequestError("`messages` is empty. Send at least one message.", "messages")
        conversation = [self._plain(message) for message in messages]
        own = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        for name, value in own.items():
            if variables.get(name, value) != value:
                message = f"Give `{name}` beside `chat_template_kwargs`, and not inside it."
                raise RequestError(message, "chat_template_kwargs")
        context = {"tools": None, "documents": None, **variables}
        context["add_generation_prompt"] = add_generation_prompt
        if not continue_final_message:
            return self._render(conversation, context)
        param = "continue_final_message"
        if add_generation_prompt:
            raise RequestError(f"`{param}` needs `add_generation_prompt` to be false.", param)
        conversation[-1]["content"] += _GOES_ON
        text, found, _ = self._render(conversation, context).rpartition(_GOES_ON)
        if not found:
            raise RequestError("The chat template leaves the last message out, so it cannot go on.", param)
        return text

    def _render(self, conversation: list[dict[str, Any]], context: Mapping[str, Any]) -> str:
        try:
            try:
                return self._template.render(context, messages=list(map(_with_parsed_calls, conversation)))
            except TypeError:  # DeepSeek's templates want a call's arguments as the text that they were
                return self._template.render(context, messages=conversation)
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from None

    def _plain(self, given: Message) -> dict[str, Any]:
        """Templates test whether a key is there, and clients send null for those that are not."""
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise RequestError("Each message must be an object with a `role` and a `content`.", "messages")
        message = {key: value for key, value in given.items() if value is not None}
        content = message.setdefault("content", "" if message["role"] == "assistant" else None)
        if isinstance(content, list):
            message["content"] = "\n".join(_part_text(part) for part in content)
        elif not isinstance(content, str):
            raise RequestError("A message's `content` must be a string or a list of text parts.", "messages")
        if message["role"] == "developer" and not re.search("[\"']developer[\"']", self.source):
            message["role"] = "system"
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _checked_calls(calls)
        return message


def load_chat_template(folder: Path, tokenizer: Tokenizer, front: FrontOptions) -> ChatTemplate | None:
    source = tokenizer.config.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if given := os.fspath(front.chat_template or ""):
        source = given if "{{" in given or "{%" in given else _read(Path(given).expanduser())
    elif (path := folder / "chat_template.jinja").exists():
        source = _read(path)
    return ChatTemplate(source, tokenizer.named_tokens, front.template_date) if source else None


def _read(path: Path) -> str:
    try:
        source = path.read_text("utf-8-sig")
    except OSError as error:
        raise StartupError(f"The chat template {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} cannot be read ({error}). Save it as UTF-8.") from None
    if "\0" in source or not ("{{" in source or "{%" in source):
        raise StartupError(f"{path} holds no Jinja template. Save one there as UTF-8.")
    return source


def _checked_calls(calls: object) -> list[Any]:
    def is_call(call: object) -> bool:
        match call:
            case {"function": {"name": str()}}:
                return True
        return False

    if not (isinstance(calls, list) and all(map(is_call, calls))):
        raise RequestError('Each of `tool_calls` must have {"function": {"name": ...}}.', "messages")
    return calls


def _with_parsed_calls(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI sends a call's arguments as text, and most templates want the object."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments: Any = call["function"].get("arguments") or {}
        with suppress(ValueError, TypeError):  # an object already, or a call that was cut short
            arguments = json.loads(arguments)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return message | {"tool_calls": calls}


def _part_text(part: object) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
    raise RequestError(
        'Only text is implemented. Send each content part as {"type": "text", "text": "..."}.', "messages"
    )


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for trainers, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which models were not trained on."""
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
