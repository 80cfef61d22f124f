"""Triton's interpreter, given the GPU's arithmetic, so that a CPU can run the GPU kernels bit for bit.

It checks each kernel's logic and order of operations; only a GPU checks what the compiler makes of them.
`python -m tests.support.triton_interpreter FILE` saves what each case returns.
"""

import os
import sys
import types

os.environ["TRITON_INTERPRET"] = "1"

import numba
import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from samebits.kernels.cuda.kernels import CudaKernels
from tests.support.kernel_cases import CASES
from tests.support.triton_offline import AbsentGpu

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle


def widen(bf16_bits):
    return (bf16_bits.astype(np.uint32) << 16).view(np.float32)


@numba.njit(cache=True)
def exponent(value):
    return -999 if value == 0 else max(int(np.floor(np.log2(abs(value)))), -126)


@numba.njit(cache=True)
def tensor_core(a, b, sums):
    """The dot rule in fp64, where each of its steps is exact."""
    a_exponents, b_exponents = np.empty(a.shape, np.int32), np.empty(b.shape, np.int32)
    for values, exponents in ((a, a_exponents), (b, b_exponents)):
        for index in np.ndindex(values.shape):
            exponents[index] = exponent(values[index]) if np.isfinite(values[index]) else 0
    for i, j in np.ndindex(sums.shape):
        running = sums[i, j]
        for start in range(0, a.shape[1], 16):
            plain, top = running, -133
            for k in range(start, start + 16):
                plain += a[i, k] * b[j, k]
                top = max(top, a_exponents[i, k] + b_exponents[j, k])
            if not np.isfinite(plain):
                running = plain
                continue
            scale = 2.0 ** (25 - max(top, exponent(running)))
            total = np.trunc(running * scale)
            for k in range(start, start + 16):
                total += np.trunc(a[i, k] * b[j, k] * scale)
            total /= scale
            unit = 2.0 ** (max(exponent(total), -126) - 23)
            running = np.float64(np.float32(np.trunc(total / unit) * unit)) + 0.0
        sums[i, j] = running
    return sums


def dot(self, a, b, sums, *precision):
    left, right = (np.ascontiguousarray(widen(bits), np.float64) for bits in (a.data, b.data.T))
    return Handle(tensor_core(left, right, sums.data.astype(np.float64)).astype(np.float32), tl.float32)


def fma(self, x, y, z):
    """In fp64 with the sum rounded to odd, which makes the second rounding harmless."""
    product, addend = x.data.astype(np.float64) * y.data, z.data.astype(np.float64)
    total = product + addend
    part = total - product
    error = (product - (total - part)) + (addend - part)
    even = np.isfinite(total) & (error != 0) & (total.view(np.int64) % 2 == 0)
    total = np.where(even, np.nextafter(total, np.copysign(np.inf, error)), total)
    return Handle(total.astype(np.float32), tl.float32)


def convert(data, source, target, rounding):
    if source == tl.bfloat16:
        return widen(data)
    if source == tl.float8e4nv:
        return torch.tensor(data).view(torch.float8_e4m3fn).float().numpy()
    assert (source, target) == (tl.float32, tl.bfloat16)
    return torch.tensor(data).bfloat16().view(torch.uint16).numpy()


def patch_language_once():
    """The interpreter would patch triton.language again at each call, which takes most of its time."""
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    # Two gaps in Triton 3.6: numpy 2.4 refuses int() of an array, and loop counters are plain ints.
    tl.tensor.__index__ = lambda self: self.handle.data.item()
    tl.constexpr.__rmod__ = lambda self, other: other % self.value
    # In Triton 3.9 a constant less a tensor is a constant, which then cannot be stored.
    less = tl.constexpr.__sub__
    tl.constexpr.__sub__ = lambda self, other: (
        self.value - other if isinstance(other, tl.tensor) else less(self, other)
    )


def prepare():
    triton.runtime.driver.set_active(AbsentGpu(90))
    # The interpreter has no inline assembly, so the kernels take their ways for GPUs without it.
    tl.target_info.cuda_capability_geq = lambda *version: False
    Builder.create_inline_asm = lambda *call: types.SimpleNamespace(get_result=lambda index: None)
    interpreter._convert_float = convert
    Builder.create_dot, Builder.create_fma = dot, fma
    Builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    Builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    patch_language_once()


def main(path):
    prepare()
    with np.errstate(all="ignore"):
        torch.save({name: case(CudaKernels(torch.device("cpu"))) for name, case in CASES.items()}, path)


if __name__ == "__main__":
    main(sys.argv[1])
