"""Finding the receipts in a file. A line holds a receipt, a server's response or a batch's answer."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from samebits.cluster.receipts import serialization
from samebits.cluster.receipts.receipt import Receipt
from samebits.deploy.batch.json_lines import Json, Unreadable, read_objects
from samebits.deploy.replay.verdicts import Verdict, damaged, unchecked
from samebits.kernels import arithmetic


class Entry(NamedTuple):
    place: str  # such as "line 3"
    content: Receipt | Verdict


def read_entries(path: Path) -> Iterator[Entry]:
    for number, found in read_objects(path, "A file of receipts", "receipt"):
        place = f"line {number}"
        if isinstance(found, Unreadable):
            yield Entry(place, unchecked(f"The file is damaged. {found.message}"))
        elif choices := _choices(found):
            for index, choice in enumerate(choices):
                yield Entry(f"{place}, choice {index}" if len(choices) > 1 else place, _of_choice(choice))
        elif found.get("error") and serialization.FORMAT_KEY not in found:
            yield Entry(place, unchecked("It holds an error, and no answer."))
        else:
            yield Entry(place, _receipt(found))


def _choices(found: Json) -> list[object]:
    match found:
        case {serialization.FORMAT_KEY: _}:
            return []
        case {"choices": list(choices)} | {"response": {"body": {"choices": list(choices)}}}:
            return choices
    return []


def _of_choice(choice: object) -> Receipt | Verdict:
    match choice:
        case {"receipt": dict(receipt)}:
            return _receipt(receipt)
    return unchecked(
        "This answer has no receipt. Ask with `return_receipt`, or run-batch's --return-receipts."
    )


def _receipt(given: Json) -> Receipt | Verdict:
    try:
        receipt = serialization.read(given)
    except serialization.DamagedReceiptError as cause:
        return damaged(f"{cause}.")
    except serialization.UnknownVersionError as cause:
        return _unknown_version(str(cause))
    if receipt.arithmetic != arithmetic.VERSION:
        return _unknown_version(
            f"it needs arithmetic {receipt.arithmetic}, and this release has arithmetic {arithmetic.VERSION}"
        )
    return receipt


def _unknown_version(cause: str) -> Verdict:
    return unchecked(f"Unknown version: {cause}. Replay it with a later release of samebits.")
