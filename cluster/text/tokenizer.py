"""Text to token ids, and each token id to its bytes."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from samebits.cluster.assistant.turn import Turn
from samebits.cluster.text.limits import MAX_CHARACTERS_PER_TOKEN, MAX_TEXT_CHARACTERS, at_most
from samebits.cluster.text.pretrained import WITHOUT_TOKENIZER, load_pretrained, read_text
from samebits.errors import RequestError, StartupError
from samebits.workers.checkpoints.tokenizer_files import (
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    read_optional,
)

# A byte-level vocabulary writes printable bytes as themselves, and numbers the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_PLAIN = Turn()


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: list[int]
    text: str | None = None  # None if it came as token ids
    offsets: list[int] | None = None  # where each token starts in `text`, if that was asked for
    turn: Turn = _PLAIN  # what may follow a chat prompt


class Tokenizer:
    """Ids come from `serialized` alone. `pretrained` may know more tokens, and is for callers to change."""

    def __init__(self, folder: Path) -> None:
        if (path := folder / TOKENIZER).exists():
            self.serialized = read_text(path)
            self._inner = _parse(self.serialized, path)
            self.pretrained = load_pretrained(folder)
        else:
            self.pretrained = load_pretrained(folder)
            self.serialized = self.pretrained.backend_tokenizer.to_str()
            self._inner = _parse(self.serialized, path)
        self._inner.no_truncation()
        self._inner.no_padding()
        self._spell = _speller(self._inner.decoder)
        added = self._inner.get_added_tokens_decoder()
        self._bytes = {token_id: token.content.encode() for token_id, token in added.items()}
        self._names: dict[int, str] = {}
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.config = read_optional(folder / SPECIAL_TOKENS) | read_optional(folder / TOKENIZER_CONFIG)
        self.named_tokens: dict[str, str] = self.pretrained.special_tokens_map
        self._prefix = self._missing_bos()
        if self._prefix:
            self.pretrained.add_bos_token = True  # type: ignore[misc]  # mypy misses its setter

    def encode(
        self, text: str, add_special_tokens: bool = True, offsets: bool = False, context: int | None = None
    ) -> Prompt:
        at_most(MAX_TEXT_CHARACTERS, len(text), "characters", "prompt")
        if context is not None and len(text) > context * MAX_CHARACTERS_PER_TOKEN:
            raise RequestError(
                f"This model's maximum context length is {context} tokens, and the prompt has {len(text)} "
                "characters. Shorten the prompt.",
                "prompt",
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The text has half of a surrogate pair at character {error.start}. Send valid Unicode.",
                "prompt",
            ) from None
        # Unlike `encode`, these release the GIL.
        encode_batch = self._inner.encode_batch if offsets else self._inner.encode_batch_fast
        [encoding] = encode_batch([text], add_special_tokens=add_special_tokens)
        prefix = self._prefix if add_special_tokens else []
        starts = [0] * len(prefix) + [start for start, _ in encoding.offsets] if offsets else None
        return Prompt(prefix + encoding.ids, text, starts)

    def decode(self, token_ids: list[int]) -> str:
        """A whole text, special tokens included."""
        [text] = self._inner.decode_batch([token_ids], skip_special_tokens=False)
        return str(text)

    def vocabulary_entry(self, token_id: int) -> str:
        return self._inner.id_to_token(token_id) or ""

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for the ids that only pad a model's embedding."""
        if (known := self._bytes.get(token_id)) is None:
            known = self._bytes[token_id] = self._spell(self.vocabulary_entry(token_id))
        return known

    def token_text(self, token_id: int) -> str:
        """A name for the token. A part of a character is written as OpenAI writes it."""
        if (name := self._names.get(token_id)) is None:
            raw = self.token_bytes(token_id)
            try:
                name = raw.decode() or numbered(token_id)
            except UnicodeDecodeError:
                name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
            self._names[token_id] = name
        return name

    def _missing_bos(self) -> list[int]:
        """DeepSeek asks for a first token in tokenizer_config.json, and its tokenizer.json adds none."""
        if not self.config.get("add_bos_token") or "bos_token" not in self.named_tokens:
            return []
        bos = self._inner.token_to_id(self.named_tokens["bos_token"])
        return [] if bos is None or bos in self._inner.encode("").ids else [bos]


def numbered(token_id: int) -> str:
    """vLLM's name for a token whose text is not wanted or not known."""
    return f"token_id:{token_id}"


def _parse(serialized: str, path: Path) -> tokenizers.Tokenizer:
    try:
        parsed: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(serialized)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(
            f"{path} cannot be read ({error}). Replace it with a whole copy, upgrade tokenizers if a newer "
            f"release wrote it, {WITHOUT_TOKENIZER}"
        ) from None
    return parsed


def _speller(decoder: Any) -> Callable[[str], bytes]:
    description = json.loads(decoder.__getstate__()) if decoder is not None else {"type": "none"}
    kinds = {part["type"] for part in description.get("decoders", [description])}
    if "ByteLevel" in kinds:
        return _byte_level
    if kinds & {"ByteFallback", "Metaspace"}:
        return _sentencepiece
    raise StartupError(
        f"The decoder of tokenizer.json ({', '.join(sorted(kinds))}) is not implemented. "
        f"Use a byte-level or SentencePiece tokenizer, {WITHOUT_TOKENIZER}"
    )


def _byte_level(token: str) -> bytes:
    try:
        return bytes(_BYTE_OF[character] for character in token)
    except KeyError:
        return token.encode()


def _sentencepiece(token: str) -> bytes:
    if fallback := _FALLBACK_BYTE.fullmatch(token):
        return bytes.fromhex(fallback[1])
    return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
