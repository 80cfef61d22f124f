"""Calls with tags around each argument. A string has no quotes, so only the tool's schema tells a type."""

import re
from dataclasses import dataclass

from samebits.cluster.assistant.lark import Lark, Schema, either
from samebits.cluster.assistant.output import Output
from samebits.cluster.assistant.scanner import Parser, Scanner
from samebits.cluster.assistant.syntax.base import CallFormat, Schemas
from samebits.cluster.assistant.syntax.literals import PYTHON_CONSTANTS, is_json, quoted, whole_literal
from samebits.cluster.assistant.syntax.schemas import (
    Property,
    properties_grammar,
    properties_of,
    property_types,
    string_choices,
    value_types,
)

_NAME = re.compile(r'[^\s"\\<>{]*')
_KEY = re.compile(r"[^<>\n]*")
_TYPE_BY_START = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null", '"': "string"}


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(CallFormat):
    """A call is `opener`, the name in its tags, each key and value in theirs, `end` and `closer`.

    One JSON object may stand for the keys and values. A grammar asks for it if tags cannot meet a schema.
    """

    opener: str
    name_tags: tuple[str, str] = ("", "")
    key_tags: tuple[str, str]
    value_tags: tuple[str, str]
    end: str = ""
    closer: str
    gap: str = ""  # what the model writes between tags; any white space is read
    padding: str = ""  # on both sides of a value, and no part of it
    python_constants: bool = False  # whether the template writes True, False and None

    @property
    def markers(self) -> tuple[str, ...]:
        tags = self.opener, *self.name_tags, *self.key_tags, *self.value_tags, self.end, self.closer
        return tuple(tag for tag in tags if len(tag) > 1)

    def read(self, scanner: Scanner, output: Output, parameters: Schemas) -> Parser[None]:
        while (yield from scanner.through(output.add_content, self.opener)):
            scanner.record()
            name = yield from self._read_name(scanner)
            text = scanner.recorded()
            if not name:
                output.add_content(self.opener + text)
                continue
            output.add_call(name)
            if (yield from scanner.peek("{")):
                yield from scanner.json(output.add_arguments)
                yield from self._read_end(scanner)
            else:
                yield from self._read_arguments(scanner, output, parameters.get(name, {}))

    def _read_name(self, scanner: Scanner) -> Parser[str | None]:
        name = yield from _between(scanner, self.name_tags, _NAME)
        yield from scanner.span()
        follows = yield from scanner.peek(self.key_tags[0], "{", *filter(None, (self.end, self.closer)))
        return name if follows else None

    def _read_arguments(self, scanner: Scanner, output: Output, parameters: Schema) -> Parser[None]:
        """The object is closed only if the call is, so that nobody runs a part of one."""
        output.add_arguments("{")
        separator = ""
        while (yield from scanner.peek(self.key_tags[0])):
            scanner.record()
            key = yield from _between(scanner, self.key_tags, _KEY)
            opened = key is not None and (yield from _tag(scanner, self.value_tags[0]))
            text = scanner.recorded()
            if key is None or not opened:
                output.add_content(text)
                return
            output.add_arguments(f"{separator}{quoted(key)}: ")
            yield from self._read_value(scanner, output, property_types(parameters, key))
            yield from scanner.span()
            separator = ", "
        if (yield from self._read_end(scanner)):
            output.add_arguments("}")

    def _read_value(self, scanner: Scanner, output: Output, types: frozenset[str]) -> Parser[None]:
        ends = self.padding + self.value_tags[1], self.value_tags[1]
        if self.padding:
            yield from scanner.take(self.padding)
        if types == {"string"}:
            output.add_arguments('"')
            if (yield from scanner.through(lambda text: output.add_arguments(quoted(text)[1:-1]), *ends)):
                output.add_arguments('"')
            return
        text = yield from scanner.text_before(*ends)
        whole = yield from scanner.take(*ends)
        output.add_arguments(self._typed(text, types) if whole else quoted(text)[:-1])

    def _typed(self, text: str, types: frozenset[str]) -> str:
        if "string" not in types:
            return whole_literal(text) or quoted(text)
        value = PYTHON_CONSTANTS.get(text, text) if self.python_constants else text
        kind = _TYPE_BY_START.get(value[:1], "number")
        fits = kind in types - {"string"} or ("integer" in types and value.lstrip("-").isdigit())
        return value if fits and value == value.strip() and is_json(value) else quoted(text)

    def _read_end(self, scanner: Scanner) -> Parser[bool]:
        """Either of the two last tags is enough."""
        ended = bool(self.end) and (yield from _tag(scanner, self.end))
        return (yield from _tag(scanner, self.closer)) or ended

    def grammar(self, lark: Lark, schemas: Schemas, parallel: bool) -> tuple[str, str]:
        before = self.name_tags[0] and self.gap + self.name_tags[0]
        each = [
            f"{lark.text(before + name + self.name_tags[1] + self.gap)} {self._arguments(lark, schema)}"
            for name, schema in schemas.items()
        ]
        call = lark.rule(f"{either(each)} {lark.text((self.end and self.end + self.gap) + self.closer)}")
        return self.opener, lark.repeated(call, self.gap + self.opener) if parallel else call

    def _arguments(self, lark: Lark, schema: Schema) -> str:
        properties = properties_of(schema)
        if properties is None or not all(self._fits_tags(each.schema) for each in properties):
            return f"{lark.json(schema)} {lark.text(self.gap)}"
        return properties_grammar(lark, properties, lambda each: self._argument(lark, each), "")

    def _fits_tags(self, schema: Schema) -> bool:
        if "string" not in value_types(schema, schema):
            return True
        choices = string_choices(schema)
        return choices is not None and not any(self.value_tags[1] in choice for choice in choices)

    def _argument(self, lark: Lark, argument: Property) -> str:
        opener, closer = self.value_tags
        head = argument.head(
            lark, self.key_tags[0], self.key_tags[1] + (opener and self.gap + opener) + self.padding
        )
        types = value_types(argument.schema, argument.schema)
        if "string" not in types:
            value = f"{lark.json(argument.schema)} {lark.text(self.padding + closer)}"
        elif choices := string_choices(argument.schema):
            texts = [*choices, "null"] if "null" in types else choices
            value = lark.any_of(*(text + self.padding + closer for text in texts))
        else:
            value = lark.until(closer)
        return f"{head} {value} {lark.text(self.gap)}"


def _tag(scanner: Scanner, tag: str) -> Parser[bool]:
    """Reads a tag after any white space. A tag that the format lacks is always there."""
    if not tag:
        return True
    yield from scanner.span()
    return bool((yield from scanner.take(tag)))


def _between(scanner: Scanner, tags: tuple[str, str], characters: re.Pattern[str]) -> Parser[str | None]:
    if not (yield from _tag(scanner, tags[0])):
        return None
    yield from scanner.span()
    word = yield from scanner.span(characters)
    return word.strip() if (yield from _tag(scanner, tags[1])) else None
