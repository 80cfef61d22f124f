"""Splitting a turn's text as it arrives. How the text was cut into pieces never changes the result."""

from samebits.cluster.assistant.output import CallPiece, Output
from samebits.cluster.assistant.scanner import Scanner
from samebits.cluster.assistant.turn import Turn

_FED_AT_ONCE = 4096  # characters; unreading copies what the scanner holds


class TurnReader:
    def __init__(self, turn: Turn) -> None:
        self._scanner, self._output = Scanner(), Output(may_call=turn.tools is not None)
        self._parser = turn.form.read(self._scanner, self._output, turn.thinking, turn.tools)
        self._parallel = turn.tools is None or turn.tools.parallel

    @property
    def calls(self) -> int:
        return self._output.calls

    def add(self, piece: str, last: bool) -> tuple[str, str, list[CallPiece]]:
        """Returns new reasoning, new content, and at most one piece of each call."""
        for start in range(0, len(piece) or 1, _FED_AT_ONCE):
            end = start + _FED_AT_ONCE
            self._scanner.feed(piece[start:end], last and end >= len(piece))
            next(self._parser, None)
        reasoning, content, calls = self._output.take(last)
        return reasoning, content, calls if self._parallel else [call for call in calls if call.index == 0]
