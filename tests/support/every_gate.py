"""The products' silu against the correctly rounded divide that it stands for, on every bf16.

`python -m tests.support.every_gate DEVICE [control]` prints how many differ. A CPU interprets the kernel.
"""

import sys

if sys.argv[1] == "cpu":
    from tests.support import triton_interpreter

    triton_interpreter.prepare()

import torch
import triton
import triton.language as tl

from samebits.kernels.cuda import elementary
from samebits.kernels.cuda.elementary import over_one_plus_exp, silu
from samebits.kernels.cuda.launch import launch


@triton.jit
def both(gates, quick, divided):
    places = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    gate = tl.load(gates + places)
    tl.store(quick + places, silu(gate))
    tl.store(divided + places, over_one_plus_exp(gate.to(tl.float32), gate.to(tl.float32), False))


if "control" in sys.argv:
    elementary._JUST_OVER_ONE = tl.constexpr(1.0)
gates = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=sys.argv[1]).view(torch.bfloat16)
quick, divided = (torch.empty_like(gates, dtype=torch.float32) for _ in range(2))
launch(both, (64,), gates, quick, divided)
assert torch.equal(quick.isnan(), gates.isnan()) and torch.equal(divided.isnan(), gates.isnan())
print(int((quick.view(torch.int32) != divided.view(torch.int32))[~gates.isnan()].sum()))
