"""What every format of tool calls or of reasoning provides."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from samebits.cluster.assistant.lark import Lark, Part, Schema
from samebits.cluster.assistant.output import Output
from samebits.cluster.assistant.scanner import Parser, Scanner

TOOL_NAME = r'[^\s"\\<{]+'

Schemas = Mapping[str, Schema]  # of the arguments, by the function's name
Thinking = Literal["never", "maybe", "begun"]


def is_tool_name(name: str) -> bool:
    return bool(re.fullmatch(TOOL_NAME, name)) and name.isprintable()


class CallFormat(ABC):
    @property
    @abstractmethod
    def markers(self) -> tuple[str, ...]:
        """All that may be a token of its own. The detokenizer keeps these, and a grammar names their ids."""

    @abstractmethod
    def read(self, scanner: Scanner, output: Output, parameters: Schemas) -> Parser[None]:
        """Reads to the end of the turn. What cannot be read as a call stays content."""

    @abstractmethod
    def grammar(self, lark: Lark, schemas: Schemas, parallel: bool) -> tuple[str, str]:
        """The marker that starts the calls, and an expression for all that follows it."""

    def text_or_calls(self, lark: Lark, opener: str, calls: str) -> str:
        """An expression for a turn that may make calls, from what `grammar` returned."""
        return f"{lark.without(opener)} | {lark.until(opener)} {calls}"

    def call_id(self, digest: str) -> str:
        """For a call that does not keep an id of the model's. `digest` is long, and in hexadecimal."""
        return "call_" + digest[:24]


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    form: CallFormat
    parameters: Schemas  # as the request declares them
    schemas: Schemas  # what a grammar holds the arguments to
    required: bool
    strict: bool  # whether a call that the model chooses to make is held to its schema
    parallel: bool
    named: bool = False


class TurnFormat(ABC):
    """How reasoning is set apart from the rest of a turn."""

    @abstractmethod
    def thinking_after(self, prompt: str) -> Thinking:
        """A template opens the reasoning, closes it to turn it off, or leaves it to the model."""

    @abstractmethod
    def markers(self, thinking: Thinking) -> tuple[str, ...]:
        """As a `CallFormat` has them."""

    @abstractmethod
    def read(
        self, scanner: Scanner, output: Output, thinking: Thinking, tools: ToolUse | None
    ) -> Parser[None]:
        """Reads the whole turn."""

    @abstractmethod
    def grammar(self, lark: Lark, thinking: Thinking, tools: ToolUse | None, content: Part | None) -> str:
        """An expression for the whole turn, in which the reasoning is free."""
