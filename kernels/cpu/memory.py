"""Typed pointers for compiled code.

Kernels take addresses, because turning tensors into arrays would cost more than a small kernel does. Nothing
here checks bounds: `address` and its callers vouch for types and shapes.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from samebits.kernels.cpu.jit import instruction

Pointer: TypeAlias = Any

_CACHE_LINE = 64


def address(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int:
    """Where a tensor of this type and shape starts, or 0 for None. The caller passes on its row strides."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_cpu:
        raise ValueError(
            f"Expected {dtype} {list(shape)} on the CPU, "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}."
        )
    if shape[-1] > 1 and tensor.stride(-1) != 1 and tensor.numel():
        raise ValueError("A tensor's last dimension must be contiguous.")
    return tensor.data_ptr()


def _pointer_to(element: Any) -> Callable[[int], Pointer]:
    kind = ir.FloatType() if element == types.float32 else ir.IntType(element.bitwidth)
    convert: Callable[[int], Pointer] = instruction(
        types.CPointer(element)(types.int64),
        lambda builder, start: builder.inttoptr(start, kind.as_pointer()),
    )
    return convert


fp8s = _pointer_to(types.uint8)
bf16s = _pointer_to(types.uint16)
floats = _pointer_to(types.float32)
int32s = _pointer_to(types.int32)
int64s = _pointer_to(types.int64)


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Any:
    """The pointer to `pointer[offset]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.int64), emit


@intrinsic(prefer_literal=True)
def load_tuple(_: Any, pointer: Any, count: Any) -> Any:
    """The first `count` elements, for a constant `count`."""
    result = types.UniTuple(pointer.dtype, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.bitcast(arguments[0], context.get_value_type(result).as_pointer()))

    return result(pointer, count), emit


@intrinsic
def zeros(_: Any, count: Any, dtype: Any) -> Any:
    """Scratch memory, to be given to `release`."""
    result = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = arguments[0].type
        size = builder.mul(arguments[0], word(dtype.instance_type.bitwidth // 8))
        size = builder.and_(builder.add(size, word(_CACHE_LINE)), word(-_CACHE_LINE))
        allocate = ir.FunctionType(cgutils.voidptr_t, [word, word])
        function = cgutils.get_or_insert_function(builder.module, allocate, "aligned_alloc")
        memory = builder.call(function, [word(_CACHE_LINE), size])
        cgutils.memset(builder, memory, size, 0)
        return builder.bitcast(memory, context.get_value_type(result))

    return result(types.int64, dtype), emit


@intrinsic
def release(_: Any, pointers: Any) -> Any:
    """Free a tuple of pointers that `zeros` gave."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        free = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        function = cgutils.get_or_insert_function(builder.module, free, "free")
        for pointer in cgutils.unpack_tuple(builder, arguments[0]):
            builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t)])

    return types.none(pointers), emit
