"""The backward pass of Gated DeltaNet, in stock torch and fp32.

The packed rows are taken as one sequence whose decay is 0 wherever a new one starts. Only the states and
their gradients need a loop over chunks.
"""

import torch
from torch import Tensor
from torch.nn import functional

from samebits.kernels.arithmetic import L2_EPSILON
from samebits.workers.training.gradients import linearize
from samebits.workers.training.registration import Gradients, operator

CHUNK = 64


def delta_rule(
    grad: Tensor,
    qkv: Tensor,
    gates: Tensor,
    taps: Tensor,
    log_rates: Tensor,
    step_biases: Tensor,
    positions: Tensor,
    key_heads: int,
    key_size: int,
) -> Gradients:
    positions, value_heads = positions.to(qkv.device, non_blocking=True), len(log_rates)
    width = key_heads * key_size

    def unit(x: Tensor) -> Tensor:
        heads = torch.unflatten(x, 1, (key_heads, key_size))
        heads = heads * (heads.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt()
        return heads.repeat_interleave(value_heads // key_heads, dim=1)

    def smooth(qkv: Tensor, gates: Tensor, taps: Tensor, log_rates: Tensor, biases: Tensor) -> list[Tensor]:
        weights, rows = taps.view(qkv.shape[1], -1).flip(1), qkv.shape[0]
        convolved = qkv * weights[:, 0]
        for back in range(1, weights.shape[1]):
            earlier = functional.pad(qkv, (0, 0, back, 0))[:rows] * (positions >= back)[:, None]
            convolved = convolved + earlier * weights[:, back]
        queries, keys, values = functional.silu(convolved).tensor_split([width, 2 * width], dim=1)
        writes, forgets = gates.chunk(2, dim=1)
        log_decays = -log_rates.exp() * functional.softplus(forgets + biases)
        values = torch.unflatten(values, 1, (value_heads, -1))
        return [unit(queries) * key_size**-0.5, unit(keys), values, writes.sigmoid(), log_decays]

    inputs, pull_back = linearize(smooth, *(x.float() for x in (qkv, gates, taps, log_rates, step_biases)))
    queries, keys, values, betas, log_decays = inputs
    return pull_back(*recurrence_backward(grad, queries, keys, values, betas, log_decays, positions))


def _in_chunks(x: Tensor) -> Tensor:
    """From [rows, heads, size] to [chunks, heads, CHUNK, size]."""
    padded = functional.pad(x.float(), (0, 0, 0, 0, 0, -len(x) % CHUNK))
    return torch.unflatten(padded, 0, (-1, CHUNK)).transpose(1, 2)


def _rows(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


# An operator, because its loops depend on the number of rows.
@operator(lambda grad, *inputs: tuple(x.new_empty(x.shape) for x in inputs[:5]))
def recurrence_backward(
    grad: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    betas: Tensor,
    log_decays: Tensor,
    positions: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    q, k, v, beta, grad_out = map(
        _in_chunks, (queries, keys, values, betas[..., None], grad.reshape(values.shape))
    )
    # In fp64, since differences of these sums matter.
    logs = _in_chunks(log_decays[..., None]).double().cumsum(2)
    starts = _in_chunks((positions == 0)[:, None, None]).cumsum(2)
    fades = ((logs - logs.mT).float().clamp(max=0).exp() * (starts == starts.mT)).tril()
    kept, to_end = logs.float().exp() * (starts == 0), fades[..., -1, :, None]
    links, mixer = (k @ k.mT * fades).tril(-1), q @ k.mT * fades
    identity = torch.eye(CHUNK, device=q.device).expand_as(links)
    inverse = torch.linalg.solve_triangular(beta * links, identity, upper=False, unitriangular=True)

    # A chunk's updates are `fresh - recall @ state`.
    fresh, recall, faded_keys = inverse @ (beta * v), inverse @ (beta * kept * k), to_end * k
    states = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1])
    for chunk in range(len(q) - 1):
        updates = fresh[chunk] - recall[chunk] @ states[chunk]
        states[chunk + 1] = kept[chunk, :, -1:] * states[chunk] + faded_keys[chunk].mT @ updates
    updates, grad_read, grad_updates = fresh - recall @ states, kept * grad_out, mixer.mT @ grad_out
    grad_next, from_queries = torch.zeros_like(states), q.mT @ grad_read  # of the state after each chunk
    for chunk in range(len(q) - 1, 0, -1):
        whole = grad_updates[chunk] + faded_keys[chunk] @ grad_next[chunk]
        carried = kept[chunk, :, -1:] * grad_next[chunk] + from_queries[chunk]
        grad_next[chunk - 1] = carried - recall[chunk].mT @ whole

    by_state, recalled = faded_keys @ grad_next, k @ states
    grad_errors = inverse.mT @ (grad_updates + by_state)
    grad_system, grad_mixer = -(grad_errors @ updates.mT).tril(-1), grad_out @ updates.mT
    grad_v = beta * grad_errors
    grad_beta = _rows(grad_errors * (v - kept * recalled)) + _rows(grad_system * links)
    grad_recalled, grad_kk, grad_qk = -kept * grad_v, beta * grad_system * fades, grad_mixer * fades
    grad_q = grad_read @ states.mT + grad_qk @ k
    grad_k = grad_recalled @ states.mT + grad_qk.mT @ q + (grad_kk + grad_kk.mT) @ k
    grad_k += to_end * updates @ grad_next.mT
    pairs, ends = beta * grad_system * links + grad_mixer * mixer, _rows(by_state * updates)
    grad_logs = _rows(pairs - pairs.mT) + _rows(grad_read * (q @ states) + grad_recalled * recalled) - ends
    grad_logs[:, :, -1] += ends.sum(2) + kept[:, :, -1] * _rows((grad_next * states).flatten(2))

    def like(x: Tensor, chunks: Tensor) -> Tensor:
        return chunks.transpose(1, 2).flatten(0, 1)[: len(x)].reshape(x.shape).contiguous()

    grad_decays = like(log_decays, grad_logs.flip(2).cumsum(2).flip(2))
    return (
        like(queries, grad_q),
        like(keys, grad_k),
        like(values, grad_v),
        like(betas, grad_beta),
        grad_decays,
    )
