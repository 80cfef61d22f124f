"""Turns that may start with reasoning between two markers."""

import re
from dataclasses import dataclass

from samebits.cluster.assistant.lark import Lark, Part
from samebits.cluster.assistant.output import Output, Trimmer
from samebits.cluster.assistant.scanner import Parser, Scanner
from samebits.cluster.assistant.syntax.base import Thinking, ToolUse, TurnFormat

_NEWLINES = re.compile(r"\n*")


@dataclass(frozen=True, kw_only=True)
class MarkedReasoning(TurnFormat):
    """The newlines that only set the markers apart are dropped."""

    openers: tuple[str, ...]
    label: str = ""  # a word after the opener, which is no part of the reasoning
    closers: tuple[str, ...]
    # The white space that a grammar lets the model write before the opener and after the closer.
    before: str = ""
    after: str = ""

    def thinking_after(self, prompt: str) -> Thinking:
        end = prompt.rstrip()
        if end.removesuffix(self.label).endswith(self.openers):
            return "begun"
        return "never" if end.endswith(self.closers) else "maybe"

    def markers(self, thinking: Thinking) -> tuple[str, ...]:
        return () if thinking == "never" else (*self.openers, *self.closers)

    def read(
        self, scanner: Scanner, output: Output, thinking: Thinking, tools: ToolUse | None
    ) -> Parser[None]:
        if thinking != "never":
            yield from self._read_reasoning(scanner, output, thinking == "begun")
        if tools:
            yield from tools.form.read(scanner, output, tools.parameters)
        else:
            yield from scanner.before(output.add_content)

    def _read_reasoning(self, scanner: Scanner, output: Output, begun: bool) -> Parser[None]:
        space = yield from scanner.span()
        if not (yield from scanner.take(*self.openers)):
            scanner.unread(space)
            if not begun:
                return
        elif self.label:
            yield from scanner.take(self.label)
        yield from scanner.span(_NEWLINES)
        yield from scanner.through(Trimmer(output.add_reasoning, "\n").add, *self.closers)
        yield from scanner.span(_NEWLINES)

    def grammar(self, lark: Lark, thinking: Thinking, tools: ToolUse | None, content: Part | None) -> str:
        answer = _answer(lark, tools, content)
        if thinking == "never":
            return answer
        start = f"{lark.until(*self.closers)} {lark.optional(self.after)}"
        if thinking == "maybe":
            opener = lark.any_of(*(opener + self.label for opener in self.openers))
            start = f"({lark.optional(self.before)}{opener} {start})?"
        return f"{start} ({answer})"


def _answer(lark: Lark, tools: ToolUse | None, content: Part | None) -> str:
    if tools is None:
        return lark.part(content or {})
    opener, calls = tools.form.grammar(lark, tools.schemas, tools.parallel)
    if tools.required:
        return f"{lark.text(opener)} {calls}"
    if content is not None:
        return f"{lark.part(content)} | {lark.text(opener)} {calls}"
    return tools.form.text_or_calls(lark, opener, calls)
