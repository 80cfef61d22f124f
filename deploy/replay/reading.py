"""Finding the answers in a line, which holds a receipt, a server's response or a batch's answer."""

from dataclasses import dataclass, field
from typing import NamedTuple

from samebits.cluster.receipts import serialization
from samebits.cluster.receipts.receipt import Receipt
from samebits.deploy.batch.json_lines import Json, Unreadable
from samebits.deploy.replay.verdicts import Verdict, damaged, unchecked

NO_RECEIPT = unchecked(
    "This answer has no receipt. Ask with `return_receipt`, or run-batch's --return-receipts."
)
# Checking one of them would vouch for the other.
_SEVERAL_FORMS = unchecked(
    "The file is damaged. This line is more than one of a receipt, a response and a batch's answer."
)


class Entry(NamedTuple):
    """One answer."""

    place: str  # such as "line 3"
    content: Receipt | Verdict
    choice: Json = {}  # noqa: RUF012  # what stands beside the receipt


@dataclass(frozen=True)
class Line:
    number: int
    entries: list[Entry]  # at least one
    record: Json = field(default_factory=dict)  # the whole line, unless that is a receipt
    response: Json = field(default_factory=dict)

    @property
    def receipts(self) -> list[Receipt]:
        return [entry.content for entry in self.entries if isinstance(entry.content, Receipt)]

    @property
    def custom_id(self) -> str | None:
        return given if isinstance(given := self.record.get("custom_id"), str) else None

    @property
    def stamp(self) -> Json:
        """What run-batch says of the answer."""
        return _object(self.record.get("samebits"))

    @property
    def settings(self) -> Json:
        return _object(self.stamp.get("settings"))

    def is_delta(self, index: int) -> bool:
        """Whether that choice is a piece of a streamed chat, and has no whole answer to check."""
        fields = self.entries[index].choice.keys()
        return self.custom_id is None and "delta" in fields and fields.isdisjoint(("text", "message"))


def read_line(number: int, found: Json | Unreadable) -> Line:
    place = f"line {number}"
    if isinstance(found, Unreadable):
        return Line(number, [Entry(place, unchecked(f"The file is damaged. {found.message}"))])
    body = _object(_object(found.get("response")).get("body"))
    if sum((serialization.FORMAT_KEY in found, "choices" in found, "choices" in body)) > 1:
        return Line(number, [Entry(place, _SEVERAL_FORMS)], found)
    if serialization.FORMAT_KEY in found:
        return Line(number, [Entry(place, _receipt(found))])
    response = found if "choices" in found else body
    if isinstance(choices := response.get("choices"), list) and choices:
        entries = [
            _of_choice(f"{place}, choice {index}" if len(choices) > 1 else place, _object(choice))
            for index, choice in enumerate(choices)
        ]
        return Line(number, entries, found, response)
    content = unchecked("It holds an error, and no answer.") if found.get("error") else _receipt(found)
    return Line(number, [Entry(place, content)], found)


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _of_choice(place: str, choice: Json) -> Entry:
    content = _receipt(given) if isinstance(given := choice.get("receipt"), dict) else NO_RECEIPT
    return Entry(place, content, {name: value for name, value in choice.items() if name != "receipt"})


def _receipt(given: Json) -> Receipt | Verdict:
    try:
        return serialization.read(given)
    except serialization.DamagedReceiptError as cause:
        return damaged(f"{cause}.")
    except serialization.UnknownVersionError as cause:
        return unknown_version(str(cause))


def unknown_version(cause: str) -> Verdict:
    return unchecked(f"Unknown version: {cause}. Replay it with a later release of samebits.")
