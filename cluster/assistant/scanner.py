"""Text that arrives in pieces, read as if it were whole.

A parser is a generator that calls these methods with `yield from`. Each waits until more text cannot change
its result, so a parser never learns where the text was cut. None looks at a character more than a few times.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

_Result = TypeVar("_Result")
Parser = Generator[None, None, _Result]
Sink = Callable[[str], None]

_SPACES = re.compile(r"\s*")


class Scanner:
    """Among the markers of one call, none may start another."""

    def __init__(self) -> None:
        self._text, self._position, self._ended = "", 0, False
        self._recorded: list[str] | None = None

    def feed(self, piece: str, last: bool) -> None:
        self._text, self._position, self._ended = self._text[self._position :] + piece, 0, last

    def unread(self, text: str) -> None:
        self._text, self._position = text + self._text[self._position :], 0

    def record(self) -> None:
        self._recorded = []

    def recorded(self) -> str:
        """Ends the recording, and returns all that was read since it began."""
        parts, self._recorded = self._recorded, None
        return "".join(parts or ())

    def peek(self, *markers: str) -> Parser[str]:
        """The marker that comes next, which stays unread. Empty if there is none."""
        while True:
            found = _pattern(markers, self._ended).match(self._text, self._position)
            if found and found[0] in markers:
                return found[0]
            if self._ended or (not found and self._position < len(self._text)):
                return ""
            yield

    def take(self, *markers: str) -> Parser[str]:
        """Reads the marker that comes next, if there is one."""
        marker = yield from self.peek(*markers)
        return self._advance(self._position + len(marker))

    def before(self, sink: Sink, *markers: str) -> Parser[str]:
        """Gives `sink` the text before the next marker. Returns that, unread, or nothing at the end."""
        while True:
            found = _pattern(markers, self._ended).search(self._text, self._position)
            if text := self._advance(found.start() if found else len(self._text)):
                sink(text)
            if found and found[0] in markers:
                return found[0]
            if self._ended:
                return ""
            yield

    def through(self, sink: Sink, *markers: str) -> Parser[str]:
        """As `before`, but it reads the marker too."""
        marker = yield from self.before(sink, *markers)
        return self._advance(self._position + len(marker))

    def text_before(self, *markers: str) -> Parser[str]:
        parts: list[str] = []
        yield from self.before(parts.append, *markers)
        return "".join(parts)

    def span(self, characters: re.Pattern[str] = _SPACES) -> Parser[str]:
        """Reads a run of characters. The pattern is one class of them, and a star."""
        parts = []
        while True:
            found = characters.match(self._text, self._position)
            parts.append(self._advance(found.end() if found else self._position))
            if self._ended or self._position < len(self._text):
                return "".join(parts)
            yield

    def json(self, sink: Sink) -> Parser[None]:
        """Gives `sink` the object or list that comes next. It only counts brackets."""
        depth, quoted, escaped = 0, False, False
        while True:
            for position in range(self._position, len(self._text)):
                character = self._text[position]
                if escaped:
                    escaped = False
                elif quoted:
                    escaped, quoted = character == "\\", character != '"'
                elif character == '"':
                    quoted = True
                elif character in "<`":  # the model left a bracket open
                    return sink(self._advance(position))
                else:
                    depth += (character in "{[") - (character in "}]")
                    if not depth:
                        return sink(self._advance(position + 1))
            sink(self._advance(len(self._text)))
            if self._ended:
                return None
            yield

    def _advance(self, end: int) -> str:
        text, self._position = self._text[self._position : end], end
        if self._recorded is not None:
            self._recorded.append(text)
        return text


@cache
def _pattern(markers: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Finds a marker or, while more text may come, the start of one at the end."""
    starts = () if ended else {marker[:size] for marker in markers for size in range(1, len(marker))}
    choices = [*map(re.escape, markers), *(re.escape(start) + r"\Z" for start in starts)]
    return re.compile("|".join(choices) or "(?!)")
