"""Which implementation of the operations serves a device."""

from typing import Any

import torch

from samebits.kernels.interface import KernelSet


def kernel_set(device: torch.device, invariant: bool) -> KernelSet[Any]:
    """Imports only the set that it returns, so a CPU never loads Triton and a GPU never loads numba."""
    if not invariant:
        from samebits.kernels.stock.kernels import StockKernels

        return StockKernels(device)
    if device.type == "cuda":
        from samebits.kernels.cuda.kernels import CudaKernels

        return CudaKernels(device)
    from samebits.kernels.cpu.kernels import CpuKernels

    return CpuKernels(device)
