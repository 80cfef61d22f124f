"""A model folder's tokenizer, as transformers reads it.

Not by `AutoTokenizer`: that imports torch, can run a checkpoint's code, and rebuilds some tokenizers,
SmolLM2's among them, so that their ids are not those of tokenizer.json.
"""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samebits.errors import StartupError
from samebits.workers.checkpoints.files import check_readable, read_json
from samebits.workers.checkpoints.tokenizer_files import (
    ADDED_TOKENS,
    MERGES,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    VOCABULARY,
    read_named_tokens,
    read_optional,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

TEMPLATE = "chat_template.jinja"
_PROCESSORS_TEMPLATE = "chat_template.json"
WITHOUT_TOKENIZER = "or pass --skip-tokenizer-init and send token ids."
# vocab.json and merges.txt do not say how a text is split into words. These classes do.
_BPE_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer")


def has_tokenizer(folder: Path) -> bool:
    return (folder / TOKENIZER).exists() or all((folder / name).exists() for name in (VOCABULARY, MERGES))


def load_pretrained(folder: Path) -> "PreTrainedTokenizerFast":
    if not has_tokenizer(folder):
        raise StartupError(
            f"{folder} has neither {TOKENIZER} nor {VOCABULARY} and {MERGES}. Copy them from the model that "
            f"it was trained from, write one with transformers' save_pretrained, {WITHOUT_TOKENIZER}"
        )
    import transformers  # takes a second, which a front without a tokenizer is spared

    config = read_optional(folder / TOKENIZER_CONFIG) | read_named_tokens(folder)
    config.pop("fast_tokenizer_files", None)  # it names other files in the place of tokenizer.json
    if not (config.get("chat_template") or (folder / TEMPLATE).exists()):  # as in some multimodal models
        config["chat_template"] = read_optional(folder / _PROCESSORS_TEMPLATE).get("chat_template")
    whole = (folder / TOKENIZER).exists()
    reader = getattr(transformers, "PreTrainedTokenizerFast" if whole else _bpe_class(folder, config))
    files = _plain_files(folder, [TOKENIZER] if whole else [VOCABULARY, MERGES])
    files[Path(TOKENIZER_CONFIG)] = json.dumps(config)
    try:
        # transformers reads no byte order mark, and names no file in its errors. So it is given clean copies.
        with tempfile.TemporaryDirectory(prefix="samebits-tokenizer-") as copies:
            for name, text in files.items():
                (copies / name).parent.mkdir(exist_ok=True)
                (copies / name).write_text(text, "utf-8")
            pretrained: PreTrainedTokenizerFast = reader.from_pretrained(copies, local_files_only=True)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(
            f"transformers cannot read the tokenizer in {folder} ({type(error).__name__}: {error}). "
            f"Correct {TOKENIZER_CONFIG} or the files beside it, {WITHOUT_TOKENIZER}"
        ) from None
    pretrained.name_or_path = str(folder)
    if isinstance(pretrained.chat_template, dict) and isinstance(default := config.get("chat_template"), str):
        pretrained.chat_template.setdefault("default", default)  # a file of another name would hide it
    return pretrained


def read_text(path: Path) -> str:
    check_readable(path)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} cannot be read ({error}). Save it as UTF-8.") from None


def _plain_files(folder: Path, vocabulary: list[str]) -> dict[Path, str]:
    """The text of each file but the config, by its path within the folder."""
    patterns = [*vocabulary, TEMPLATE, "additional_chat_templates/*.jinja"]
    files = {path: read_text(path) for pattern in patterns for path in folder.glob(pattern)}
    for name in (SPECIAL_TOKENS, ADDED_TOKENS):
        files |= {path: json.dumps(read_json(path)) for path in folder.glob(name)}
    return {path.relative_to(folder): text for path, text in files.items()}


def _bpe_class(folder: Path, config: dict[str, Any]) -> str:
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    if name not in _BPE_CLASSES:
        raise StartupError(
            f"{folder} has no {TOKENIZER}, and its {VOCABULARY} is read only if tokenizer_class in "
            f"{TOKENIZER_CONFIG} is {' or '.join(_BPE_CLASSES)}. Write a {TOKENIZER} with "
            f"AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER), {WITHOUT_TOKENIZER}"
        )
    return name
