"""Calls whose arguments are a JSON object, which is given out as it is written."""

import json
import re
from dataclasses import dataclass

from samebits.cluster.assistant.lark import Lark, either
from samebits.cluster.assistant.output import Output
from samebits.cluster.assistant.scanner import Parser, Scanner
from samebits.cluster.assistant.syntax.base import TOOL_NAME, CallFormat, Schemas, is_tool_name

JSON_HEAD = re.compile(rf'\s*\{{\s*"name"\s*:\s*"(?P<name>{TOOL_NAME})"\s*,\s*"arguments"\s*:\s*')


@dataclass(frozen=True, kw_only=True)
class JsonCalls(CallFormat):
    """A call is `opener`, `head`, its arguments, `tail` and `closer`."""

    opener: str
    head: str  # %s is the name
    head_pattern: re.Pattern[str]  # what is read as a head; its groups are `name` and perhaps `id`
    after_number: str = ""  # if there is one, the call's number and this follow `head`
    tail: str = ""
    closer: str
    between: str = ""  # two calls
    section: tuple[str, ...] = ()  # the markers before the first call and after the last
    separators: tuple[str, ...] = ()  # the markers inside a head
    lenient: bool = False  # whether a call's unknown fields, and text before its closer, are dropped

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer, *self.section, *self.separators

    def read(self, scanner: Scanner, output: Output, parameters: Schemas) -> Parser[None]:
        while marker := (yield from scanner.through(output.add_content, self.opener, *self.section)):
            if marker == self.opener:
                yield from self._read_call(scanner, output)

    def _read_call(self, scanner: Scanner, output: Output) -> Parser[None]:
        text = yield from _head(scanner, self.head, self.closer)
        if (head := self.head_pattern.fullmatch(text)) and (yield from scanner.peek("{")):
            output.add_call(head["name"], call_id=head.groupdict().get("id"))
            yield from scanner.json(output.add_arguments)
            yield from self._read_tail(scanner)
            return
        text += yield from scanner.text_before(self.closer)
        closer = yield from scanner.take(self.closer)
        if call := _call_in_any_order(text, self.lenient):
            output.add_call(*call)
        else:
            output.add_content(self.opener + text + closer)

    def _read_tail(self, scanner: Scanner) -> Parser[None]:
        """Leaves unread what is to be content."""
        tail = yield from scanner.text_before(self.closer, self.opener)
        if (yield from scanner.take(self.closer)) or (yield from scanner.peek(self.opener)):
            rest = "" if self.lenient else tail.strip().removeprefix(self.tail.strip())
        else:  # the call was never closed, and text may follow it
            rest = tail.lstrip(self.tail + " \n")
        if not self.closer.startswith(rest):
            scanner.unread(rest)

    def grammar(self, lark: Lark, schemas: Schemas, parallel: bool) -> tuple[str, str]:
        number = f" /[0-9]{{1,4}}/ {lark.text(self.after_number)}" if self.after_number else ""
        each = [f"{lark.text(self.head % name)}{number} {lark.json(schemas[name])}" for name in schemas]
        call = lark.rule(f"{either(each)} {lark.text(self.tail + self.closer)}")
        calls = lark.repeated(call, self.between + self.opener) if parallel else call
        if not self.section:
            return self.opener, calls
        return self.section[0], f"{lark.text(self.opener)} {calls} {lark.text(self.section[1])}"


@dataclass(frozen=True, kw_only=True)
class JsonList(CallFormat):
    """The calls are one JSON list after an opener. From where it stops being one, all stays content."""

    openers: tuple[str, ...]  # a grammar writes the first
    tail_pattern: re.Pattern[str] = re.compile(r"\s*")  # between the arguments and the call's last brace
    tail_grammar: str = ""
    lenient: bool = False  # whether unknown fields before the arguments are dropped

    head = '{"name": "%s", "arguments": '

    @property
    def markers(self) -> tuple[str, ...]:
        return self.openers

    def read(self, scanner: Scanner, output: Output, parameters: Schemas) -> Parser[None]:
        while opener := (yield from scanner.through(output.add_content, *self.openers)):
            yield from self.read_list(scanner, output, opener)

    def read_list(self, scanner: Scanner, output: Output, opener: str) -> Parser[None]:
        unused, separator = opener, "["
        while True:
            unused += yield from scanner.span()
            if separator == "," and (yield from scanner.take("]")):
                return
            if not (yield from scanner.take(separator)):
                break
            unused += separator + (yield from scanner.span())
            text = yield from _head(scanner, self.head, "}")
            if (head := JSON_HEAD.fullmatch(text)) and (yield from scanner.peek("{")):
                output.add_call(head["name"])
                yield from scanner.json(output.add_arguments)
                unused = yield from scanner.text_before("}")
                if not (self.tail_pattern.fullmatch(unused) and (yield from scanner.take("}"))):
                    break
            else:
                scanner.unread(text)
                parts: list[str] = []
                yield from scanner.json(parts.append)
                if not (call := _call_in_any_order(text := "".join(parts), self.lenient)):
                    unused += text
                    break
                output.add_call(*call)
            unused, separator = "", ","
        output.add_content(unused)
        yield from scanner.before(output.add_content)

    def grammar(self, lark: Lark, schemas: Schemas, parallel: bool) -> tuple[str, str]:
        each = [f"{lark.text(self.head % name)} {lark.json(schemas[name])}" for name in schemas]
        call = lark.rule(f'{either(each)}{self.tail_grammar} "}}"')
        return self.openers[0], f'"[" {lark.repeated(call, ", ") if parallel else call} "]"'


def _head(scanner: Scanner, model: str, end: str) -> Parser[str]:
    """Reads as far as the brace that would open the arguments after a head like `model`, or to `end`."""
    text = yield from scanner.text_before("{", end)
    if "{" in model and (yield from scanner.take("{")):
        text += "{" + (yield from scanner.text_before("{", end))
    return text


def _call_in_any_order(text: str, lenient: bool) -> tuple[str, str] | None:
    try:
        call = json.loads(text)
        name, arguments = call["name"], call.get("arguments", {})
        if is_tool_name(name) and (lenient or call.keys() <= {"name", "arguments", "id"}):
            return name, json.dumps(json.loads(arguments) if isinstance(arguments, str) else arguments)
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return None
