"""The attention backends of docs/reference/backends.md. Reading this loads no backend, nor torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from samebits.kernels.attention.base import AttentionShape, Capacity, DeltaShape, PagedAttention
    from samebits.kernels.attention.delta import DeltaRule
    from samebits.kernels.interface import KernelSet

    Build = Callable[[KernelSet[Any], AttentionShape, Capacity, Tensor], PagedAttention]

_UNBOUNDED = sys.maxsize


class Tier(Enum):
    FULL = "full"  # the whole promise
    BATCH = "batch only"  # invariant to the batch, but decode differs from prefill and from a CPU
    NONE = "not invariant"


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    device_type: str
    tier: Tier
    head_sizes: Sequence[int]  # with MLA, of the rotated part
    latent_sizes: Sequence[int] = ()  # empty without MLA
    block_sizes: Sequence[int]
    preferred_block_size: int
    needs_flashinfer: bool = False
    build: Build
    hybrid: bool = False  # it takes windows, sinks and a pool that several kinds of layer share

    @property
    def uses_mla(self) -> bool:
        return bool(self.latent_sizes)


def describe_sizes(sizes: Sequence[int]) -> str:
    if not isinstance(sizes, range):
        return ", ".join(map(str, sizes))
    if sizes.stop != _UNBOUNDED:
        return f"multiples of {sizes.step} from {sizes[0]} to {sizes[-1]}"
    return f"{sizes[0]} or more" if sizes.step == 1 else f"multiples of {sizes.step}"


def _triton(
    kernels: KernelSet[Any], shape: AttentionShape, capacity: Capacity, rotary: Tensor
) -> PagedAttention:
    from samebits.kernels.cuda.attention import TritonAttention, TritonLatentAttention

    return (TritonLatentAttention if shape.uses_mla else TritonAttention)(kernels, shape, capacity, rotary)


def _triton_delta_rule(shape: DeltaShape, capacity: Capacity, faults: Tensor) -> DeltaRule:
    from samebits.kernels.cuda.recurrence import TritonDeltaRule

    return TritonDeltaRule(shape, capacity, faults)


def _cpu_delta_rule(shape: DeltaShape, capacity: Capacity, faults: Tensor) -> DeltaRule:
    from samebits.kernels.cpu.delta import CpuDeltaRule

    return CpuDeltaRule(shape, capacity, faults)


def _flashinfer(
    kernels: KernelSet[Any], shape: AttentionShape, capacity: Capacity, rotary: Tensor
) -> PagedAttention:
    from samebits.kernels.stock.flashinfer_heads import FlashInferAttention

    return FlashInferAttention(kernels, shape, capacity, rotary)


def _flashinfer_mla(
    kernels: KernelSet[Any], shape: AttentionShape, capacity: Capacity, rotary: Tensor
) -> PagedAttention:
    from samebits.kernels.attention.looped import LoopedLatentAttention
    from samebits.kernels.cuda.attention import TritonLatentAttention
    from samebits.kernels.stock.flashinfer_latent import FlashInferPlanner

    prefill = TritonLatentAttention(kernels, shape, capacity, rotary)
    planner = FlashInferPlanner(kernels.device, shape, capacity.block_size)
    return LoopedLatentAttention(prefill, planner.plan, loop=kernels.invariant)


def _cpu(
    kernels: KernelSet[Any], shape: AttentionShape, capacity: Capacity, rotary: Tensor
) -> PagedAttention:
    if kernels.invariant:
        from samebits.kernels.cpu.attention import CpuAttention, CpuLatentAttention

        return (CpuLatentAttention if shape.uses_mla else CpuAttention)(kernels, shape, capacity, rotary)

    from samebits.kernels.attention.looped import LoopedLatentAttention
    from samebits.kernels.stock.attention import StockAttention, StockLatentAttention, plan_latent_decode

    if not shape.uses_mla:
        return StockAttention(kernels, shape, capacity, rotary)
    prefill = StockLatentAttention(kernels, shape, capacity, rotary)
    return LoopedLatentAttention(prefill, partial(plan_latent_decode, capacity.block_size), loop=False)


_TRITON_BLOCK_SIZES = (16, 32, 64, 128, 256)
_ANY = range(1, _UNBOUNDED)
_EVEN = range(2, _UNBOUNDED, 2)

# Best first.
BACKENDS = (
    Backend(
        name="FLASHINFER",
        device_type="cuda",
        tier=Tier.NONE,
        head_sizes=(64, 128, 256),
        block_sizes=(16, 32, 64),
        preferred_block_size=16,
        needs_flashinfer=True,
        build=_flashinfer,
    ),
    Backend(
        name="TRITON_ATTN",
        device_type="cuda",
        tier=Tier.FULL,
        head_sizes=range(32, 513, 16),
        block_sizes=_TRITON_BLOCK_SIZES,
        preferred_block_size=64,
        build=_triton,
        hybrid=True,
    ),
    Backend(
        name="TRITON_MLA",
        device_type="cuda",
        tier=Tier.FULL,
        head_sizes=(16, 32, 64),
        latent_sizes=(64, 128, 256, 512),
        block_sizes=_TRITON_BLOCK_SIZES,
        preferred_block_size=64,
        build=_triton,
    ),
    Backend(
        name="FLASHINFER_MLA",
        device_type="cuda",
        tier=Tier.BATCH,
        head_sizes=(64,),
        latent_sizes=(512,),
        block_sizes=_TRITON_BLOCK_SIZES,  # its prompt positions go through TRITON_MLA
        preferred_block_size=64,
        needs_flashinfer=True,
        build=_flashinfer_mla,
    ),
    Backend(
        name="CPU_ATTN",
        device_type="cpu",
        tier=Tier.FULL,
        head_sizes=_EVEN,
        block_sizes=_ANY,
        preferred_block_size=16,
        build=_cpu,
        hybrid=True,
    ),
    Backend(
        name="CPU_MLA",
        device_type="cpu",
        tier=Tier.FULL,
        head_sizes=_EVEN,
        latent_sizes=_ANY,
        block_sizes=_ANY,
        preferred_block_size=16,
        build=_cpu,
    ),
)

# By device type. They serve with and without invariance.
DELTA_RULES = {"cuda": _triton_delta_rule, "cpu": _cpu_delta_rule}

# vLLM's names for the backends that do the same job.
ALIASES = {"FLASH_ATTN": "TRITON_ATTN", "FLASH_ATTN_MLA": "TRITON_MLA"}
