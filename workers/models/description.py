"""All that an engine needs of a model but its weights. Importing this does not import torch."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from samebits.errors import StartupError
from samebits.workers.checkpoints.locate import has_weights, is_folder, locate
from samebits.workers.config import EngineConfig
from samebits.workers.models.spec import ModelSpec
from samebits.workers.models.spec_reader import read_spec


@dataclass(frozen=True)
class ModelDescription:
    """It is read once and handed to every worker, so a file that changes later changes no answer."""

    model: str  # as the user named it
    spec: ModelSpec
    tokenizer_json: str | None = field(repr=False)  # for grammars
    folder: Path  # on the node that read it
    tokenizer_folder: Path  # on the same node
    commit: str | None  # of a model from the Hub
    download_dir: str | None  # absolute, since a worker has a working directory of its own

    def locate_weights(self) -> Path:
        """A node that lacks them downloads the commit that was described."""
        if has_weights(self.folder) if self.commit else self.folder.is_dir():
            return self.folder
        return locate(self.model, weights=True, revision=self.commit, download_dir=self.download_dir)


def describe_model(config: EngineConfig) -> ModelDescription:
    download_dir = str(Path(config.download_dir).expanduser().absolute()) if config.download_dir else None
    folder = locate(config.model, weights=False, revision=config.revision, download_dir=download_dir)
    commit = None if is_folder(config.model) else folder.name
    spec, of_tokenizer = (
        read_spec(folder, config.hf_overrides),
        _locate_tokenizer(config, folder, download_dir),
    )
    return ModelDescription(
        config.model, spec, _read_tokenizer(of_tokenizer), folder, of_tokenizer, commit, download_dir
    )


def _locate_tokenizer(config: EngineConfig, model_folder: Path, download_dir: str | None) -> Path:
    if not (config.tokenizer or config.tokenizer_revision):
        return model_folder
    name = os.fspath(config.tokenizer or config.model)
    if not is_folder(name):
        return locate(name, weights=False, revision=config.tokenizer_revision, download_dir=download_dir)
    if config.tokenizer_revision:
        raise StartupError(f"{name} is a folder, and --tokenizer-revision is for the Hub. Leave it out.")
    return Path(name).expanduser().absolute()


def _read_tokenizer(folder: Path) -> str | None:
    """Token ids need none, so only a grammar reports that it is lacking."""
    try:
        return (folder / "tokenizer.json").read_text("utf-8-sig")
    except (OSError, ValueError):
        return None
