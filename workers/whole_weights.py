"""From a checkpoint to all of a model's weights, at a start and in an update alike."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samebits.errors import StartupError
from samebits.kernels.interface import KernelSet
from samebits.workers.checkpoints.dummy import DummyWeights
from samebits.workers.checkpoints.files import has_adapter, has_config
from samebits.workers.checkpoints.finite import FiniteWeights
from samebits.workers.checkpoints.rows import WeightSource
from samebits.workers.messages import OWN, Checkpoint
from samebits.workers.models.adapter import Adapter
from samebits.workers.models.description import ModelDescription
from samebits.workers.models.load import open_checked
from samebits.workers.models.merged import MergedWeights, WidenedWeights
from samebits.workers.parallel.shard import Shard
from samebits.workers.weight_updates import existing_folder, matching_folder, spec_of


@dataclass(frozen=True)
class WholeWeights:
    """Opens a rank's share of all of a model's weights, with any adapter merged in."""

    description: ModelDescription
    shard: Shard
    kernels: KernelSet[Any]
    dummy: bool  # whether the model's own are random

    def open_first(self) -> WeightSource:
        module = self.description.lora_module
        return self.open(Checkpoint(str(module.with_adapter()), base=OWN) if module else Checkpoint(OWN))

    def open(self, checkpoint: Checkpoint, *, finite: bool = False) -> WeightSource:
        spec, folder = self.description.spec, self._adapter_folder(checkpoint)
        base = checkpoint if checkpoint.base is None else replace(checkpoint, folder=checkpoint.base)
        if folder is None:
            return self._open_base(base, finite)
        if spec.uses_fp8 or spec.uses_mxfp4:
            raise StartupError(
                "An adapter cannot be merged into quantised weights. Start with --enable-lora."
            )
        adapter = Adapter(folder, spec)
        return MergedWeights(self._open_base(base, finite), adapter, self.kernels)

    def _adapter_folder(self, checkpoint: Checkpoint) -> Path | None:
        if checkpoint.folder == OWN:
            return self.description.adapter.with_adapter() if self.description.adapter else None
        folder = existing_folder(checkpoint.folder)
        return folder if checkpoint.base is not None or has_adapter(folder) else None

    def _open_base(self, checkpoint: Checkpoint, finite: bool) -> WeightSource:
        description, device = self.description, self.kernels.device
        if checkpoint.folder == OWN and self.dummy:
            return DummyWeights(device, fp8=description.spec.uses_fp8)
        if checkpoint.folder == OWN:
            spec, folder = description.stored_spec, description.locate_weights()
        elif not has_config(folder := existing_folder(checkpoint.folder)):  # prime-rl saves only tensors
            spec = description.spec
        else:
            spec = description.spec
            if description.widened:  # it may be quantised in any way
                its = spec_of(checkpoint)
                spec = replace(spec, uses_fp8=its.uses_fp8, uses_mxfp4=its.uses_mxfp4)
            folder = matching_folder(spec, checkpoint)
        stored = open_checked(spec, folder, self.shard, device)
        source = FiniteWeights(stored) if finite else stored
        if description.widened and (spec.uses_fp8 or spec.uses_mxfp4):
            return WidenedWeights(source, device, spec.uses_mxfp4)
        return source
