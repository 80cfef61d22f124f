"""A model's chat template, run in a sandbox because it is code that came with the checkpoint."""

import json
import logging
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from samebits.cluster.text.tokenizer import Tokenizer
from samebits.kernels.errors import RequestError, StartupError

logger = logging.getLogger(__name__)

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], today: date | None) -> None:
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
                f"Line {error.lineno} of the model's chat template is not valid Jinja ({error.message}). "
                "Correct it, or remove it to serve without chat."
            ) from None
        if today is None and "strftime_now" in source:
            logger.warning(
                "The chat template reads the clock, so the same messages make another prompt tomorrow. "
                "Pin the date with --chat-template-date YYYY-MM-DD."
            )

    def render(
        self, messages: Sequence[Message], add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        if not messages:
            raise RequestError("`messages` is empty. Send at least one message.", "messages")
        conversation = [_with_plain_content(message) for message in messages]
        context = {"tools": None, "documents": None, **variables}
        try:
            return self._template.render(
                context, messages=conversation, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from None


def load_chat_template(folder: Path, tokenizer: Tokenizer, today: date | None) -> ChatTemplate | None:
    source = tokenizer.config.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if (path := folder / "chat_template.jinja").exists():
        try:
            source = path.read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise StartupError(f"{path} cannot be read ({error}). Save it as UTF-8.") from None
    return ChatTemplate(source, tokenizer.named_tokens, today) if source else None


def _with_plain_content(message: Message) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("Each message must be an object with a `role` and a `content`.", "messages")
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_part_text(part) for part in content)
    elif content is None and message["role"] == "assistant":
        content = ""
    elif not isinstance(content, str):
        raise RequestError("A message's `content` must be a string or a list of text parts.", "messages")
    return {**message, "content": content}


def _part_text(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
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
