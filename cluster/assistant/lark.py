"""Writing grammars in llguidance's Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

Part = dict[str, Any]  # one entry of llguidance's list of grammars
Schema = Mapping[str, Any]

# With free whitespace, a weak model can write nothing else until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def schema_part(schema: Schema) -> Part:
    own = schema.get("x-guidance", {})  # llguidance's options; it refuses any that are malformed
    return {"json_schema": {**schema, "x-guidance": {**_SPACING, **own} if isinstance(own, Mapping) else own}}


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


class Lark:
    """Collects definitions. Each method returns an expression."""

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

    def optional(self, text: str) -> str:
        return f"{self.text(text)}?" if text else ""

    def any_of(self, *texts: str) -> str:
        return either(map(self.text, texts)) if len(texts) > 1 else self.text(texts[0])

    def without(self, marker: str) -> str:
        name = f"FREE_{len(self._lines)}"
        self._lines.append(f"{name}: ANY & ~(ANY {json.dumps(marker, ensure_ascii=False)} ANY)")
        return name

    def until(self, *markers: str) -> str:
        """Any text, through the first marker. Only a lone marker may be a token."""
        if markers[0] in self._ids:
            return f"{self.without(markers[0])} {self.text(markers[0])}"
        return self.rule(f"ANY {self.any_of(*markers)}", "[lazy]")

    def repeated(self, expression: str, between: str) -> str:
        """Once or more."""
        return f"{expression} ({self.text(between)} {expression})*"

    def rule(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{options}: {expression}")
        return name

    def part(self, part: Part) -> str:
        name = f"part_{len(self._parts)}"
        self._parts.append(part | {"name": name})
        return f"@{name}"

    def json(self, schema: Schema) -> str:
        return self.part(schema_part(schema))

    def finish(self, start: str) -> str:
        source = "\n".join([f"start: {start}", "ANY: /(?s:.*)/", *self._lines])
        return json.dumps({"grammars": [{"lark_grammar": source}, *self._parts]})
