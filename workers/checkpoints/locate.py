"""From a model's name to a folder that holds its files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
    tqdm,
)

from samebits.errors import RequestError, StartupError
from samebits.workers.checkpoints.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
    has_adapter,
    has_only_adapter,
    indexed_shards,
)
from samebits.workers.messages import OWN, Checkpoint
from samebits.workers.progress import progress

_SMALL_FILES = [
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS_INDEX,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]


def locate(
    model: str, *, weights: bool, revision: str | None = None, download_dir: str | None = None
) -> Path:
    """`model` is a folder or a Hugging Face name. Weights are downloaded only if `weights` is set.

    The folder of a model from the Hub is named by its commit.
    """
    try:
        return _locate(model, weights, revision or None, download_dir or None)
    except OSError as error:
        raise StartupError(
            f"Cannot read {model}: {error.strerror}. Check the path and permissions."
        ) from None


def is_folder(model: str) -> bool:
    return Path(model).expanduser().is_dir()


def has_weights(folder: Path) -> bool:
    """A folder that this process may not enter has none."""
    try:
        return all((folder / name).exists() for name in _weight_names(folder))
    except OSError:
        return False


def checkpoint_at(folder: str | os.PathLike[str]) -> Checkpoint:
    """New weights, never from the Hub. A link is followed now, so that moving it later changes nothing."""
    if not (path := os.fspath(folder)) or not path.isprintable():
        raise RequestError(f"{path!r} is not the path of a folder. Give a checkpoint's.", "weights")
    path = os.path.realpath(os.path.expanduser(path))  # noqa: PTH111  # pathlib's forms can raise
    return Checkpoint(path, base=OWN if has_only_adapter(Path(path)) else None)


def adapter_at(folder: str) -> Checkpoint:
    """The adapter in a folder, without any other weights that lie beside it."""
    return Checkpoint(checkpoint_at(folder).folder, base=OWN)


def _locate(model: str, weights: bool, revision: str | None, download_dir: str | None) -> Path:
    folder = Path(model).expanduser()
    if folder.is_file():
        raise StartupError(f"{model} is a file. Give the folder that holds {CONFIG} and the weights.")
    if not folder.is_dir():
        with _no_progress_bars():
            folder = _fetch(model, _SMALL_FILES, revision, download_dir)
        if weights and not has_weights(folder):
            progress.begin("Downloading the weights")
            _fetch(model, _weight_names(folder), folder.name, download_dir)  # the same commit
    elif revision:
        raise StartupError(f"{model} is a folder, and --revision is for a model on the Hub. Leave it out.")
    if not ((folder / CONFIG).exists() or has_adapter(folder)):
        raise StartupError(f"{model} has no {CONFIG}. Give a model in the Hugging Face format.")
    return folder.absolute()


def _weight_names(folder: Path) -> list[str]:
    return indexed_shards(folder) if (folder / WEIGHTS_INDEX).exists() else [WEIGHTS]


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


class _DownloadBar(tqdm):
    """Counts as progress, whether it is drawn or not."""

    def update(self, n: float | None = 1) -> Any:
        progress.advance()
        return super().update(n)


def _fetch(model: str, files: list[str], revision: str | None, download_dir: str | None) -> Path:
    """Fetch those of `files` that the repository has. Without a connection, use the cached copy."""
    try:
        if CONFIG in files:
            # The commit is that of the config, since a mirror may list a newer one than it has the files of.
            with suppress(errors.EntryNotFoundError):  # an adapter has no config
                found = huggingface_hub.hf_hub_download(
                    model, CONFIG, revision=revision, cache_dir=download_dir
                )
                revision = Path(found).parent.name
        return Path(
            huggingface_hub.snapshot_download(
                model,
                revision=revision,
                cache_dir=download_dir,
                allow_patterns=files,
                tqdm_class=_DownloadBar,
            )
        )
    except errors.HFValidationError:
        raise StartupError(
            f"{model} is neither a folder nor a Hugging Face name (owner/model). Check the path."
        ) from None
    except errors.GatedRepoError:
        raise StartupError(
            f"{model} is gated. Ask for access at https://huggingface.co/{model}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{model} has no branch, tag or commit {revision!r}. Check --revision.") from None
    except errors.RepositoryNotFoundError:
        raise StartupError(
            f"{model} is neither a folder nor a model on the Hugging Face Hub. Check the spelling. "
            "If it is private, run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # The hub passes on its HTTP client's errors, whose types vary by version.
        config = huggingface_hub.try_to_load_from_cache(model, CONFIG, download_dir, revision)
        if CONFIG in files and isinstance(config, str):
            return Path(config).parent  # Whoever needs a file that is not cached will name it.
        reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise StartupError(
            f"{model} is not a folder, is not fully cached, and could not be downloaded ({reason}). "
            "Check the name, --revision, --download-dir, the connection and HF_HUB_OFFLINE, or give a folder."
        ) from None
