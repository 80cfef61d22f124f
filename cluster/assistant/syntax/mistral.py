"""Mistral's calls: `[TOOL_CALLS]` before one JSON list or, in newer models, before each `name[ARGS]{...}`."""

import re

from samebits.cluster.assistant.lark import Lark, either
from samebits.cluster.assistant.output import Output
from samebits.cluster.assistant.scanner import Parser, Scanner
from samebits.cluster.assistant.syntax.base import CallFormat, Schemas
from samebits.cluster.assistant.syntax.json_calls import JsonList

_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_LENGTH = 9  # Mistral's templates refuse any other
_ID = f"/[A-Za-z0-9]{{{_ID_LENGTH}}}/"
_HEAD = re.compile(r'(?P<name>[^\s"\\<{\[]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*')
_LIST = JsonList(
    openers=(_CALLS,),
    tail_pattern=re.compile(r'\s*(?:,\s*"id"\s*:\s*"[^"]*"\s*)?'),
    tail_grammar=rf' (", \"id\": \"" {_ID} "\"")?',
)


class MistralCalls(CallFormat):
    @property
    def markers(self) -> tuple[str, ...]:
        return _CALLS, _CALL_ID, _ARGS

    def read(self, scanner: Scanner, output: Output, parameters: Schemas) -> Parser[None]:
        while (yield from scanner.through(output.add_content, _CALLS)):
            opener = _CALLS + (yield from scanner.span())
            if (yield from scanner.peek("[")):
                yield from _LIST.read_list(scanner, output, opener)
                continue
            text = yield from scanner.text_before("{", _CALLS)
            if (head := _HEAD.fullmatch(text)) and (yield from scanner.peek("{")):
                output.add_call(head["name"])
                yield from scanner.json(output.add_arguments)
            else:
                output.add_content(opener + text)

    def grammar(self, lark: Lark, schemas: Schemas, parallel: bool) -> tuple[str, str]:
        """It allows both forms, so each model writes the one that it learned."""
        _, listed = _LIST.grammar(lark, schemas, parallel)
        after_name = f"({lark.text(_CALL_ID)} {_ID})? {lark.text(_ARGS)}"
        each = [f"{lark.text(name)} {after_name} {lark.json(schemas[name])}" for name in schemas]
        call = lark.rule(either(each))
        return _CALLS, either([f'" "? {listed}', lark.repeated(call, _CALLS) if parallel else call])

    def call_id(self, digest: str) -> str:
        return digest[:_ID_LENGTH]
