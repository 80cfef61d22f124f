"""Guessing how a sequence goes on, by what followed an earlier copy of its last tokens."""

import sys
from itertools import cycle, islice

from samebits.workers.config import Speculation


class NgramDrafter:
    """Keeps the tokens as a string, one character each, so that a guess costs one `rfind` over them."""

    __slots__ = ("_speculation", "_text")

    def __init__(self, speculation: Speculation) -> None:
        self._speculation = speculation
        self._text = ""

    def guess(self, tokens: list[int]) -> list[int]:
        """What followed the latest of the longest matches. `tokens` may only have grown since last time."""
        count, shortest, longest = self._speculation
        # Ids beyond Unicode share a character, which at worst spoils a guess.
        text = self._text = self._text + "".join([chr(t % sys.maxunicode) for t in tokens[len(self._text) :]])
        end, found = len(text) - 1, False
        for length in range(shortest, longest + 1):
            # A longer match is also a shorter one, so it cannot end later.
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end, found = start + length, True
        # A match near the end means that the text is going round in a loop.
        return list(islice(cycle(tokens[end : end + count]), count)) if found else []
