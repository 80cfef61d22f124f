"""From hidden states to the logprobs of given tokens, with a few rows of logits at a time in both passes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from samebits.kernels.interface import Truncation
from samebits.workers.execution.sampling import SCORED_ROWS
from samebits.workers.models.decoder import head_logits
from samebits.workers.training.gradients import operand
from samebits.workers.training.registration import kernels_for, operator


def _logits(
    hidden: Tensor, head: Tensor, temperatures: Tensor | None, scale: float
) -> Iterator[tuple[slice, Tensor]]:
    kernels = kernels_for(hidden)
    matrix = kernels.pack(head)
    for start in range(0, len(hidden), SCORED_ROWS):
        rows = slice(start, start + SCORED_ROWS)
        logits = head_logits(kernels, hidden[rows], matrix, scale)
        if temperatures is not None:
            zeros = torch.zeros_like(temperatures[rows])
            logits = kernels.truncate(logits, Truncation(temperatures[rows], zeros.int(), zeros + 1, zeros))
        yield rows, logits


@operator(lambda grad, hidden, head, *_: (hidden.new_empty(hidden.shape), head.new_empty(head.shape)))
def logprobs_backward(
    grad: Tensor, hidden: Tensor, head: Tensor, targets: Tensor, temperatures: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    factors = (grad * scale if temperatures is None else grad * scale / temperatures)[:, None]
    grad_hidden, grad_head = hidden.new_empty(hidden.shape), head.new_zeros(head.shape, dtype=torch.float32)
    weight = operand(head)
    for rows, logits in _logits(hidden, head, temperatures, scale):
        grad_logits = logits.softmax(-1).mul_(-factors[rows])
        grad_logits = operand(grad_logits.scatter_add_(1, targets[rows, None].long(), factors[rows]))
        grad_hidden[rows] = grad_logits @ weight
        grad_head += grad_logits.T @ operand(hidden[rows])
    return grad_hidden, grad_head.to(head.dtype)


@operator(lambda hidden, *_: hidden.new_empty(hidden.shape[0], dtype=torch.float32), logprobs_backward)
def logprobs(
    hidden: Tensor, head: Tensor, targets: Tensor, temperatures: Tensor | None, scale: float
) -> Tensor:
    """fp32 [rows]. `scale` is the model's multiplier of its logits."""
    kernels, chunks = kernels_for(hidden), _logits(hidden, head, temperatures, scale)
    return torch.cat([kernels.logprobs(logits, targets[rows], 0).chosen for rows, logits in chunks])
