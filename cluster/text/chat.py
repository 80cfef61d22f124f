"""A model's chat templates. They are code that came with the checkpoint, so transformers sandboxes them."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from samebits.cluster.options.front import FrontOptions
from samebits.cluster.text.jinja import Jinja
from samebits.cluster.text.pretrained import TEMPLATE
from samebits.cluster.text.tokenizer import Tokenizer
from samebits.errors import RequestError, StartupError

logger = logging.getLogger(__name__)

Message = Mapping[str, Any]

_GOES_ON = "\0the answer goes on here\0"


class ChatTemplate:
    """`source` is the default template. A request with tools gets `tool_use` instead, if there is one."""

    def __init__(
        self, source: str, named_tokens: Mapping[str, str], today: date | None, tool_use: str | None = None
    ) -> None:
        self.source = source
        self.shows_tools = "tools" in (tool_use or source)
        self._default = _Template(source, named_tokens, today) if source else None
        self._tool_use = _Template(tool_use, named_tokens, today) if tool_use else self._default
        if today is None and "strftime_now" in source + (tool_use or ""):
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
        template = self._default if variables.get("tools") is None else self._tool_use
        if template is None:
            raise RequestError(
                "This model has a chat template only for requests with tools. Give another with "
                "--chat-template.",
                "messages",
            )
        conversation = [template.plain(message) for message in messages]
        own = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        for name, value in own.items():
            if variables.get(name, value) != value:
                message = f"Give `{name}` beside `chat_template_kwargs`, and not inside it."
                raise RequestError(message, "chat_template_kwargs")
        context = {**variables, "add_generation_prompt": add_generation_prompt}
        if not continue_final_message:
            return template.render(conversation, context)
        param = "continue_final_message"
        if add_generation_prompt:
            raise RequestError(f"`{param}` needs `add_generation_prompt` to be false.", param)
        # transformers' own way refuses a message that the template rewrites, as Qwen3's does with reasoning.
        conversation[-1]["content"] += _GOES_ON + " "
        text, found, rest = template.render(conversation, context).rpartition(_GOES_ON)
        if not found:
            raise RequestError("The chat template leaves the last message out, so it cannot go on.", param)
        return text if rest.startswith(" ") else text.rstrip()  # the template trims its messages


class _Template:
    """One template, and the form in which it wants messages."""

    def __init__(self, source: str, named_tokens: Mapping[str, str], today: date | None) -> None:
        self._jinja = Jinja(source, named_tokens, today)
        self._knows_developer = bool(re.search("[\"']developer[\"']", source))
        self._wants_thinking = "<|channel|>analysis" in source and "message.thinking" in source  # gpt-oss
        # DeepSeek's show calls only beside a null content, which most others fail on or write as "None".
        self._wants_null = not self._shows_calls("") and self._shows_calls(None)
        # gpt-oss's fails without one. Most others write a tool as JSON, where an empty one would show.
        self._wants_descriptions = not self._takes_tool({}) and self._takes_tool({"description": ""})

    def render(self, conversation: list[dict[str, Any]], context: Mapping[str, Any]) -> str:
        if self._wants_null:
            conversation = [
                message | {"content": message["content"] or None} if "tool_calls" in message else message
                for message in conversation
            ]
        if self._wants_descriptions and isinstance(tools := context.get("tools"), list | tuple):
            context = {**context, "tools": list(map(_described, tools))}
        try:
            return self._render(conversation, context)
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from None

    def _render(self, conversation: list[dict[str, Any]], context: Mapping[str, Any]) -> str:
        try:
            return self._jinja.render(list(map(_with_parsed_calls, conversation)), context)
        except TypeError:  # DeepSeek's templates want a call's arguments as the text that they were
            return self._jinja.render(conversation, context)

    def _takes_tool(self, more: Mapping[str, str]) -> bool:
        function = {"name": "f", "parameters": {"type": "object", "properties": {}}, **more}
        tools = [{"type": "function", "function": function}]
        with suppress(Exception):
            return bool(self._render([{"role": "user", "content": "Hello"}], {"tools": tools}))
        return False

    def _shows_calls(self, content: str | None) -> bool:
        name = "a_function_that_no_template_names"
        call = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": "{}"}}
        turn = {"role": "assistant", "content": content, "tool_calls": [call]}
        with suppress(Exception):
            return name in self._render([{"role": "user", "content": "Hello"}, turn], {})
        return False

    def plain(self, given: Message) -> dict[str, Any]:
        """Templates test whether a key is there, and clients send null for those that are not."""
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise RequestError("Each message must be an object with a `role` and a `content`.", "messages")
        message = {key: value for key, value in given.items() if value is not None}
        content = message.setdefault("content", "" if message["role"] == "assistant" else None)
        if isinstance(content, list):
            message["content"] = "\n".join(_part_text(part) for part in content)
        elif not isinstance(content, str):
            raise RequestError("A message's `content` must be a string or a list of text parts.", "messages")
        if message["role"] == "developer" and not self._knows_developer:
            message["role"] = "system"
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _checked_calls(calls)
            if self._wants_thinking and isinstance(reasoning := message.get("reasoning_content"), str):
                # It shows either as the analysis before a call, and refuses to be given both.
                thinking = "\n".join(filter(None, (reasoning, message["content"])))
                message |= {"thinking": thinking, "content": ""}
        return message


def load_chat_template(folder: Path, tokenizer: Tokenizer, front: FrontOptions) -> ChatTemplate | None:
    saved = tokenizer.pretrained.chat_template
    named = saved if isinstance(saved, dict) else {"default": saved}
    if given := os.fspath(front.chat_template or ""):
        named = {"default": given if _is_jinja(given) else _read(Path(given).expanduser())}
    elif (path := folder / TEMPLATE).exists():
        _check(named["default"], path)
    default, tool_use = named.get("default") or "", named.get("tool_use")
    if not (default or tool_use):
        return None
    return ChatTemplate(default, tokenizer.named_tokens, front.template_date, tool_use)


def _read(path: Path) -> str:
    try:
        source = path.read_text("utf-8-sig")
    except OSError as error:
        raise StartupError(f"The chat template {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} cannot be read ({error}). Save it as UTF-8.") from None
    _check(source, path)
    return source


def _check(source: str, path: Path) -> None:
    if "\0" in source or not _is_jinja(source):
        raise StartupError(f"{path} holds no Jinja template. Save one there as UTF-8.")


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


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


def _described(tool: object) -> object:
    match tool:
        case {"function": {**function}, **rest} if function.get("description") is None:
            return {**rest, "function": {**function, "description": ""}}
    return tool


def _part_text(part: object) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": str(kind)} if medium := re.search("image|audio|video", kind):
            raise RequestError(
                f"Only text is implemented, and a message has a part with {medium[0]} input. Leave it out: "
                "of a multimodal model, only the language model is served.",
                "messages",
            )
    raise RequestError(
        'Only text is implemented. Send each content part as {"type": "text", "text": "..."}.', "messages"
    )
