"""What one turn may consist of, and the grammar that holds a model to it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from samebits.cluster.assistant.formats import END_THINK, THINK
from samebits.cluster.assistant.tools import ToolUse

Part = dict[str, Any]  # one entry of llguidance's list of grammars
Thinking = Literal["never", "maybe", "begun"]

# With free whitespace, a weak model can write nothing else until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def schema_part(schema: Mapping[str, Any]) -> Part:
    own = schema.get("x-guidance", {})  # llguidance's options; it refuses any that are malformed
    return {"json_schema": {**schema, "x-guidance": {**_SPACING, **own} if isinstance(own, Mapping) else own}}


def thinking_after(prompt: str) -> Thinking:
    """A template opens the reasoning, closes it to turn it off, or leaves it to the model."""
    end = prompt.rstrip()
    return "begun" if end.endswith(THINK) else "never" if end.endswith(END_THINK) else "maybe"


@dataclass(frozen=True)
class Turn:
    thinking: Thinking = "never"
    tools: ToolUse | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        calls = self.tools.form.markers if self.tools else ()
        return calls if self.thinking == "never" else (THINK, END_THINK, *calls)

    def grammar(self, content: Part | None, marker_ids: Mapping[str, int]) -> str | None:
        """`content` binds what follows the reasoning. A marker with no token of its own is spelled out."""
        tools = self.tools
        if content is None and not (tools and (tools.required or tools.strict)):
            return None
        lark = _Lark(self.markers, marker_ids)
        if tools is None:
            answer = lark.part(content or {})
        else:
            opener, calls = _calls(tools, lark)
            if tools.required:
                answer = f"{lark.text(opener)} {calls}"
            elif content is not None:
                answer = f"{lark.part(content)} | {lark.text(opener)} {calls}"
            else:
                answer = f"{lark.without(opener)} | {lark.until(opener)} {calls}"
        if self.thinking != "never":
            thought = f'{lark.until(END_THINK)} "\\n\\n"?'
            start = thought if self.thinking == "begun" else f"({lark.text(THINK)} {thought})?"
            answer = f"{start} ({answer})"
        return lark.finish(answer)


def _calls(tools: ToolUse, lark: "_Lark") -> tuple[str, str]:
    """The marker that starts the calls, and an expression for all that follows it."""
    form = tools.form
    each = [
        f"{lark.text(form.head % name)} {lark.part(schema_part(schema))}"
        for name, schema in tools.schemas.items()
    ]
    call = lark.rule(f"({' | '.join(each)}) {lark.text(form.tail + form.closer)}")
    between = form.between if form.list_openers else form.between + form.opener
    calls = f"{call} ({lark.text(between)} {call})*" if tools.parallel else call
    if form.list_openers:
        return form.opener, f'"[" {calls} "]"'
    if not form.section:
        return form.opener, calls
    return form.section[0], f"{lark.text(form.opener)} {calls} {lark.text(form.section[1])}"


class _Lark:
    """Collects definitions in llguidance's Lark. Each method returns an expression."""

    def __init__(self, markers: tuple[str, ...], marker_ids: Mapping[str, int]) -> None:
        self._ids = {marker: marker_ids[marker] for marker in markers if marker in marker_ids}
        self._lines: list[str] = []
        self._parts: list[Part] = []

    def text(self, text: str) -> str:
        pieces = re.split(f"({'|'.join(map(re.escape, self._ids))})", text) if self._ids else [text]
        return " ".join(
            f"<[{self._ids[piece]}]>" if piece in self._ids else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
            if piece
        )

    def without(self, marker: str) -> str:
        name = f"FREE_{len(self._lines)}"
        self._lines.append(f"{name}: ANY & ~(ANY {json.dumps(marker, ensure_ascii=False)} ANY)")
        return name

    def until(self, marker: str) -> str:
        if marker in self._ids:
            return f"{self.without(marker)} {self.text(marker)}"
        return self.rule(f"ANY {self.text(marker)}", "[lazy]")

    def rule(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{options}: {expression}")
        return name

    def part(self, part: Part) -> str:
        name = f"part_{len(self._parts)}"
        self._parts.append(part | {"name": name})
        return f"@{name}"

    def finish(self, start: str) -> str:
        source = "\n".join([f"start: {start}", "ANY: /(?s:.*)/", *self._lines])
        return json.dumps({"grammars": [{"lark_grammar": source}, *self._parts]})
