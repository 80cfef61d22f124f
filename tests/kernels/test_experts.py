"""Routing, the experts' matmuls, and combining their outputs."""

import math

import numpy as np
import pytest
import torch

from samebits.kernels.interface import NO_EXPERT, Routing
from tests.support import literal
from tests.support.bits import assert_same_bits
from tests.support.tensors import assert_rounds_to, normal

TOKENS, EXPERTS, SLOTS, WIDTH = 40, 24, 3, 128
ROUTINGS = {
    "softmax": Routing(SLOTS, normalize=True),
    "best of each group": Routing(SLOTS, scale=16.0, groups=4, top_groups=2),
    "sigmoid with a bias": Routing(SLOTS, "sigmoid", True, 2.5, groups=4, top_groups=2, group_leaders=2),
}


def literal_route(logits, routing, bias):
    if routing.scoring == "softmax":
        powers = np.array([literal.exp2(x, literal.FINE) for x in (logits - logits.max()) * literal.LOG2E])
        scores = powers / literal.tree(powers)
    else:
        scores = 1 / np.array([literal.sigmoid_denominator(x, literal.FINE) for x in logits])
    merits = scores if bias is None else scores + bias.numpy()
    leaders = np.sort(merits.reshape(routing.groups, -1))[:, -routing.group_leaders :]
    groups = literal.rank_order(leaders.sum(axis=1))[: routing.top_groups]
    ids = [i for i in literal.rank_order(merits) if i // (EXPERTS // routing.groups) in groups][:SLOTS]
    weights = scores[ids] / (sum(scores[ids]) + np.float32(1e-20)) if routing.normalize else scores[ids]
    return ids, weights * np.float32(routing.scale)


@pytest.mark.parametrize("name", ROUTINGS)
def test_route(kernels, name):
    routing, logits = ROUTINGS[name], torch.randn(TOKENS, EXPERTS) * 2
    logits[0], logits[1:10] = 0.5, logits[1:10].round()
    bias = torch.randint(3, (EXPERTS,)) / 8 if routing.scoring == "sigmoid" else None
    placed_bias = None if bias is None else bias.to(kernels.device)
    ids, weights = kernels.route(logits.to(kernels.device), routing, placed_bias)

    exact_ids, exact = zip(*(literal_route(row, routing, bias) for row in logits.numpy()), strict=True)
    assert ids.tolist() == list(exact_ids)
    assert_same_bits(weights, torch.from_numpy(np.array(exact)))

    scores = logits.double().softmax(1) if routing.scoring == "softmax" else logits.double().sigmoid()
    chosen = scores.gather(1, ids.cpu().long())
    chosen /= chosen.sum(1, keepdim=True) if routing.normalize else 1
    torch.testing.assert_close(weights.cpu().double(), chosen * routing.scale, rtol=2e-6, atol=0)


@pytest.mark.parametrize("name", ["softmax", "best of each group"])
def test_route_stays_in_range_for_non_finite_logits(kernels, name):
    logits = torch.randn(TOKENS, EXPERTS)
    logits[0], logits[1], logits[2, 5], logits[3, 5] = math.nan, -math.inf, math.nan, math.inf
    ids, _ = kernels.route(logits.to(kernels.device), ROUTINGS[name])
    assert ids.min() >= 0 and ids.max() < EXPERTS


@pytest.mark.parametrize("fp8", [False, True])
def test_each_slot_gets_the_bits_of_its_experts_own_matmul(kernels, fp8):
    ids = torch.randint(1, EXPERTS - 1, (TOKENS, SLOTS), dtype=torch.int32)
    ids[:, 0], ids[::7, 1] = 5, NO_EXPERT
    parts = [normal(EXPERTS, WIDTH, WIDTH) / 8]
    if fp8:
        parts = [parts[0].to(torch.float8_e4m3fn), torch.rand(EXPERTS, WIDTH, 1)]
    x = normal(TOKENS, SLOTS, WIDTH).to(kernels.device)
    stack, groups = kernels.pack(*parts), kernels.group(ids.to(kernels.device), EXPERTS)
    plain = kernels.expert_linear(x, stack, groups).cpu()
    gated = kernels.expert_gated_linear(x[:, 0], stack, groups).cpu()
    for expert in range(EXPERTS):
        weight, (tokens, slots) = kernels.pack(*(part[expert] for part in parts)), torch.where(ids == expert)
        dense = kernels.linear(x.flatten(0, 1), weight).view(x.shape).cpu()
        assert_same_bits(plain[tokens, slots], dense[tokens, slots])
        assert_same_bits(gated[tokens, slots], kernels.gated_linear(x[:, 0], weight).cpu()[tokens])


@pytest.mark.parametrize("with_shared", [False, True])
def test_combine(kernels, with_shared):
    outputs, weights, shared = normal(TOKENS, SLOTS, WIDTH), torch.rand(TOKENS, SLOTS), normal(TOKENS, WIDTH)
    # The first token's large outputs cancel, which shows the order of the sum.
    outputs[0, 0] *= 2**18
    outputs[0, 2], weights[0, 2] = -outputs[0, 0], weights[0, 0]
    shared *= with_shared
    arguments = (outputs, weights, shared)[: 2 + with_shared]
    out = kernels.combine(*(argument.to(kernels.device) for argument in arguments))
    expected = torch.einsum("tsw,ts->tw", outputs.double(), weights.double()) + shared.double()
    assert_rounds_to(out[1:], expected[1:])

    exact = [0] * WIDTH
    for weight, output in zip(weights[0].tolist(), outputs[0].tolist(), strict=True):
        exact = [literal.fma(weight, value, total) for value, total in zip(output, exact, strict=True)]
    assert_same_bits(out[0], (torch.tensor(exact) + shared[0].float()).bfloat16())
