"""The CPU's matrix product against torch's in fp32, in one run."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from samebits.deploy.bench.command import count
from samebits.deploy.bench.machine import device_name
from samebits.kernels.cpu.kernels import CpuKernels

_RUNS = 15


def _seconds(product: Callable[[], object]) -> float:
    product()  # wakes its threads, and lets those of the other side fall asleep
    time.sleep(0.02)
    start = time.perf_counter()
    product()
    return time.perf_counter() - start


def rates(rows: int, size: int) -> list[float]:
    """Multiply-adds a second, for samebits and for torch. They take turns."""
    kernels = CpuKernels(torch.device("cpu"))
    x, weight = torch.randn(rows, size).bfloat16(), torch.randn(size, size).bfloat16()
    products = [
        partial(kernels.linear, x, kernels.pack(weight)),
        partial(torch.nn.functional.linear, x.float(), weight.float()),
    ]
    runs = [[_seconds(product) for product in products] for _ in range(_RUNS)]
    return [rows * size * size / statistics.median(seconds) for seconds in zip(*runs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--size", type=count, default=4096, help="of the square weight (default: 4096)")
    size = parser.parse_args().size
    print(f"{device_name('cpu')}, 10^9 multiply-adds a second\n\nthreads  rows  samebits  torch  ratio")
    for threads in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        for rows in (1, 64):
            ours, theirs = rates(rows, size)
            print(f"{threads:7}  {rows:4}  {ours / 1e9:8.1f}  {theirs / 1e9:5.1f}  {ours / theirs:5.2f}")


if __name__ == "__main__":
    main()
