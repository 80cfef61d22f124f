"""The logprobs of given tokens, from logits or hidden states, a few rows at a time in both passes."""

from collections.abc import Iterable, Iterator
from itertools import product

import torch
from torch import Tensor

from samebits.errors import RequestError
from samebits.kernels.interface import Truncation
from samebits.workers.execution.sampling import SCORED_ROWS
from samebits.workers.models.decoder import head_logits
from samebits.workers.training.gradients import operand
from samebits.workers.training.packing import resolve_temperatures
from samebits.workers.training.registration import Gradients, kernels_for, operator


def _slices(count: int) -> list[slice]:
    return [slice(start, start + SCORED_ROWS) for start in range(0, count, SCORED_ROWS)]


def _tempered(logits: Tensor, temperatures: Tensor | None) -> Tensor:
    if temperatures is None:
        return logits
    zeros = torch.zeros_like(temperatures)
    return kernels_for(logits).truncate(logits, Truncation(temperatures, zeros.int(), zeros + 1, zeros))


def _checked(targets: Tensor, vocabulary: int) -> Tensor:
    """As int32. The kernels would read outside a row for any other id."""
    if len(outside := targets[(targets < 0) | (targets >= vocabulary)]):
        raise RequestError(f"Token ids are from 0 to {vocabulary - 1}, and one is {int(outside[0])}.", "ids")
    return targets.int().contiguous()


def _logit_gradients(logits: Tensor, targets: Tensor, grad: Tensor, grad_entropy: Tensor | None) -> Tensor:
    shares, grad = logits.softmax(-1), grad[:, None]
    if grad_entropy is None:
        spread = shares.mul_(-grad)
    else:
        terms = torch.special.entr(shares)
        factors = grad + grad_entropy[:, None] * terms.sum(-1, keepdim=True)
        spread = terms.mul_(grad_entropy[:, None]).addcmul_(shares, factors, value=-1)
    return spread.scatter_add_(1, targets[:, None].long(), grad)


def _logits(
    hidden: Tensor, head: Tensor, temperatures: Tensor | None, scale: float, cap: float
) -> Iterator[tuple[slice, Tensor]]:
    kernels = kernels_for(hidden)
    matrix = kernels.pack(head)
    for rows in _slices(len(hidden)):
        logits = head_logits(kernels, hidden[rows], matrix, scale, cap)
        logits = _tempered(logits, None if temperatures is None else temperatures[rows])
        yield rows, logits


@operator(lambda grad, _, hidden, head, *__: (hidden.new_empty(hidden.shape), head.new_empty(head.shape)))
def logprobs_backward(
    grad: Tensor,
    grad_entropy: Tensor | None,
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    temperatures: Tensor | None,
    scale: float,
    cap: float,
) -> tuple[Tensor, Tensor]:
    def through_scaling(x: Tensor) -> Tensor:
        return x * scale if temperatures is None else x * scale / temperatures

    # Entropy is mostly only logged, and then its gradient is zeros.
    bonus = through_scaling(grad_entropy) if grad_entropy is not None and grad_entropy.any() else None
    factors, weight = through_scaling(grad), operand(head)
    grad_hidden, grad_head = hidden.new_empty(hidden.shape), head.new_zeros(head.shape, dtype=torch.float32)
    for rows, logits in _logits(hidden, head, temperatures, scale, cap):
        grad_logits = _logit_gradients(
            logits, targets[rows], factors[rows], None if bonus is None else bonus[rows]
        )
        if cap:
            tanh = logits * (1 / cap if temperatures is None else temperatures[rows, None] / cap)
            grad_logits *= 1 - tanh.square_()
        grad_logits = operand(grad_logits)
        grad_hidden[rows] = grad_logits @ weight
        grad_head += grad_logits.T @ operand(hidden[rows])
    return grad_hidden, grad_head.to(head.dtype)


