"""The one way that kernels are launched, with the compiler options that keep their bits."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

HOPPER = 90
# Gluon is experimental, so its kernels are used only with releases of Triton that have run them.
_GLUON_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")


@dataclass(frozen=True)
class Hardware:
    capability: int
    processors: int
    shared_bytes: int

    @property
    def has_tma(self) -> bool:
        return self.capability >= HOPPER

    @property
    def has_gluon(self) -> bool:
        """Whether the kernels of `hopper/` can run."""
        known = triton.__version__.startswith(_GLUON_RELEASES) and not triton.knobs.runtime.interpret
        return known and self.capability == HOPPER


@cache
def hardware() -> Hardware:
    """The GPU of this process."""
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Hardware(
        driver.get_current_target().arch, properties["multiprocessor_count"], properties["max_shared_mem"]
    )


@dataclass(frozen=True)
class Constants:
    """Hands a frozen record to a kernel as one tl.constexpr argument, whose fields are constexpr too."""

    record: Hashable

    def __getattr__(self, name: str) -> Any:
        return tl.constexpr(getattr(self.record, name))


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Queue `kernel`. It may start before earlier ones end, so until it has waited for the previous one it
    may only read weights and uploads, or use memory that is its alone. One of its programs must wait."""
    kernel[grid](
        *arguments,
        enable_fp_fusion=False,
        enable_reflect_ftz=False,
        launch_pdl=hardware().capability >= HOPPER,
        **options,
    )


def upload(parts: list[NDArray[np.int32]], target: torch.Tensor) -> None:
    """To the start of `target`, in one copy that waits for nothing."""
    # torch keeps a pinned block out of use until the copy that reads it is done.
    size = sum(part.size for part in parts)
    staged = torch.empty(size, dtype=torch.int32, pin_memory=target.is_cuda)
    np.concatenate([part.ravel() for part in parts], out=staged.numpy())
    target[:size].copy_(staged, non_blocking=True)


@triton.jit
def wait_for_previous() -> None:
    if tl.target_info.cuda_capability_geq(9, 0):
        gdc_wait()


@triton.jit
def admit_next() -> None:
    """Let the next kernel start, and fetch its weights, while this one runs."""
    if tl.target_info.cuda_capability_geq(9, 0):
        gdc_launch_dependents()


@triton.jit
def follow_previous() -> None:
    wait_for_previous()
    admit_next()


@triton.jit
def pass_through() -> None:
    """For a short kernel between matrix products. The one before admits it once it has asked for its last
    weights, so the one after can start on its own right away."""
    admit_next()
    wait_for_previous()


@triton.jit
def prefetch(starts: tl.tensor, length: tl.tensor) -> None:
    """Ask the L2 cache for `length` elements, a multiple of 16 bytes, from each of `starts`."""
    if tl.target_info.cuda_capability_geq(9, 0):
        size = length * (starts.dtype.element_ty.primitive_bitwidth // 8)
        ask: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(ask, "=r,l,r", [starts, size], tl.int32, is_pure=False, pack=1)


def ceil_div(a: int, b: int) -> int:
    # triton.cdiv costs microseconds on the host.
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
