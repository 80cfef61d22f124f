"""Token ids to text, a token at a time."""

import codecs

from samebits.cluster.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of a character until the character is whole."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0
        self.offsets: list[int] = []  # where each token starts in the text

    def add(self, token_id: int, *, silent: bool = False) -> str:
        self.offsets.append(self._length)
        if silent or token_id in self._skipped:
            return ""
        text = self._utf8.decode(self._tokenizer.token_bytes(token_id))
        self._length += len(text)
        return text

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)
