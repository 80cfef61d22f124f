"""What stands beside a receipt, against what the recomputed answer gives."""

from collections.abc import Iterable

from samebits.cluster.receipts.receipt import Receipt
from samebits.cluster.text.tokenizer import Tokenizer
from samebits.deploy.batch.json_lines import Json
from samebits.deploy.replay.differences import Difference, differences, shown
from samebits.deploy.replay.rendering import Asked, render
from samebits.workers.messages import Update

# In the order in which a difference is reported.
_FIELDS = (
    "token_ids",
    "text",
    "message",
    "finish_reason",
    "stop_reason",
    "logprobs",
    "prompt_token_ids",
    "prompt_logprobs",
    "sampling_mask",
)
_CHECKED_ELSEWHERE = ("index", "weight_spans")
_OF_A_TOKENIZER = (
    "text",
    "message",
    "finish_reason",
    "token",
    "tokens",
    "bytes",
    "decoded_token",
    "text_offset",
)


def closest_difference(
    choice: Json,
    header: Json,
    requests: Iterable[Asked],
    receipt: Receipt,
    update: Update,
    tokenizer: Tokenizer | None,
    *,
    whole: bool = False,
    without_text: bool = False,
) -> Difference | None:
    """None if one of `requests` gives this choice. Unless `whole`, a field may have been left out."""
    ignored = _OF_A_TOKENIZER if without_text else ()
    closest: list[Difference] = []
    for asked in requests:
        written, top = render(asked, receipt, update, tokenizer)
        pairs = [(name, choice, written) for name in _FIELDS if whole or name in choice]
        if header:
            pairs += [(name, header, top) for name in _FIELDS if name in header or (whole and name in top)]
        found = []
        for name, given, expected in pairs:
            if name not in ignored:
                each = differences(given.get(name), expected.get(name), ignored, (name,))
                found += (
                    [first] if (first := next((d for d in each if _counts(d, without_text)), None)) else []
                )
        if not found:
            return None
        closest = found if not closest or len(found) < len(closest) else closest
    return closest[0]


def _counts(difference: Difference, without_text: bool) -> bool:
    path = difference.path
    if without_text and path[1:2] == ("top_logprobs",):  # a completion lists them by their text
        return False
    # The first release gave a prompt's token no rank unless it was among the top tokens.
    return not (path[0] == "prompt_logprobs" and path[-1] == "rank" and difference.left is None)


def unknown_fields(choice: Json) -> str | None:
    """A note on what no server of this release writes."""
    known = (*_FIELDS, *_CHECKED_ELSEWHERE)
    others = sorted(name for name, value in choice.items() if name not in known and value is not None)
    return f"the fields {shown(others)} of a choice, which samebits does not write" if others else None
