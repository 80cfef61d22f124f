"""The backward pass of attention, in stock torch. It recomputes the scores, and never holds them all."""

import torch
from torch import Tensor
from torch.nn import functional

from samebits.kernels.stock.attention import turned
from samebits.workers.training.gradients import linearize, rms
from samebits.workers.training.registration import Gradients, operator

QUERY_ROWS = 256  # how many rows of scores exist at once, without FlashAttention
_FLASH_SIZES = range(8, 193, 8)  # the head sizes that its backward pass takes on every GPU


def attend_heads(
    grad: Tensor,
    qkv: Tensor,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    sinks: Tensor | None,
    rotary: Tensor,
    positions: Tensor,
    epsilon: float,
    scale: float,
    heads: int,
    kv_heads: int,
    window: int,
    value_norm: bool,
) -> Gradients:
    angles = _angles(rotary, positions)

    def smooth(qkv: Tensor, query_gain: Tensor | None, key_gain: Tensor | None) -> list[Tensor]:
        by_head = torch.unflatten(qkv, 1, (heads + 2 * kv_heads, -1))
        queries, keys, values = torch.split(by_head, [heads, kv_heads, kv_heads], dim=1)
        if query_gain is not None and key_gain is not None:
            queries, keys = rms(queries, query_gain, epsilon), rms(keys, key_gain, epsilon)
        if value_norm:
            values = functional.rms_norm(values, values.shape[-1:], eps=epsilon)
        return [_turn(queries, angles[:, -2:]) * scale, _turn(keys, angles[:, :2]), values]

    (queries, keys, values), pull_back = linearize(smooth, qkv, query_gain, key_gain)
    *found, grad_sinks = mix_backward(grad, queries, keys, values, positions, sinks, window)
    return [*pull_back(*found), None if sinks is None else grad_sinks]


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
        # Not einsum, whose batched product inductor cannot lower while the number of rows is unknown.
        plain_keys, values = (
            torch.unflatten(latent @ up.flatten(0, 1).T, 1, (heads, -1)) for up in (key_up.mT, value_up)
        )
        return [
            torch.cat([queries[..., :plain_size], _turn(queries[..., plain_size:], angles)], dim=-1) * scale,
            torch.cat([plain_keys, turned_key], dim=-1),
            values,
        ]

    (scaled, keys, values), pull_back = linearize(smooth, queries, latents, gain, key_up, value_up)
    return pull_back(*mix_backward(grad, scaled, keys, values, positions, None, 0)[:3])


def _angles(rotary: Tensor, positions: Tensor) -> Tensor:
    return rotary.index_select(0, positions.to(rotary.device, non_blocking=True)).view(torch.float32)


def _turn(x: Tensor, angles: Tensor) -> Tensor:
    return turned(x, angles.to(x.dtype))


def _like_inputs(grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor, *_: object) -> Gradients:
    sinks = queries.new_empty(queries.shape[1], dtype=torch.float32)
    return *(x.new_empty(x.shape) for x in (queries, keys, values)), sinks


# An operator, because its loop depends on the lengths.
@operator(_like_inputs)
def mix_backward(
    grad: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    sinks: Tensor | None,
    window: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of softmax(queries . keys) . values, causal within each sequence. Each is [rows, its heads, size]."""
    grad_sinks = queries.new_zeros(queries.shape[1], dtype=torch.float32)
    plain = sinks is None and not window
    if keys.is_cuda and plain and keys.shape[2] in _FLASH_SIZES and values.shape[2] <= keys.shape[2]:
        found = by_flash_attention(grad, queries, keys, values, positions)
    else:
        found = by_slices(
            grad,
            queries.float(),
            keys.float(),
            values.float(),
            positions,
            window,
            None if sinks is None else (sinks, grad_sinks),
        )
    grad_queries, grad_keys, grad_values = (x.to(keys.dtype).contiguous() for x in found)
    return grad_queries, grad_keys, grad_values, grad_sinks


def by_flash_attention(
    grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """In bf16, by torch's own kernels for packed sequences. Autograd is off within an operator."""
    on_host, value_size = positions.cpu(), values.shape[2]
    bounds = functional.pad((on_host == 0).nonzero()[:, 0], (0, 1), value=len(on_host))
    bounds, longest = bounds.int().to(keys.device, non_blocking=True), int(on_host.max()) + 1
    grad = grad.reshape(len(grad), -1, value_size)
    if missing := keys.shape[2] - value_size:  # the kernels take one size, and MLA's values are narrower
        grad, values = functional.pad(grad, (0, missing)), functional.pad(values, (0, missing))
    grad, *inputs = (x.contiguous() for x in (grad, queries, keys, values))
    layout = (bounds, bounds, longest, longest, 0.0, True)  # no dropout, and causal
    aten = torch.ops.aten
    mixed, log_sums, *random_state, _ = aten._flash_attention_forward(*inputs, *layout, False, scale=1.0)
    found = aten._flash_attention_backward(grad, *inputs, mixed, log_sums, *layout, *random_state, scale=1.0)
    return found[0], found[1], found[2][..., :value_size]


def by_slices(
    grad: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    window: int = 0,
    sinks: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """In fp32, a few query rows at a time. `sinks` come with a tensor that their gradient is added to."""
    grad_queries, grad_keys, grad_values = (x.new_zeros(x.shape) for x in (queries, keys, values))
    count, kv_heads, _ = keys.shape
    rows = torch.arange(count, device=keys.device)
    positions = positions.clamp(max=window - 1) if window else positions
    first_rows = rows - positions.to(keys.device)
    for start, position in zip(range(0, count, QUERY_ROWS), positions[::QUERY_ROWS].tolist(), strict=True):
        own, seen = slice(start, start + QUERY_ROWS), slice(start - position, start + QUERY_ROWS)
        # q: query row, k: key row, h: key head, g: query head within its group
        asking = torch.unflatten(queries[own], 1, (kv_heads, -1))
        grad_mixed = grad[own].float().reshape(*asking.shape[:-1], -1)
        hidden = (rows[seen] > rows[own, None]) | (rows[seen] < first_rows[own, None])
        scores = torch.einsum("qhgd,khd->hgqk", asking, keys[seen]).masked_fill_(hidden, -torch.inf)
        shares = scores.softmax(-1)
        if sinks is not None:
            sunk = (sinks[0].view(kv_heads, -1, 1) - scores.logsumexp(-1)).sigmoid()[..., None]
            shares *= 1 - sunk
        grad_scores = torch.einsum("qhgd,khd->hgqk", grad_mixed, values[seen]).mul_(shares)
        totals = grad_scores.sum(-1, keepdim=True)
        grad_scores.addcmul_(shares, totals, value=-1)
        if sinks is not None:
            sinks[1].sub_((sunk * totals).sum((2, 3)).flatten())
        grad_queries[own] = torch.einsum("hgqk,khd->qhgd", grad_scores, keys[seen]).flatten(1, 2)
        grad_keys[seen] += torch.einsum("hgqk,qhgd->khd", grad_scores, asking)
        grad_values[seen] += torch.einsum("hgqk,qhgd->khd", shares, grad_mixed)
    return grad_queries, grad_keys, grad_values
