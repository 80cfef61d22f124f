"""Gemma 4's calls: `call:name{key:value}`, with bare keys and with strings between two quote tokens."""

import re

from samebits.cluster.assistant.lark import Lark, Schema, either
from samebits.cluster.assistant.output import Output
from samebits.cluster.assistant.scanner import Parser, Scanner
from samebits.cluster.assistant.syntax.base import TOOL_NAME, CallFormat, Schemas
from samebits.cluster.assistant.syntax.literals import GEMMA_QUOTE, whole_literal
from samebits.cluster.assistant.syntax.schemas import (
    Property,
    has_only,
    properties_grammar,
    properties_of,
    standalone,
    string_choices,
    value_types,
)

_OPENER, _CLOSER = "<|tool_call>", "<tool_call|>"
_HEAD = re.compile(rf"\s*call:({TOOL_NAME})\s*(?=\{{)")


class GemmaCalls(CallFormat):
    @property
    def markers(self) -> tuple[str, ...]:
        return _OPENER, _CLOSER, GEMMA_QUOTE

    def read(self, scanner: Scanner, output: Output, parameters: Schemas) -> Parser[None]:
        while (yield from scanner.through(output.add_content, _OPENER)):
            parts: list[str] = []
            while (yield from scanner.before(parts.append, GEMMA_QUOTE, _CLOSER, _OPENER)) == GEMMA_QUOTE:
                parts.append((yield from scanner.take(GEMMA_QUOTE)))
                parts.append((yield from scanner.text_before(GEMMA_QUOTE)))
                parts.append((yield from scanner.take(GEMMA_QUOTE)))
            text, closer = "".join(parts), (yield from scanner.take(_CLOSER))
            if (head := _HEAD.match(text)) and (arguments := whole_literal(text[head.end() :])):
                output.add_call(head[1], arguments)
            else:
                output.add_content(_OPENER + text + closer)

    def grammar(self, lark: Lark, schemas: Schemas, parallel: bool) -> tuple[str, str]:
        each = [f"{lark.text('call:' + name)} {_value(lark, schema)}" for name, schema in schemas.items()]
        call = lark.rule(f"{either(each)} {lark.text(_CLOSER)}")
        return _OPENER, lark.repeated(call, _OPENER) if parallel else call


def _value(lark: Lark, schema: Schema) -> str:
    """In Gemma's own notation where that can meet the schema, and otherwise as JSON, which is read too."""

    def written(each: Property) -> str:
        return f"{each.head(lark, '', ':')} {_value(lark, each.schema)}"

    kind, items = schema.get("type"), schema.get("items")
    if kind == "object" and (properties := properties_of(schema)) is not None:
        properties.sort(key=lambda each: (each.key or "").lower())  # as its template does
        return f'"{{" {properties_grammar(lark, properties, written, ",")} "}}"'
    if kind == "array" and isinstance(items, dict) and has_only(schema, "type", "items"):
        item = lark.rule(_value(lark, standalone(items, schema)))
        return f'"[" ({lark.repeated(item, ",")})? "]"'
    choices = string_choices(schema)
    if choices is None or any(GEMMA_QUOTE in choice for choice in choices):
        return lark.json(schema)
    rest = lark.any_of(*(choice + GEMMA_QUOTE for choice in choices)) if choices else lark.until(GEMMA_QUOTE)
    string = f"{lark.text(GEMMA_QUOTE)} {rest}"
    return string if value_types(schema, schema) == {"string"} else either([string, lark.json(schema)])
