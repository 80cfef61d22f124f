"""Triton without a GPU: a driver that names a target, so that kernels compile and never launch.

`python -m tests.support.triton_offline CAPABILITY FOLDER [portable]` summarises each kernel.
"""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

SHARED_BYTES = {80: 166912, 89: 101376, 90: 232448, 100: 232448}


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability
        self.utils = self

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"multiprocessor_count": 132, "max_shared_mem": SHARED_BYTES[self.capability]}


def compile_instead_of_launching(capability):
    """Returns the dictionary that compiled kernels will be added to."""
    triton.runtime.driver.set_active(AbsentGpu(capability))
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    return compiled


@triton.jit
def careless_divide(x):
    """The control: Triton's own divide is approximate."""
    tl.store(x, 3.0 / tl.load(x))


def launch_rare_tiles():
    """The table has these only for shapes that would take the interpreter too long."""
    from samebits.kernels.cuda.tiles import fitted
    from tests.support import kernel_cases
    from tests.support.one_tile import IN_GROUP, PERSISTENT, OneTile, many_tiles, many_tiles_of_experts

    kernel_cases.linear(OneTile(fitted(IN_GROUP, fp8=True), "cpu"), tokens=1, rows=16, columns=1024, fp8=True)
    kernel_cases.linear(
        OneTile(fitted(replace(IN_GROUP, tokens=32, rows=16), fp8=False), "cpu"), 40, 16, 1024
    )
    persistent = OneTile(fitted(PERSISTENT, fp8=False), "cpu")
    list(many_tiles(persistent))
    list(many_tiles_of_experts(persistent))


def disassembled(kernel, folder):
    (path := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)
    path.unlink()
    return sass


def main(capability, folder, portable):
    from samebits.kernels.cuda.kernels import CudaKernels
    from samebits.kernels.cuda.launch import Hardware
    from samebits.kernels.cuda.peers.write import write
    from tests.support.kernel_cases import CASES

    if portable:
        Hardware.has_gluon = False
    compiled = compile_instead_of_launching(capability)
    for case in CASES.values():
        case(CudaKernels(torch.device("cpu")))
    # No case has this one, since it needs the peers' memory.
    write(torch.zeros(2, 3, 4), torch.zeros(2, 3).int(), torch.zeros(2).long(), 0, 0, 16)
    launch_rare_tiles()
    careless_divide[(1,)](torch.ones(1))
    for key, kernel in compiled.items():
        summary = {"name": kernel.name, "shared": kernel.metadata.shared, "ptx": kernel.asm["ptx"]}
        if capability == 90 and ("wgmma" in summary["ptx"] or "mbarrier" in summary["ptx"]):
            summary["sass"] = disassembled(kernel, folder)
        (folder / f"{key}.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), "portable" in sys.argv[3:])
