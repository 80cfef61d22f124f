"""Hand-written backward passes against autograd in float64, on the same inputs."""

import pytest
import torch

from samebits.kernels.attention.base import DeltaShape, DeltaWeights
from samebits.workers.training import attention_gradients, delta_gradients
from tests.support.delta_rule import Tokens

LENGTHS = (70, 1, 2, 55)
POSITIONS = torch.cat([torch.arange(length, dtype=torch.int32) for length in LENGTHS])


def worst_error(found, leaves):
    pairs = zip(found, leaves, strict=True)
    return max((ours - leaf.grad).norm() / leaf.grad.norm() for ours, leaf in pairs)


@pytest.mark.parametrize("log_rate", [-5, 1])
def test_the_gated_delta_rule(monkeypatch, log_rate):
    monkeypatch.setattr(delta_gradients, "CHUNK", 24)
    tokens = Tokens(shape := DeltaShape(2, 4, 16, 32, 4), LENGTHS, alike=0.5, log_rate=log_rate)
    given = [torch.cat(tokens.qkv), torch.cat(tokens.gates), *tokens.weights]
    leaves = [each.double().requires_grad_() for each in given]
    tokens.qkv, tokens.gates = leaves[0].split(LENGTHS), leaves[1].split(LENGTHS)
    tokens.weights = DeltaWeights(*leaves[2:])
    outputs = torch.cat([tokens.expected(sequence) for sequence in range(len(LENGTHS))])
    grad = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
    outputs.backward(grad.double())

    def error(positions):
        return worst_error(delta_gradients.delta_rule(grad, *given, positions, 2, shape.key_size), leaves)

    assert error(POSITIONS) < 1e-4
    assert error(torch.arange(len(POSITIONS))) > 1e-2  # the control: as one sequence


def test_attention_with_a_window_and_sinks(monkeypatch):
    monkeypatch.setattr(attention_gradients, "QUERY_ROWS", 24)
    generator, window, rows = torch.Generator().manual_seed(0), 9, len(POSITIONS)
    sizes = (rows, 4 * 8), (rows, 4, 8), (rows, 2, 8), (rows, 2, 8), (4,)
    grad, *given = (torch.randn(size, generator=generator) for size in sizes)
    queries, keys, values, sinks = leaves = [each.double().requires_grad_() for each in given]
    back = torch.arange(rows)[:, None] - torch.arange(rows)
    seen = (back >= 0) & (back < window) & (back <= POSITIONS[:, None])
    scores = torch.einsum("qhd,khd->hqk", queries, keys.repeat_interleave(2, 1)).masked_fill(
        ~seen, -torch.inf
    )
    shares = torch.cat([scores, sinks[:, None, None].expand(-1, rows, 1)], -1).softmax(-1)[..., :-1]
    torch.einsum("hqk,khd->qhd", shares, values.repeat_interleave(2, 1)).flatten(1).backward(grad.double())

    def error(window):
        return worst_error(
            attention_gradients.mix_backward(grad, *given[:3], POSITIONS, given[3], window), leaves
        )

    assert error(window) < 1e-4
    assert error(window + 1) > 1e-2
