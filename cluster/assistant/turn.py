"""What one turn may consist of, and the grammar that holds a model to it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from samebits.cluster.assistant.formats import HARMONY, REASONING_PARSERS, THINK_TAGS
from samebits.cluster.assistant.lark import Lark, Part
from samebits.cluster.assistant.syntax.base import Thinking, ToolUse, TurnFormat
from samebits.cluster.assistant.syntax.harmony import HARMONY_CALLS


@dataclass(frozen=True)
class Turn:
    thinking: Thinking = "never"
    tools: ToolUse | None = None
    form: TurnFormat = THINK_TAGS

    @property
    def markers(self) -> tuple[str, ...]:
        return *self.form.markers(self.thinking), *(self.tools.form.markers if self.tools else ())

    def grammar(self, content: Part | None, marker_ids: Mapping[str, int]) -> str | None:
        """`content` binds what follows the reasoning. A marker with no token of its own is spelled out."""
        tools = self.tools
        if content is None and not (tools and (tools.required or tools.strict)):
            return None
        lark = Lark(self.markers, marker_ids)
        return lark.finish(self.form.grammar(lark, self.thinking, tools, content))


def turn_after(prompt: str, tools: ToolUse | None, reasoning_parser: str | None, parser: str | None) -> Turn:
    """`parser` is that of tool calls. Harmony is the form of a whole turn, so either name selects it."""
    form = REASONING_PARSERS[reasoning_parser] if reasoning_parser else None
    if form is HARMONY or parser == "openai":
        form, tools = HARMONY, tools and replace(tools, form=HARMONY_CALLS)
    return Turn(form.thinking_after(prompt), tools, form) if form else Turn("never", tools)
