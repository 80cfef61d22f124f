"""What a parser has found in a turn, and has not yet given out."""

from dataclasses import dataclass

from samebits.cluster.assistant.scanner import Sink


@dataclass(slots=True)
class CallPiece:
    index: int
    name: str | None  # in a call's first piece alone
    arguments: str
    id: str | None = None  # beside the name, if the model's own must be kept


class Trimmer:
    """Holds back the blank characters at a text's end until something else follows them."""

    def __init__(self, sink: Sink, blanks: str | None = None) -> None:
        self._sink, self._blanks = sink, blanks
        self._held: list[str] = []

    def add(self, text: str) -> None:
        if words := text.rstrip(self._blanks):
            self.flush()
            self._sink(words)
        if len(words) < len(text):
            self._held.append(text[len(words) :])

    def flush(self) -> None:
        if self._held:
            self._sink("".join(self._held))
            self._held.clear()


class Output:
    def __init__(self, may_call: bool) -> None:
        self.calls = 0
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._pieces: list[tuple[CallPiece, list[str]]] = []
        self._trimmer = Trimmer(self._content.append)  # white space is dropped if only calls follow it
        self.add_reasoning: Sink = self._reasoning.append
        self.add_content: Sink = self._trimmer.add if may_call else self._content.append

    def add_call(self, name: str, arguments: str = "", call_id: str | None = None) -> None:
        self._pieces.append((CallPiece(self.calls, name, "", call_id), [arguments]))
        self.calls += 1

    def add_arguments(self, text: str) -> None:
        if self._pieces:
            self._pieces[-1][1].append(text)
        elif text:
            self._pieces.append((CallPiece(self.calls - 1, None, ""), [text]))

    def take(self, last: bool) -> tuple[str, str, list[CallPiece]]:
        if last and not self.calls:
            self._trimmer.flush()
        for piece, arguments in self._pieces:
            piece.arguments = "".join(arguments)
        taken = "".join(self._reasoning), "".join(self._content), [piece for piece, _ in self._pieces]
        self._reasoning.clear()
        self._content.clear()
        self._pieces.clear()
        return taken
