"""The backward pass of attention, in stock fp32 torch. It recomputes the scores, a few rows at a time."""

import torch
from torch import Tensor

from samebits.workers.training.gradients import linearize, rms
from samebits.workers.training.registration import Gradients, operator

QUERY_ROWS = 256  # how many rows of scores exist at once


def attend_heads(
    grad: Tensor,
    qkv: Tensor,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    rotary: Tensor,
    positions: Tensor,
    epsilon: float,
    scale: float,
    heads: int,
    kv_heads: int,
) -> Gradients:
    angles = _angles(rotary, positions)

    def smooth(qkv: Tensor, query_gain: Tensor | None, key_gain: Tensor | None) -> list[Tensor]:
        by_head = torch.unflatten(qkv, 1, (heads + 2 * kv_heads, -1))
        queries, keys, values = torch.split(by_head, [heads, kv_heads, kv_heads], dim=1)
        if query_gain is not None and key_gain is not None:
            queries, keys = rms(queries, query_gain, epsilon), rms(keys, key_gain, epsilon)
        return [_turn(queries, angles) * scale, _turn(keys, angles), values]

    (queries, keys, values), pull_back = linearize(smooth, qkv, query_gain, key_gain)
    return pull_back(*mix_backward(grad, queries, keys, values, positions))


def attend_latents(
    grad: Tensor,
    queries: Tensor,
    latents: Tensor,
    gain: Tensor,
    key_up: Tensor,
    value_up: Tensor,
    rotary: Tensor,
    positions: Tensor,
    epsilon: float,
    scale: float,
) -> Gradients:
    """Through the form with a key and a value for each head, which costs less than the absorbed one."""
    angles = _angles(rotary, positions)
    heads, latent_size, plain_size = key_up.shape

    def smooth(
        queries: Tensor, latents: Tensor, gain: Tensor, key_up: Tensor, value_up: Tensor
    ) -> list[Tensor]:
        latent = rms(latents[:, :latent_size], gain, epsilon)
        turned_key = _turn(latents[:, None, latent_size:], angles).expand(-1, heads, -1)
        return [
            torch.cat([queries[..., :plain_size], _turn(queries[..., plain_size:], angles)], dim=-1) * scale,
            torch.cat([torch.einsum("tl,hlp->thp", latent, key_up), turned_key], dim=-1),
            torch.einsum("tl,hvl->thv", latent, value_up),
        ]

    (scaled, keys, values), pull_back = linearize(smooth, queries, latents, gain, key_up, value_up)
    return pull_back(*mix_backward(grad, scaled, keys, values, positions))


def _angles(rotary: Tensor, positions: Tensor) -> Tensor:
    return rotary.index_select(0, positions.to(rotary.device)).view(torch.float32)


def _turn(x: Tensor, angles: Tensor) -> Tensor:
    (low, high), (cos, sin) = x.chunk(2, dim=-1), angles.chunk(2, dim=1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


# An operator, because its loop depends on the lengths.
@operator(lambda grad, *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]))
def mix_backward(
    grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Of softmax(queries . keys) . values, causal within each sequence. Each is [rows, its heads, size]."""
    grad_queries, grad_keys, grad_values = (x.new_zeros(x.shape) for x in (queries, keys, values))
    count, kv_heads, _ = keys.shape
    rows = torch.arange(count, device=keys.device)
    first_rows = rows - positions.to(keys.device)
    for start, position in zip(range(0, count, QUERY_ROWS), positions[::QUERY_ROWS].tolist(), strict=True):
        own, seen = slice(start, start + QUERY_ROWS), slice(start - position, start + QUERY_ROWS)
        # q: query row, k: key row, h: key head, g: query head within its group
        asking = torch.unflatten(queries[own], 1, (kv_heads, -1))
        grad_mixed = grad[own].float().reshape(*asking.shape[:-1], -1)
        hidden = (rows[seen] > rows[own, None]) | (rows[seen] < first_rows[own, None])
        shares = (
            torch.einsum("qhgd,khd->hgqk", asking, keys[seen]).masked_fill_(hidden, -torch.inf).softmax(-1)
        )
        grad_scores = torch.einsum("qhgd,khd->hgqk", grad_mixed, values[seen]).mul_(shares)
        grad_scores.addcmul_(shares, grad_scores.sum(-1, keepdim=True), value=-1)
        grad_queries[own] = torch.einsum("hgqk,khd->qhgd", grad_scores, keys[seen]).flatten(1, 2)
        grad_keys[seen] += torch.einsum("hgqk,qhgd->khd", grad_scores, asking)
        grad_values[seen] += torch.einsum("hgqk,qhgd->khd", shares, grad_mixed)
    return grad_queries, grad_keys, grad_values
