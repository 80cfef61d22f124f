"""How named tensors reach other processes: as files, which last while a restart would need them."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from samebits.errors import RequestError
from samebits.workers.checkpoints.files import WEIGHTS_INDEX
from samebits.workers.checkpoints.named import NamedTensors, on_host
from samebits.workers.messages import Checkpoint

_SHARD_BYTES = 2**30  # the host holds one shard at a time


class WeightDeltas:
    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="samebits-weights-")
        self._names: dict[Checkpoint, set[str]] = {}

    def write(self, weights: NamedTensors) -> tuple[Checkpoint, list[Checkpoint]]:
        """A new delta, and the earlier ones that it overwrites entirely."""
        files: dict[str, str] = {}
        folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
        try:
            for number, shard in enumerate(_shards(weights)):
                save_file(shard, folder / f"{number}.safetensors")
                files |= dict.fromkeys(shard, f"{number}.safetensors")
            (folder / WEIGHTS_INDEX).write_text(json.dumps({"weight_map": files}))
        except BaseException as error:
            shutil.rmtree(folder)
            if not isinstance(error, OSError | SafetensorError):
                raise
            raise RequestError(
                f"The old weights stay: the new ones cannot be written to {folder} ({error}). "
                "Free some space, or set TMPDIR.",
                "weights",
            ) from None
        obsolete = [delta for delta, names in self._names.items() if names <= files.keys()]
        self._names[delta := Checkpoint(str(folder), partial=True)] = set(files)
        return delta, obsolete

    def keep_only(self, needed: tuple[Checkpoint, ...]) -> None:
        for delta in self._names.keys() - needed:
            del self._names[delta]
            shutil.rmtree(delta.folder, ignore_errors=True)

    def close(self) -> None:
        self._scratch.cleanup()


def _shards(weights: NamedTensors) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in on_host(weights):
        # safetensors refuses views, and a tied head that shares the embedding's memory.
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)
        if (size := size + tensor.nbytes) >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard
