"""Writing a Hugging Face checkpoint, whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from samebits.errors import SamebitsError
from samebits.workers.checkpoints.files import (
    CONFIG,
    GENERATION_CONFIG,
    WEIGHTS_INDEX,
    check_readable,
    read_json,
)
from samebits.workers.models.settings import Settings
from samebits.workers.models.spec_reader import text_config

SHARD_BYTES = 5 * 10**9  # the host holds one shard at a time

_COPIED = (
    GENERATION_CONFIG,
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.*",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.*",
    "tokenizer_config.json",
    "vocab.json",
)


class CheckpointWriter:
    """Keeps a checkpoint's small files in memory, so that saving does not need their folder."""

    def __init__(self, source: Path) -> None:
        self._config = text_config(Settings(source / CONFIG, read_json(source / CONFIG))).values
        self._files: dict[Path, bytes] = {}
        for path in (path for pattern in _COPIED for path in source.glob(pattern)):
            check_readable(path)
            self._files[path.relative_to(source)] = path.read_bytes()

    def write(
        self, folder: Path, tensors: Mapping[str, tuple[Tensor, torch.dtype]], dtype: torch.dtype
    ) -> None:
        """Each tensor comes with the type to store it in. `dtype` is the one that config.json names."""
        try:
            folder = folder.expanduser().resolve()
            if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
                raise SamebitsError(f"{folder} exists, and is never overwritten. Give a new or empty folder.")
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder.parent) as scratch:
                draft = Path(scratch) / "draft"
                draft.mkdir()  # with the usual permissions, which `scratch` lacks
                self._write_small_files(draft, dtype)
                _write_weights(draft, tensors)
                for path in [*draft.rglob("*"), draft]:
                    _sync(path)
                draft.rename(folder)
            _sync(folder.parent)
        except (OSError, SafetensorError) as error:
            raise SamebitsError(
                f"Cannot save to {folder}: {error}. Check its permissions and the free space, and save again."
            ) from error

    def _write_small_files(self, folder: Path, dtype: torch.dtype) -> None:
        config = {key: value for key, value in self._config.items() if key != "quantization_config"}
        for key in {"dtype"} | ({"torch_dtype"} & config.keys()):
            config[key] = str(dtype).removeprefix("torch.")
        _write_json(folder / CONFIG, config)
        for name, content in self._files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def _write_weights(folder: Path, tensors: Mapping[str, tuple[Tensor, torch.dtype]]) -> None:
    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda entry: entry[0].numel() * entry[1].itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        shard = {name: tensors[name][0].detach().to("cpu", tensors[name][1]).contiguous() for name in names}
        save_file(shard, folder / file, metadata={"format": "pt"})
        del shard
        shutil.copymode(folder / CONFIG, folder / file)  # safetensors lets only the owner read
    if split.is_sharded:
        _write_json(
            folder / WEIGHTS_INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        )


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
