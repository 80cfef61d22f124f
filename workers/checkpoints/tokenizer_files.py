"""What a tokenizer's files say about its named tokens. A worker needs this, and no tokenizer."""

from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any

from samebits.errors import StartupError
from samebits.workers.checkpoints.files import read_json

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
VOCABULARY, MERGES = "vocab.json", "merges.txt"
_HARMONY_CALL = "<|call|>"
_HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", _HARMONY_CALL)


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_named_tokens(folder: Path) -> dict[str, str]:
    """`bos_token` and its like, which are saved as strings or as objects."""
    config, special = read_optional(folder / TOKENIZER_CONFIG), read_optional(folder / SPECIAL_TOKENS)
    # As in transformers, the config has the last word only if it is of the kind that lists the added tokens.
    given = special | config if "added_tokens_decoder" in config else config | special
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in given.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def writes_harmony(tokens: Container[str]) -> bool:
    """Whether a vocabulary is made for gpt-oss's format of turns."""
    return all(token in tokens for token in _HARMONY_TOKENS)


def read_end_tokens(folder: Path) -> list[int]:
    """The ids of the tokenizer's `eos_token`, and of harmony's end of a call, after which a tool speaks."""
    ends = []
    # Broken files are for the front to refuse, because --skip-tokenizer-init does without them.
    with suppress(StartupError, AttributeError, LookupError, TypeError, ValueError):
        ids = _read_ids(folder)
        if writes_harmony(ids):
            ends.append(int(ids[_HARMONY_CALL]))
        ends.append(int(ids[read_named_tokens(folder)["eos_token"]]))
    return ends


def _read_ids(folder: Path) -> dict[str, Any]:
    if not (folder / TOKENIZER).exists():
        listed = read_optional(folder / TOKENIZER_CONFIG).get("added_tokens_decoder", {})
        added = {token["content"]: token_id for token_id, token in listed.items()}
        return read_json(folder / VOCABULARY) | read_optional(folder / ADDED_TOKENS) | added
    saved = read_json(folder / TOKENIZER)
    vocabulary = saved["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram's pairs of a token and its score
        vocabulary = {token: token_id for token_id, (token, _) in enumerate(vocabulary)}
    return {**vocabulary, **{token["content"]: token["id"] for token in saved.get("added_tokens", ())}}