def _one_a_row(hidden: Tensor, *_: object) -> Tensor:
    return hidden.new_empty(hidden.shape[:-1], dtype=torch.float32)


@operator(_one_a_row, lambda grad, *arguments: logprobs_backward(grad, None, *arguments))
def logprobs(
    hidden: Tensor, head: Tensor, targets: Tensor, temperatures: Tensor | None, scale: float, cap: float
) -> Tensor:
    """fp32 [rows]. `scale` and `cap` are the model's own, for its logits."""
    kernels, chunks = kernels_for(hidden), _logits(hidden, head, temperatures, scale, cap)
    return torch.cat([kernels.logprobs(logits, targets[rows], 0).chosen for rows, logits in chunks])


@operator(lambda hidden, *_: (_one_a_row(hidden), _one_a_row(hidden)), logprobs_backward)
def logprobs_and_entropy(
    hidden: Tensor, head: Tensor, targets: Tensor, temperatures: Tensor | None, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    """No server reports the entropy, so it comes from stock torch."""
    kernels, targets = kernels_for(hidden), _checked(targets, len(head))
    chosen, entropy = _one_a_row(hidden), _one_a_row(hidden)
    for rows, logits in _logits(hidden, head, temperatures, scale, cap):
        chosen[rows] = kernels.logprobs(logits, targets[rows], 0).chosen
        entropy[rows] = torch.special.entr(logits.softmax(-1)).sum(-1)
    return chosen, entropy


def _pieces(logits: Tensor, temperatures: list[float]) -> Iterator[tuple[tuple[int, slice], Tensor]]:
    """A sequence at a time, because joining those of `logits[:, :-1]` would copy them all."""
    for (index, heat), rows in product(enumerate(temperatures), _slices(logits.shape[1])):
        piece = logits[index, rows].contiguous()
        yield (index, rows), _tempered(piece, None if heat == 1 else piece.new_full([len(piece)], heat))


@operator(lambda grad, logits, *_: logits.new_empty(logits.shape))
def chosen_backward(grad: Tensor, logits: Tensor, ids: Tensor, temperatures: list[float]) -> Tensor:
    found = logits.new_empty(logits.shape)
    for at, piece in _pieces(logits, temperatures):
        found[at] = _logit_gradients(piece, ids[at], grad[at] / temperatures[at[0]], None)
    return found


def _chosen_gradients(grad: Tensor, logits: Tensor, ids: Tensor, temperatures: list[float]) -> Gradients:
    return [chosen_backward(grad, logits, ids, temperatures)]


@operator(_one_a_row, _chosen_gradients)
def chosen(logits: Tensor, ids: Tensor, temperatures: list[float]) -> Tensor:
    kernels, ids, found = kernels_for(logits), _checked(ids, logits.shape[-1]), _one_a_row(logits)
    for at, piece in _pieces(logits, temperatures):
        found[at] = kernels.logprobs(piece, ids[at], 0).chosen
    return found


def token_logprobs(logits: Tensor, ids: Tensor, temperature: float | Iterable[float] = 1.0) -> Tensor:
    """The server's log-softmax of fp32 `logits` at `ids`, which are [sequences, tokens] or [tokens].

    A temperature other than 1, for all sequences or for each, gives the server's processed logprobs.
    """
    if logits.dtype != torch.float32:
        raise RequestError(
            f"The logits are {logits.dtype}. Give the fp32 ones of a model from make_exact.", "logits"
        )
    if ids.ndim not in (1, 2) or logits.shape[:-1] != ids.shape or ids.is_floating_point():
        raise RequestError(
            f"Give a whole id for each row of logits, as [sequences, tokens] or [tokens]. The logits are "
            f"{list(logits.shape)}, and the ids {ids.dtype} {list(ids.shape)}.",
            "ids",
        )
    if ids.ndim == 1:
        return token_logprobs(logits[None], ids[None], temperature)[0]
    return chosen(logits, ids.to(logits.device), resolve_temperatures(temperature, len(ids)))
