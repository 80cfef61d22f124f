"""New weights for a loaded model, in two passes: one reads and checks them all, the next writes in place.

Either pass brings the matrices to the device one by one. No address changes, so CUDA graphs stay valid.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.errors import RequestError, SamebitsError, StartupError
from samebits.workers.checkpoints.digest import Digest
from samebits.workers.checkpoints.files import CONFIG, has_adapter
from samebits.workers.checkpoints.finite import FiniteWeights
from samebits.workers.checkpoints.rows import WeightSource
from samebits.workers.checkpoints.stored import StoredWeights
from samebits.workers.messages import Checkpoint
from samebits.workers.models.decoder import Model
from samebits.workers.models.load import open_some
from samebits.workers.models.reader import LoadedWeight, WeightReader
from samebits.workers.models.spec import ModelSpec
from samebits.workers.models.spec_reader import read_spec
from samebits.workers.models.weights import describe_weights
from samebits.workers.parallel.ranks import Ranks

Source = Checkpoint | Mapping[str, Tensor]


class _Staged(NamedTuple):
    source: WeightSource
    digests: dict[str, Digest]  # of the weights that it replaces
    fingerprint: str | None


class WeightUpdates:
    """Every rank of a group makes the same calls, between steps. What one of them refuses, all refuse."""

    def __init__(
        self,
        model: Model,
        open_whole: Callable[[Checkpoint], WeightSource],
        ranks: Ranks,
        fingerprint: Callable[[Digest], str | None],
    ) -> None:
        self._open_whole = open_whole
        self._spec, self._kernels = model.spec, model.kernels
        self._held = {held.name: held for held in model.held}
        self._digests = {held.name: held.digest for held in model.held}
        self._ranks = ranks
        self._fingerprint = fingerprint
        self._staged: _Staged | None = None

    def stage(self, given: Source) -> str | None:
        """Changes no weight. Returns the fingerprint that `commit` will lead to."""
        self._staged = None
        try:
            with self._ranks.together():
                source, digests = self._try(given)
            fingerprint = self._fingerprint(Digest.of_all((self._digests | digests).values()))
        except StartupError as error:
            raise RequestError(f"The old weights stay: {error}", "weights") from None
        self._staged = _Staged(source, digests, fingerprint)
        return fingerprint

    def commit(self) -> str | None:
        """If this raises, the weights may be a mixture, and must serve nothing."""
        staged, self._staged = self._staged, None
        assert staged is not None, "nothing is staged"
        # Inference mode may write to a tensor whichever mode it was made in.
        with self._ranks.together(), torch.inference_mode():
            written = []
            for old, new in self._read(staged.source, list(staged.digests)):
                for target, values in zip(old.tensors, new.tensors, strict=True):
                    target.copy_(values)
                written.append(new.digest)
            if self._kernels.device.type == "cuda":
                torch.cuda.synchronize(self._kernels.device)  # a kernel may fetch its weights early
            if Digest.of_all(written).by_share() != Digest.of_all(staged.digests.values()).by_share():
                raise StartupError("The new weights changed while they were being written. Start again.")
        self._digests |= staged.digests
        return staged.fingerprint

    def _try(self, given: Source) -> tuple[WeightSource, dict[str, Digest]]:
        try:
            source, names = self._open(given)
            return source, {new.name: new.digest for _, new in self._read(source, names)}
        except SamebitsError:
            raise
        except torch.OutOfMemoryError:
            fault = "the GPU has no room for one more matrix. Lower --gpu-memory-utilization."
        except Exception as error:  # nothing has been written, so no fault here need end the engine
            fault = f"the new ones cannot be read ({type(error).__name__}: {error})."
        raise StartupError(fault)

    def _open(self, given: Source) -> tuple[WeightSource, list[str]]:
        spec, shard, device = self._spec, self._ranks.shard, self._kernels.device
        if not isinstance(given, Checkpoint):
            stored, names = open_some(spec, given, shard, device)
        elif given.partial:
            stored, names = open_some(spec, existing_folder(given.folder), shard, device)
            if given.every_parameter:
                _check_whole(spec, stored, names)
        else:
            return self._open_whole(given), list(self._held)
        return FiniteWeights(stored), [name for name in self._held if name in names]

    def _read(self, source: WeightSource, names: list[str]) -> Iterator[tuple[LoadedWeight, LoadedWeight]]:
        """Each weight as it is held, and its successor."""
        weights = describe_weights(self._spec, self._ranks.shard)
        for name in names:
            old = self._held[name]
            new = WeightReader(weights, source, self._kernels).again(old)
            if [(x.dtype, x.shape) for x in old.tensors] != [(x.dtype, x.shape) for x in new.tensors]:
                raise StartupError(
                    f"{weights[name].parts[0].name} is FP8 in one version and not in the other, so it cannot "
                    "be replaced in place. Start from a checkpoint that is quantised like the new one."
                )
            yield old, new


def spec_of(checkpoint: Checkpoint) -> ModelSpec:
    folder = existing_folder(checkpoint.folder)
    return read_spec(folder, json.loads(checkpoint.hf_overrides), has_adapter(folder))


def matching_folder(spec: ModelSpec, checkpoint: Checkpoint) -> Path:
    """Refuses a checkpoint whose configuration computes anything else than `spec`."""
    folder = existing_folder(checkpoint.folder)
    ours, theirs = (
        json.loads(each.canonical()) | {"quantization": "FP8" if each.uses_fp8 else "none"}
        for each in (spec, spec_of(checkpoint))
    )
    for key in ours | theirs:  # either side leaves out a field that is at its default
        served, given = ours.get(key, "its default"), theirs.get(key, "its default")
        if given != served:
            raise StartupError(
                f"{folder / CONFIG} is of another model: it gives {key} = {given}, and the served one "
                f"{served}. Only weights can be updated: for another model, start anew."
            )
    return folder


def _check_whole(spec: ModelSpec, stored: StoredWeights, names: set[str]) -> None:
    """A trainer that fails between two parts of a push still asks for it to be applied."""
    for name, weight in describe_weights(spec).items():
        if name not in names and not name.endswith((".bias", ".router_bias")):  # the first is its matrix's
            raise StartupError(
                f"the update lacks the tensor {stored.place(weight.parts[0]).name}. A push must hold every "
                "parameter of the model."
            )


def existing_folder(path: str) -> Path:
    if not (folder := Path(path)).is_dir():
        raise StartupError(f"{folder} is not a folder. Give one that every node has under that path.")
    return folder
