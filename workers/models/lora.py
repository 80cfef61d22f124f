"""LoRA is merged into the weights, in a server and in a trainer alike. So it needs no kernel of its own."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from samebits.kernels.arithmetic import DOT_GROUP
from samebits.kernels.interface import KernelSet


def merge_lora(
    kernels: KernelSet[Any], weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float
) -> Tensor:
    """bf16(W + scale * dot(B, A)), with W, A and B rounded to bf16 first.

    W is [rows, columns], A is [rank, columns] and B is [rows, rank]. A row of the result depends only on that
    row of W and of B, so a rank can merge its own share.
    """
    # The zeros that `dot` would add itself. With them, a GPU's rows are aligned at any rank.
    zeros = (0, -len(lora_a) % DOT_GROUP)
    left, right = (functional.pad(x.bfloat16(), zeros).contiguous() for x in (lora_b, lora_a.T))
    update = kernels.linear(left, kernels.pack(right), torch.float32)
    return update.mul_(scale).add_(weight.bfloat16()).bfloat16()
