"""Settles the attention backend and the block size. What the user gave is obeyed or refused."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING

from samebits.errors import StartupError
from samebits.kernels.backends.table import ALIASES, BACKENDS, Backend, Tier, describe_sizes

if TYPE_CHECKING:
    from samebits.kernels.attention.base import AttentionShape
    from samebits.kernels.backends.table import Build

Note = tuple[int, str]  # a logging level and a text


@dataclass(frozen=True)
class Selection:
    backend: Backend
    shape: AttentionShape
    block_size: int
    # The narrower tier: generated positions differ from prefilled ones, so they are never prefix-cached.
    decode_differs: bool
    notes: tuple[Note, ...]  # for the caller to log, once for the cluster

    @property
    def name(self) -> str:
        return self.backend.name

    @property
    def build(self) -> Build:
        return self.backend.build

    def fingerprint_parts(self) -> tuple[str, ...]:
        """What bits depend on beyond the arithmetic and the model. A rank's heads stand for the TP size."""
        if not self.decode_differs:
            return ()
        import torch

        gpu = torch.cuda.get_device_name()
        return (self.name, gpu, f"{self.shape.heads} heads a rank", f"FlashInfer {_flashinfer_version()}")


def select(
    shape: AttentionShape, device_type: str, invariant: bool, name: str | None, block_size: int | None
) -> Selection:
    """Raises StartupError if nothing can serve what was asked."""
    needs = _Needs(shape, device_type, invariant)
    backend, notes = _best(needs, block_size) if name is None else _named(needs, name, block_size)
    size = backend.preferred_block_size if block_size is None else block_size
    which = "its preferred block size" if block_size is None else "block size"
    notes.append((logging.INFO, f"Attention backend {backend.name}, with {which} {size}."))
    decode_differs = invariant and backend.tier is Tier.BATCH
    if decode_differs:
        warning = (
            f"{backend.name} is invariant to the batch only: scoring differs from generating, no CPU can "
            "replay its answers, and it decodes one request at a time. Leave out --attention-backend for "
            "the whole promise."
        )
        notes.append((logging.WARNING, warning))
    return Selection(backend, shape, size, decode_differs, tuple(notes))


@dataclass(frozen=True)
class _Needs:
    shape: AttentionShape
    device_type: str
    invariant: bool

    def __str__(self) -> str:
        return f"a model {'with' if self.shape.uses_mla else 'without'} MLA on device {self.device_type}"

    @property
    def candidates(self) -> list[Backend]:
        kind = (self.device_type, self.shape.uses_mla)
        return [backend for backend in BACKENDS if (backend.device_type, backend.uses_mla) == kind]

    @property
    def valid(self) -> list[Backend]:
        return [backend for backend in self.candidates if self.objection(backend) is None]

    def objection(self, backend: Backend) -> str | None:
        """Why `backend` cannot serve at any block size, to follow its name in a sentence."""
        shape = self.shape
        if backend.device_type != self.device_type:
            return f"runs on {backend.device_type} only"
        if backend.uses_mla != shape.uses_mla:
            return f"is for models {'with' if backend.uses_mla else 'without'} MLA"
        if shape.head_size not in backend.head_sizes:
            part = "rotary" if shape.uses_mla else "head"
            return f"does not take {part} size {shape.head_size} (only {describe_sizes(backend.head_sizes)})"
        if shape.uses_mla and shape.latent_size not in backend.latent_sizes:
            sizes = describe_sizes(backend.latent_sizes)
            return f"does not take latent size {shape.latent_size} (only {sizes})"
        if (shape.window or shape.sinks or shape.shares_pool) and not backend.hybrid:
            return "does not take windows, sinks or several kinds of layer"
        if self.invariant and backend.tier is Tier.NONE:
            return "is not invariant, so it needs --no-invariant"
        if backend.needs_flashinfer and _flashinfer_version() is None:
            return "needs FlashInfer, which is not installed (pip install 'samebits[flashinfer]')"
        return None


def _flashinfer_version() -> str | None:
    try:
        return metadata.version("flashinfer-python")
    except metadata.PackageNotFoundError:
        return None


def _block_objection(backend: Backend, block_size: int | None) -> str | None:
    if block_size is None or block_size in backend.block_sizes:
        return None
    return f"does not take block size {block_size} (only {describe_sizes(backend.block_sizes)})"


def _best(needs: _Needs, block_size: int | None) -> tuple[Backend, list[Note]]:
    valid = needs.valid
    chosen = next((backend for backend in valid if _block_objection(backend, block_size) is None), None)
    if chosen is None:
        reasons = "; ".join(
            f"{backend.name} {needs.objection(backend) or _block_objection(backend, block_size)}"
            for backend in needs.candidates
        )
        advice = "Change --block-size, or leave it out." if valid else "Try --device cpu."
        if not valid and needs.device_type == "cpu":
            advice = "Check the model's config.json."
        raise StartupError(f"No attention backend can serve {needs}: {reasons}. {advice}")
    if chosen is valid[0]:
        return chosen, []
    warning = (
        f"{valid[0].name} {_block_objection(valid[0], block_size)}, so {chosen.name} serves instead. "
        f"Leave out --block-size to get {valid[0].name}."
    )
    return chosen, [(logging.WARNING, warning)]


def _named(needs: _Needs, name: str, block_size: int | None) -> tuple[Backend, list[Note]]:
    given = name.strip().upper()
    meant = ALIASES.get(given, given)
    backend = next((backend for backend in BACKENDS if backend.name == meant), None)
    objection = "is unknown" if backend is None else needs.objection(backend)
    if backend is None or objection is not None:
        choices = ", ".join(backend.name for backend in needs.valid) or "none"
        raise StartupError(
            f"Attention backend {name!r} {objection}. For {needs}, the valid "
            f"{'invariant ' if needs.invariant else ''}choices of --attention-backend are: {choices}."
        )
    if objection := _block_objection(backend, block_size):
        raise StartupError(
            f"Attention backend {backend.name} {objection}. Change --block-size, or leave it out to get "
            f"{backend.preferred_block_size}."
        )
    return backend, [] if meant == given else [(logging.INFO, f"{given} is served by {meant}.")]
