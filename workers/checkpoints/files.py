"""A model folder's small files, and the names of its weight files."""

import json
import os
from pathlib import Path
from typing import Any

from samebits.errors import StartupError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_LFS_POINTER = b"version https://git-lfs"


def check_readable(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except FileNotFoundError:
        raise StartupError(f"{path} is missing. Download or copy the model again.") from None
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    if start == _LFS_POINTER:
        raise StartupError(f"{path} is only a git-lfs pointer. Run `git lfs pull` in {path.parent}.")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a UTF-8, UTF-16 or UTF-32 file, with or without a byte order mark."""
    check_readable(path)
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON ({error}). Fix it or download it again.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object. Fix it or download it again.")
    return content


def has_config(folder: Path) -> bool:
    return os.path.lexists(folder / CONFIG)  # a broken link is a fault to report


def has_adapter(folder: Path) -> bool:
    return os.access(folder / ADAPTER_CONFIG, os.F_OK)  # pathlib would raise for a folder that is closed


def has_only_adapter(folder: Path) -> bool:
    """Trainers may save the base's config.json beside an adapter, so it is the weights that tell."""
    weights = ("model*.safetensors*", "pytorch_model*.bin")
    return has_adapter(folder) and not any(any(folder.glob(pattern)) for pattern in weights)


def indexed_shards(folder: Path) -> list[str]:
    """The files that a sharded checkpoint's index names."""
    index = folder / WEIGHTS_INDEX
    shards = read_json(index).get("weight_map")
    if not (shards and isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise StartupError(f"{index} has no weight_map from tensors to files. Download it again.")
    return sorted(set(shards.values()))


def weight_files(folder: Path) -> list[Path]:
    """Like transformers, prefers a single file to an index."""
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if (folder / WEIGHTS_INDEX).exists():
        return [folder / name for name in indexed_shards(folder)]
    if any(folder.glob("*.safetensors")):
        advice = "Its other safetensors files need their index. Download or copy the model again."
    elif any(path.suffix in (".bin", ".pt", ".pth", ".gguf") for path in folder.iterdir()):
        advice = "Only safetensors are read: convert .bin weights with transformers' save_pretrained."
    else:
        advice = "Download its weights as safetensors, or pass --load-format dummy for random ones."
    raise StartupError(f"{folder} has neither {WEIGHTS} nor {WEIGHTS_INDEX}. {advice}")
