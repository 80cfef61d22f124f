"""Calls as Python writes them, `name(key=value)`, with literals for values."""

import re
from dataclasses import dataclass

from samebits.cluster.assistant.lark import Lark, Schema, either
from samebits.cluster.assistant.output import Output
from samebits.cluster.assistant.scanner import Parser, Scanner
from samebits.cluster.assistant.syntax.base import CallFormat, Schemas
from samebits.cluster.assistant.syntax.literals import read_literal
from samebits.cluster.assistant.syntax.schemas import Property, properties_grammar, properties_of

_NAME = re.compile(r'[^][\s"\\<{(),]*')
_HEAD = re.compile(r'[\s,]*([^][\s"\\<{(),]+)(\(\*\*(?=\{)|(?=\())')


@dataclass(frozen=True, kw_only=True)
class PythonicCalls(CallFormat):
    """All the calls are between `opener` and `closer`. They are given out together, if all can be read."""

    opener: str
    between: str  # two calls
    closer: str

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer

    def read(self, scanner: Scanner, output: Output, parameters: Schemas) -> Parser[None]:
        while (yield from scanner.through(output.add_content, self.opener)):
            text = yield from scanner.text_before(self.closer)
            closer = yield from scanner.take(self.closer)
            calls, end = _leading_calls(text)
            if calls and not text[end:].strip():
                for call in calls:
                    output.add_call(*call)
            else:
                output.add_content(self.opener + text + closer)

    def grammar(self, lark: Lark, schemas: Schemas, parallel: bool) -> tuple[str, str]:
        each = [f'{lark.text(name + "(")} {_arguments(lark, schemas[name])} ")"' for name in schemas]
        call = lark.rule(either(each))
        calls = lark.repeated(call, self.between) if parallel else call
        return self.opener, f"{calls} {lark.text(self.closer)}"


@dataclass(frozen=True, kw_only=True)
class PythonicList(PythonicCalls):
    """The calls are a list. A bracket is too common to be a marker, so the list must start the answer."""

    opener: str = "["
    between: str = ", "
    closer: str = "]"

    def read(self, scanner: Scanner, output: Output, parameters: Schemas) -> Parser[None]:
        start = (yield from scanner.span()) + (yield from scanner.take(self.opener))
        text = ""
        if start.endswith(self.opener):
            text = (yield from scanner.span()) + (yield from scanner.span(_NAME))
            if (yield from scanner.peek("(")):
                text += yield from scanner.text_before()
        calls, end = _leading_calls(text)
        if calls and (rest := text[end:].lstrip(", \n")).startswith(self.closer):
            for call in calls:
                output.add_call(*call)
            start, text = "", rest.removeprefix(self.closer)
        output.add_content(start + text)
        yield from scanner.before(output.add_content)

    def text_or_calls(self, lark: Lark, opener: str, calls: str) -> str:
        return rf"/(?s:\s*([^\[\s].*)?)/ | {lark.text(opener)} {calls}"


def _leading_calls(text: str) -> tuple[list[tuple[str, str]], int]:
    """The name and the arguments of each call that the text starts with, and where the last one ends."""
    calls, end = [], 0
    while (head := _HEAD.match(text, end)) and (literal := read_literal(text, head.end(), not head[2])):
        arguments, after = literal[0], literal[1] + bool(head[2])
        if text[after - 1 : after] != ")":
            break
        calls.append((head[1], arguments))
        end = after
    return calls, end


def _arguments(lark: Lark, schema: Schema) -> str:
    """Where keywords cannot meet the schema, they are `**` and a JSON object."""

    def written(each: Property) -> str:
        return f"{each.head(lark, '', '=')} {lark.json(each.schema)}"

    if (properties := properties_of(schema)) is None:
        return f'"**" {lark.json(schema)}'
    return properties_grammar(lark, properties, written, ", ")
