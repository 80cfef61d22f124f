"""How a kernel becomes a `torch.library` operator: opaque to torch.compile, and known to autograd."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from samebits.kernels.interface import KernelSet
from samebits.kernels.sets import kernel_set

P = ParamSpec("P")
R = TypeVar("R")

Gradients = Sequence[Tensor | None]


def kernels_for(x: Tensor) -> KernelSet[Any]:
    return kernel_set(x.device, invariant=True)


def operator(
    like: Callable[..., object], gradients: Callable[..., Gradients] | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Registers a function as `torch.ops.samebits.<its name>`. Its first argument decides the device.

    `like` takes the same arguments, and gives empty tensors like the outputs. `gradients` takes the outputs'
    gradients and then the arguments, and gives the gradients of the first arguments.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def on_its_device(*arguments: Any) -> R:
            with torch.cuda.device(arguments[0].get_device()):  # Triton launches on the current one
                return cast(Callable[..., R], function)(*arguments)

        registered = torch.library.custom_op(f"samebits::{function.__name__}", on_its_device, mutates_args=())
        registered.register_fake(like)
        if gradients is not None:
            registered.register_autograd(_backward_by(gradients), setup_context=_keep_arguments)
        return cast(Callable[P, R], registered)

    return register


def _keep_arguments(ctx: Any, inputs: Sequence[object], output: object) -> None:
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
    ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]


def _backward_by(gradients: Callable[..., Gradients]) -> Callable[..., Gradients]:
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        arguments = [constant if tensor is None else tensor for tensor, constant in pairs]
        found = gradients(*grads, *arguments)
        return (*found, *[None] * (len(arguments) - len(found)))

    return once_differentiable(backward)
