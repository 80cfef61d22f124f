"""From a model's name to a folder that holds its files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from samebits.errors import RequestError, StartupError
from samebits.workers.checkpoints.files import (
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
    indexed_shards,
)
from samebits.workers.messages import Checkpoint

_SMALL_FILES = [
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS_INDEX,
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def locate(model: str, *, weights: bool) -> Path:
    """`model` is a folder or a Hugging Face name. Weights are downloaded only if `weights` is set."""
    try:
        return _locate(model, weights)
    except OSError as error:
        raise StartupError(
            f"Cannot read {model}: {error.strerror}. Check the path and permissions."
        ) from None


def checkpoint_at(folder: str | os.PathLike[str]) -> Checkpoint:
    """New weights, never from the Hub. A link is followed now, so that moving it later changes nothing."""
    if not (path := os.fspath(folder)) or not path.isprintable():
        raise RequestError(f"{path!r} is not the path of a folder. Give a checkpoint's.", "weights")
    return Checkpoint(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111  # pathlib's forms can raise


def _locate(model: str, weights: bool) -> Path:
    folder = Path(model).expanduser()
    if folder.is_file():
        raise StartupError(f"{model} is a file. Give the folder that holds {CONFIG} and the weights.")
    if not folder.is_dir():
        with _no_progress_bars():
            folder = _fetch(model, _SMALL_FILES)
        if weights:
            files = indexed_shards(folder) if (folder / WEIGHTS_INDEX).exists() else [WEIGHTS]
            if not all((folder / name).exists() for name in files):
                # A snapshot is named by its commit, so both downloads see the same one.
                _fetch(model, files, commit=folder.name)
    if not (folder / CONFIG).exists():
        raise StartupError(f"{model} has no {CONFIG}. Give a model in the Hugging Face format.")
    return folder.absolute()


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """The hub draws them even when every file is cached."""
    shown = not are_progress_bars_disabled()
    if shown:
        disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            enable_progress_bars()


def _fetch(model: str, files: list[str], commit: str | None = None) -> Path:
    """Fetch those of `files` that the repository has. Without a connection, use the cached copy."""
    try:
        return Path(huggingface_hub.snapshot_download(model, revision=commit, allow_patterns=files))
    except errors.HFValidationError:
        raise StartupError(
            f"{model} is neither a folder nor a Hugging Face name (owner/model). Check the path."
        ) from None
    except errors.GatedRepoError:
        raise StartupError(
            f"{model} is gated. Ask for access at https://huggingface.co/{model}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise StartupError(
            f"{model} is neither a folder nor a model on the Hugging Face Hub. Check the spelling. "
            "If it is private, run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # The hub passes on its HTTP client's errors, whose types vary by version.
        config = huggingface_hub.try_to_load_from_cache(model, CONFIG)
        if commit is None and isinstance(config, str):
            return Path(config).parent  # Whoever needs a file that is not cached will name it.
        reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise StartupError(
            f"{model} is not a folder, is not fully cached, and could not be downloaded ({reason}). "
            "Check the name, the connection and HF_HUB_OFFLINE, or give a folder."
        ) from None
