"""All that an engine needs of a model but its weights. Importing this does not import torch."""

import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from samebits.errors import StartupError
from samebits.workers.checkpoints.files import ADAPTER_WEIGHTS, CONFIG, has_adapter, has_only_adapter
from samebits.workers.checkpoints.locate import has_weights, is_folder, locate
from samebits.workers.checkpoints.tokenizer_files import TOKENIZER, VOCABULARY, read_end_tokens
from samebits.workers.config import EngineConfig
from samebits.workers.models.adapter_config import AdapterConfig
from samebits.workers.models.spec import ModelSpec
from samebits.workers.models.spec_reader import read_spec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """Where files come from. A node that lacks them downloads the same commit."""

    name: str
    folder: Path  # on the node that found it
    commit: str | None  # of a repository on the Hub
    download_dir: str | None  # absolute, since a worker has a working directory of its own

    @staticmethod
    def of(name: str, revision: str | None, download_dir: str | None) -> "Origin":
        folder = locate(name, weights=False, revision=revision, download_dir=download_dir)
        return Origin(name, folder, None if is_folder(name) else folder.name, download_dir)

    def with_weights(self) -> Path:
        if has_weights(self.folder) if self.commit else self.folder.is_dir():
            return self.folder
        return locate(self.name, weights=True, revision=self.commit, download_dir=self.download_dir)

    def with_adapter(self) -> Path:
        if not self.commit or os.access(self.folder / ADAPTER_WEIGHTS, os.R_OK):
            return self.folder
        return locate(self.name, weights=False, revision=self.commit, download_dir=self.download_dir)


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """It is read once and handed to every worker, so a file that changes later changes no answer."""

    spec: ModelSpec  # as it is served
    stored_spec: ModelSpec  # which is quantised even if the served one is `widened`
    widened: bool  # whether quantised weights are held in bf16, so that an adapter can be merged
    tokenizer_json: str | None = field(repr=False)  # for grammars
    tokenizer_folder: Path  # on the node that read it
    base: Origin
    adapter: Origin | None  # that the model itself is or has
    lora_module: Origin | None  # the one of --lora-modules, which can be unloaded

    @property
    def folder(self) -> Path:
        return self.base.folder

    @property
    def commit(self) -> str | None:
        """Of what the user named, if that is on the Hub."""
        return (self.adapter or self.base).commit

    def locate_weights(self) -> Path:
        return self.base.with_weights()


def describe_model(config: EngineConfig) -> ModelDescription:
    download_dir = str(Path(config.download_dir).expanduser().absolute()) if config.download_dir else None
    base = named = Origin.of(config.model, config.revision, download_dir)
    adapter = named if has_adapter(named.folder) else None
    if adapter:
        base = _find_base(adapter)
    lora_module = _find_lora_module(config, adapter, download_dir)
    spec = stored_spec = read_spec(base.folder, config.hf_overrides, base is adapter)
    own_tokenizer = any((named.folder / name).exists() for name in (TOKENIZER, VOCABULARY))
    if own_tokenizer and named is not base:  # a chat fine-tune may bring an end token
        ends = {token for token in read_end_tokens(named.folder) if token < spec.vocab_size}
        spec = replace(spec, eos_token_ids=tuple(sorted(ends.union(spec.eos_token_ids))))
    widened = bool(config.enable_lora or adapter or lora_module)
    if widened and (spec.uses_fp8 or spec.uses_mxfp4):
        kind = "FP8" if spec.uses_fp8 else "MXFP4"
        logger.info("Widening the %s weights to bf16 for LoRA. They take more memory that way.", kind)
        spec = replace(spec, uses_fp8=False, uses_mxfp4=False)
    of_tokenizer = _locate_tokenizer(config, (named if own_tokenizer else base).folder, download_dir)
    return ModelDescription(
        spec=spec,
        stored_spec=stored_spec,
        widened=widened,
        tokenizer_json=_read_tokenizer(of_tokenizer),
        tokenizer_folder=of_tokenizer,
        base=base,
        adapter=adapter,
        lora_module=lora_module,
    )


def _find_base(adapter: Origin) -> Origin:
    config = AdapterConfig(adapter.folder)
    if (adapter.folder / CONFIG).exists() and not has_only_adapter(adapter.with_weights()):
        return adapter
    name, revision = config.base()
    try:
        return Origin.of(name, None if is_folder(name) else revision, adapter.download_dir)
    except StartupError as error:
        raise StartupError(
            f"{adapter.name} is an adapter, and its base cannot be read. {error} You can also give the base "
            f"as the model, with --lora-modules NAME={adapter.name}."
        ) from None


def _find_lora_module(config: EngineConfig, own: Origin | None, download_dir: str | None) -> Origin | None:
    if config.lora_module is None:
        return None
    if own:
        raise StartupError(
            f"{config.model} has an adapter, and only one is served at a time. Leave out --lora-modules, or "
            "give the base as the model."
        )
    found = Origin.of(config.lora_module.path, None, download_dir)
    AdapterConfig(found.folder)  # may refuse it
    return found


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
        return (folder / TOKENIZER).read_text("utf-8-sig")
    except (OSError, ValueError):
        return None
