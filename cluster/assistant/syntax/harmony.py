"""gpt-oss's turns. Each is a row of messages, and a message's header tells what its body is."""

import re
from dataclasses import dataclass

from samebits.cluster.assistant.lark import Lark, Part, either
from samebits.cluster.assistant.output import Output
from samebits.cluster.assistant.scanner import Parser, Scanner, Sink
from samebits.cluster.assistant.syntax.base import (
    CallFormat,
    Schemas,
    Thinking,
    ToolUse,
    TurnFormat,
    is_tool_name,
)

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END = "<|end|>"
_ENDS = _END, "<|call|>", "<|return|>"
_MARKERS = _START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS
_ROLE = _START + "assistant"
_CHANNELS = "analysis", "commentary", "final"
_HEADER_WORDS = {_START, _CHANNEL, _CONSTRAIN, *_CHANNELS, "assistant", "to=assistant", "json", "code"}
_WORD = re.compile(r"<\|\w+\|>|[^\s<]+|<")
_FUNCTIONS = "functions."


class HarmonyCalls(CallFormat):
    """A call is a message to a function. Its last token ends the answer, so a turn has one call."""

    @property
    def markers(self) -> tuple[str, ...]:
        return _MARKERS

    def read(self, scanner: Scanner, output: Output, parameters: Schemas) -> Parser[None]:
        reasoning, content = _Bodies(output.add_reasoning), _Bodies(output.add_content)
        while True:
            header = yield from scanner.span()
            if (yield from scanner.peek(_START, _CHANNEL, "to=")):
                header += yield from scanner.text_before(_MESSAGE, *_ENDS)
                header += yield from scanner.take(_MESSAGE)
            channel, function = _read_header(header, parameters)
            if function:
                header += yield from scanner.span()
            if function and (yield from scanner.peek("{")):
                output.add_call(function)
                yield from scanner.json(output.add_arguments)
                yield from scanner.span()
                header = ""
            bodies = reasoning if channel == "analysis" else content
            bodies.begin("" if channel else header)
            marker = yield from scanner.before(bodies.add, _START, _CHANNEL, *_ENDS)
            if not marker:
                return
            yield from scanner.take(*_ENDS)

    def grammar(self, lark: Lark, schemas: Schemas, parallel: bool) -> tuple[str, str]:
        """No marker starts a call: its recipient stands before the channel or after it."""
        kind = lark.rule(f"{lark.optional(_CONSTRAIN)} {lark.text('json' + _MESSAGE)}")
        each = []
        for name, schema in schemas.items():
            channel, recipient = _CHANNEL + "commentary", f" to={_FUNCTIONS}{name}"
            header = lark.any_of(f"{channel}{recipient} ", f"{recipient}{channel} ")
            each.append(f"{header} {kind} {lark.json(schema)}")
        return "", either(each)


HARMONY_CALLS = HarmonyCalls()


@dataclass(frozen=True)
class Harmony(TurnFormat):
    """Thinking is "maybe" before a header, "begun" within an analysis and "never" within another message."""

    def thinking_after(self, prompt: str) -> Thinking:
        header, within, body = prompt.rpartition(_START)[2].partition(_MESSAGE)
        if not within or body.endswith(_ENDS):
            return "maybe"
        return "begun" if _CHANNEL + "analysis" in header else "never"

    def markers(self, thinking: Thinking) -> tuple[str, ...]:
        return _MARKERS

    def read(
        self, scanner: Scanner, output: Output, thinking: Thinking, tools: ToolUse | None
    ) -> Parser[None]:
        if thinking != "maybe":
            scanner.unread(_header("analysis" if thinking == "begun" else "final"))
        yield from HARMONY_CALLS.read(scanner, output, tools.parameters if tools else {})

    def grammar(self, lark: Lark, thinking: Thinking, tools: ToolUse | None, content: Part | None) -> str:
        body = lark.rule(f"{lark.until(_END)} {lark.text(_ROLE)}")  # through the start of the next message
        answers = []
        if not (tools and tools.required):
            kind = f"({lark.text(f' {_CONSTRAIN}json')})?" if content else ""
            header = f"{lark.text(_CHANNEL + 'final')} {kind} {lark.text(_MESSAGE)}"
            text = lark.part(content) if content else lark.without(_END)
            answers.append(text if thinking == "never" else f"{header} {text}")
        if tools:
            _, call = HARMONY_CALLS.grammar(lark, tools.schemas, tools.parallel)
            if thinking == "never":
                answers.append(f"{lark.text(_END + _ROLE)} {call}")
            elif tools.required or content:
                answers.append(call)
            else:
                answers.append(f"({lark.text(_header('commentary'))} {body})? {call}")
        start = {"never": "", "begun": body, "maybe": f"({lark.text(_header('analysis'))} {body})?"}
        return f"{start[thinking]} {either(answers)}"


class _Bodies:
    """Puts a newline between the bodies of messages that go to one field."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._written, self._separator = sink, False, ""

    def begin(self, text: str) -> None:
        self._separator = "\n" if self._written else ""
        if text:
            self.add(text)

    def add(self, text: str) -> None:
        self._sink(self._separator + text)
        self._written, self._separator = True, ""


def _header(channel: str) -> str:
    return _CHANNEL + channel + _MESSAGE


def _read_header(header: str, parameters: Schemas) -> tuple[str | None, str | None]:
    """The channel of a message to the user, or the function that it calls. Neither, for any other text."""
    if not header.endswith(_MESSAGE):
        return None, None
    words = _WORD.findall(header.removesuffix(_MESSAGE))
    match [word for word in words if word not in _HEADER_WORDS and word.lower() != "json"]:
        case []:
            return next((word for word in words if word in _CHANNELS), None), None
        case [recipient] if recipient.startswith("to=") and parameters:
            name = recipient.removeprefix("to=")
            if name.startswith(_FUNCTIONS) or name in parameters:
                name = name.removeprefix(_FUNCTIONS)
                return None, name if is_tool_name(name) else None
    return None, None
