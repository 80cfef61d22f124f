"""Token ids to text, a token at a time."""

import codecs
from array import array
from collections.abc import Set

from samebits.cluster.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of a character until the character is whole."""

    def __init__(self, tokenizer: Tokenizer, skipped: Set[int] = frozenset()) -> None:
        self._token_bytes = tokenizer.token_bytes
        self.skipped = skipped
        self._held = b""
        self._length = 0
        self.offsets = array("I")  # where each token starts in the text

    def add(self, token_id: int, silent: bool = False) -> str:
        self.offsets.append(self._length)
        if silent or token_id in self.skipped:
            return ""
        raw = self._held + self._token_bytes(token_id)
        text, used = codecs.utf_8_decode(raw, "replace")
        self._held = raw[used:]
        self._length += len(text)
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")
