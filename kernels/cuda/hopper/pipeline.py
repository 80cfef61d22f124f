"""Layouts of the tensor core, and the barriers that guard a ring of buffers in shared memory."""

from collections.abc import Sequence
from functools import cache
from typing import TypeAlias

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

Shared: TypeAlias = gl.shared_memory_descriptor
# Triton renamed these, and from 3.9 the old names raise an error.
load_box = tma.async_load if hasattr(tma, "async_load") else tma.async_copy_global_to_shared
load_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpret = getattr(Shared, "reinterpret", None) or Shared._reinterpret


@cache
def _swizzled(row_bytes: int, bits: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=min(row_bytes, 128), element_bitwidth=bits, rank=rank)


def describe(tensor: Tensor, box: Sequence[int]) -> TensorDescriptor:
    """A tensor that TMA reads in boxes, whose rows are 64 bytes long or a multiple of 128."""
    layout = _swizzled(box[-1] * tensor.itemsize, 8 * tensor.itemsize, len(box))
    return TensorDescriptor.from_tensor(tensor, list(box), layout)


@gluon.constexpr_function
def sums_layout(height: int, width: int, warps: int) -> gl.NVMMADistributedLayout:
    """Of a product's fp32 result. A warp group needs 64 rows, and a lone warp 16."""
    down = min(height // 16, warps)
    if height < 64:
        return gl.NVMMADistributedLayout([2, 0], [down, warps // down], [16, 8])
    return gl.NVMMADistributedLayout([3, 0], [down, warps // down], [16, min(width * down // warps, 256), 16])


@gluon.constexpr_function
def rows_layout(height: int, width: int, warps: int, parts: int = 0) -> gl.BlockedLayout:
    """For moving bf16 rows to and from memory. With `parts`, a thread also holds all of a third dimension."""
    run = max(min(height * width // (32 * warps), 8), 1)
    across = min(width // run, 32)
    if parts:
        return gl.BlockedLayout([1, run, parts], [32 // across, across, 1], [warps, 1, 1], [2, 1, 0])
    return gl.BlockedLayout([1, run], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def row_numbers(HEIGHT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def column_numbers(WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def buffers(source: tma.tensor_descriptor, STAGES: gl.constexpr) -> Shared:
    """Room for STAGES boxes of `source`."""
    return gl.allocate_shared_memory(source.dtype, _stacked(STAGES, source.block_shape), source.layout)


@gluon.constexpr_function
def _stacked(count: int, shape: Sequence[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    ring = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.index(stage), ARRIVALS)
    return ring


@gluon.jit
def retire(ring: Shared) -> None:
    """Before the barriers' memory is used again."""
    for stage in gl.static_range(gl.constexpr(ring.shape[0])):
        mbarrier.invalidate(ring.index(stage))


@gluon.jit
def slot(ring: Shared, turn: gl.tensor) -> Shared:
    """Turns count from 0, and go round the ring."""
    return ring.index((gl.cast(turn, gl.uint32) % ring.shape[0]).to(gl.int32))


@gluon.jit
def await_turn(ring: Shared, turn: gl.tensor, wanted: gl.tensor = True) -> None:
    """Until this turn's barrier has had its arrivals."""
    mbarrier.wait(slot(ring, turn), (gl.cast(turn, gl.uint32) // ring.shape[0] % 2).to(gl.int32), wanted)


@gluon.jit
def announce(ring: Shared, turn: gl.tensor, wanted: gl.tensor = True) -> None:
    """One arrival, once all the warps that share this code have come here."""
    tl.debug_barrier()
    mbarrier.arrive(slot(ring, turn), pred=wanted)


@gluon.jit
def await_room(freed: Shared, turn: gl.tensor) -> None:
    """Until the turn that had this one's buffer is over. A new barrier counts as past its odd phase."""
    await_turn(freed, turn + freed.shape[0])
