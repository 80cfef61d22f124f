"""Splitting a turn's text as it arrives. How the text was cut into pieces never changes the result."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from samebits.cluster.assistant.formats import END_THINK, THINK, TOOL_NAME, CallFormat


def _cut(text: str, markers: Sequence[str], last: bool) -> tuple[str, str | None, str]:
    """What precedes the first marker, the marker, and the rest. Without one, the rest may yet become one."""
    if "<" not in text:  # every marker starts with its only "<"
        return text, None, ""
    if found := [(start, marker) for marker in markers if (start := text.find(marker)) >= 0]:
        start, marker = min(found)
        return text[:start], marker, text[start + len(marker) :]
    start = text.rindex("<")
    if not last and any(marker.startswith(text[start:]) for marker in markers):
        return text[:start], None, text[start:]
    return text, None, ""


class ReasoningReader:
    """The newlines that only set the markers apart are dropped."""

    def __init__(self, begun: bool) -> None:
        self._begun = begun
        self._held = ""
        self._fresh = True  # nothing has been given out since the last marker
        self._read: Callable[[str, bool], tuple[str, str]] = self._opening

    def add(self, piece: str, last: bool) -> tuple[str, str]:
        """Returns new reasoning, and new text that follows it."""
        text, self._held = self._held + piece, ""
        return self._read(text, last)

    def _opening(self, text: str, last: bool) -> tuple[str, str]:
        start = text.lstrip()
        if start.startswith(THINK):
            text, self._read = start.removeprefix(THINK), self._thinking
        elif THINK.startswith(start) and not last:
            self._held = text
            return "", ""
        elif self._begun:
            self._read = self._thinking
        else:
            self._read, self._fresh = self._answering, False
        return self._read(text, last)

    def _thinking(self, text: str, last: bool) -> tuple[str, str]:
        before, marker, rest = _cut(self._trimmed(text), (END_THINK,), last)
        thought = before.rstrip("\n")
        if marker:
            self._read, self._fresh = self._answering, True
            return thought, self._trimmed(rest)
        self._held = before[len(thought) :] + rest
        return thought, ""

    def _answering(self, text: str, _: bool) -> tuple[str, str]:
        return "", self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._fresh:
            text = text.lstrip("\n")
            self._fresh = not text
        return text


@dataclass(slots=True)
class CallPiece:
    index: int
    name: str | None  # in a call's first piece alone
    arguments: str


class CallReader:
    """Arguments are given out as they are written. What cannot be read as a call stays content."""

    def __init__(self, form: CallFormat, parallel: bool = True) -> None:
        self._form = form
        self._parallel = parallel
        self.calls = 0
        self._held = ""
        self._space = ""  # dropped if only calls follow it
        self._content = ""
        self._pieces: list[CallPiece] = []
        self._depth, self._quoted, self._escaped = 0, False, False
        # Each state takes from `_held`, and returns whether another state has taken over.
        self._read: Callable[[bool], bool] = self._text

    def add(self, piece: str, last: bool) -> tuple[str, list[CallPiece]]:
        """Returns new content, and at most one piece of each call."""
        self._held += piece
        while self._read(last):
            pass
        content = self._content + self._space if last and not self.calls else self._content
        pieces = [piece for piece in self._pieces if self._parallel or piece.index == 0]
        self._content, self._pieces = "", []
        return content, pieces

    def _text(self, last: bool) -> bool:
        before, marker, self._held = _cut(self._held, (self._form.opener, *self._form.section), last)
        self._say(before)
        if marker == self._form.opener:
            self._read = self._head
        return marker is not None

    def _head(self, last: bool) -> bool:
        if head := self._form.head_pattern.match(self._held):
            self._begin(head[1], "")
            self._held, self._depth, self._read = self._held[head.end() :], 0, self._arguments
            return True
        inside, closer, rest = self._held.partition(self._form.closer)
        if not (closer or last):
            return False
        if call := _call_in_any_order(inside):
            self._begin(*call)
        else:
            self._say(self._form.opener + inside + closer)
        self._held, self._read = rest, self._text
        return True

    def _arguments(self, _: bool) -> bool:
        end = self._end_of_arguments(self._held)
        arguments = self._held[:end]
        self._held = self._held[len(arguments) :]
        if self._pieces:
            self._pieces[-1].arguments += arguments
        elif arguments:
            self._pieces.append(CallPiece(self.calls - 1, None, arguments))
        if end is not None:
            self._read = self._tail
        return end is not None

    def _end_of_arguments(self, text: str) -> int | None:
        for position, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._quoted:
                self._escaped, self._quoted = character == "\\", character != '"'
            elif character == '"':
                self._quoted = True
            elif character in "<`":  # the model left a bracket open
                return position
            else:
                self._depth += (character in "{[") - (character in "}]")
                if not self._depth:
                    return position + 1
        return None

    def _tail(self, last: bool) -> bool:
        _, marker, rest = _cut(self._held, (self._form.closer, self._form.opener), last)
        if marker:
            self._held, self._read = rest, self._text if marker == self._form.closer else self._head
        elif last:  # the call was never closed, and text may follow it
            rest = self._held.lstrip(self._form.tail + " \n")
            self._held, self._read = "" if self._form.closer.startswith(rest) else rest, self._text
        return marker is not None or last

    def _begin(self, name: str, arguments: str) -> None:
        self._pieces.append(CallPiece(self.calls, name, arguments))
        self.calls += 1

    def _say(self, text: str) -> None:
        if words := text.rstrip():
            self._content, self._space = self._content + self._space + words, ""
        self._space += text[len(words) :]


class _ListReader(CallReader):
    """For calls that are one JSON list. From where it stops being a list of calls, it stays content."""

    def _text(self, last: bool) -> bool:
        before, marker, self._held = _cut(self._held, self._form.list_openers, last)
        self._say(before)
        if marker:
            self._unused_marker, self._read = marker, self._head
        return marker is not None

    def _head(self, last: bool) -> bool:
        first = bool(self._unused_marker)
        if not first and (end := re.match(r"\s*\]", self._held)):
            self._held, self._read = self._held[end.end() :], self._text
            return True
        if start := re.match(r"\s*\[\s*" if first else r"\s*,\s*", self._held):
            item = self._held[start.end() :]
            if head := self._form.head_pattern.match(item):
                self._begin(head[1], "")
                self._held, self._depth, self._read = item[head.end() :], 0, self._arguments
                return True
            if call := _call_in_any_order(whole := _leading_json(item)):
                self._begin(*call)
                self._held = item[len(whole) :]
                return True
        return self._give_up(last)

    def _tail(self, last: bool) -> bool:
        if end := re.match(r"\s*\}", self._held):
            self._held, self._read = self._held[end.end() :], self._head
            return True
        return self._give_up(last)

    def _begin(self, name: str, arguments: str) -> None:
        self._unused_marker = ""
        super()._begin(name, arguments)

    def _give_up(self, last: bool) -> bool:
        if last:
            self._say(self._unused_marker + self._held)
            self._unused_marker = self._held = ""
        return False


def call_reader(form: CallFormat, parallel: bool = True) -> CallReader:
    return (_ListReader if form.list_openers else CallReader)(form, parallel)


def _leading_json(text: str) -> str:
    """Empty unless the text starts with a whole value."""
    try:
        return text[: json.JSONDecoder().raw_decode(text)[1]]
    except (ValueError, RecursionError):
        return ""


def _call_in_any_order(text: str) -> tuple[str, str] | None:
    try:
        call = json.loads(text)
        name, arguments = call["name"], call.get("arguments", {})
        if re.fullmatch(TOOL_NAME, name) and name.isprintable():
            return name, json.dumps(json.loads(arguments) if isinstance(arguments, str) else arguments)
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return None
