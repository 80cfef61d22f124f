"""Truncation, draws and logprobs."""

import itertools
import math

import numpy as np
import pytest
import torch

from samebits.kernels.interface import GREEDY, NO_TOKEN, Truncation
from tests.support import literal
from tests.support.bits import assert_same_bits

VOCABULARY = 300
# (temperature, top-k, top-p, min-p)
SETTINGS = list(itertools.product((0.05, 1.3), (0, 1, 7, 1000), (1e-12, 0.6, 0.999, 1), (0, 0.1, 1)))


def truncation(kernels, settings):
    dtypes = (torch.float32, torch.int32, torch.float32, torch.float32)
    columns = zip(zip(*settings, strict=True), dtypes, strict=True)
    return Truncation(*(torch.tensor(c, dtype=dtype, device=kernels.device) for c, dtype in columns))


def truncate(kernels, logits, settings):
    return kernels.truncate(logits.to(kernels.device), truncation(kernels, settings))


def random_noise(kernels, rows):
    return torch.randint(2**63 - 1, (rows,)).to(kernels.device)


def tied_logits():
    logits = (torch.randn(VOCABULARY) * 4).round() / 2
    logits[torch.randint(VOCABULARY, (20,))] = -math.inf
    logits[[200, 17]] = logits.max()
    return logits


def kept_by_sorting(z, weights, top_k, top_p, min_p):
    kept = literal.rank_order(z)[: top_k or None]
    kept = [i for i in kept if weights[i] >= int(np.float32(min_p) * 2.0**40)]
    if top_p == 1:
        return kept
    target = max(1, int(np.float32(top_p) * 2.0**32) * sum(weights[i] for i in kept) // 2**32)
    return kept[: 1 + sum(total < target for total in itertools.accumulate(weights[i] for i in kept))]


@pytest.mark.parametrize("make", [tied_logits, lambda: torch.randn(VOCABULARY) * 3], ids=["tied", "distinct"])
def test_truncation_keeps_what_sorting_keeps(kernels, make):
    logits = make()
    out = truncate(kernels, logits.repeat(len(SETTINGS), 1), SETTINGS)
    scaled = {setting[0]: logits.numpy() * (1 / np.float32(setting[0])) for setting in SETTINGS}
    weights = {temperature: literal.weights(z) for temperature, z in scaled.items()}
    for row, (temperature, *limits) in zip(out, SETTINGS, strict=True):
        kept = kept_by_sorting(scaled[temperature], weights[temperature], *limits)
        expected = np.full(VOCABULARY, -np.inf, np.float32)
        expected[kept] = scaled[temperature][kept]
        assert_same_bits(row, torch.from_numpy(expected))


def drawn_by_the_page(z, weights, u, top_k, top_p, min_p):
    """The token, and how many picks it took."""
    left, kept = (kept_by_sorting(z, weights, top_k, share, min_p) for share in (1, top_p))
    picks = 0
    while True:
        picks += 1
        ids = sorted(left)
        totals = list(itertools.accumulate(weights[i] for i in ids))
        token = ids[sum(total <= u * totals[-1] >> 63 for total in totals)]
        if token in kept:
            return token, picks
        left = left[: left.index(token)]
        h = (u + 0x9E3779B97F4A7C15) % 2**64
        h = (h ^ h >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        h = (h ^ h >> 27) * 0x94D049BB133111EB % 2**64
        u = (h ^ h >> 31) >> 1


def test_truncated_draws_follow_the_literal_page(kernels):
    logits, noise = tied_logits(), random_noise(kernels, len(SETTINGS))
    rows = logits.repeat(len(SETTINGS), 1).to(kernels.device)
    scaled = {setting[0]: logits.numpy() * (1 / np.float32(setting[0])) for setting in SETTINGS}
    weights = {temperature: literal.weights(z) for temperature, z in scaled.items()}
    expected = [
        drawn_by_the_page(scaled[temperature], weights[temperature], u, *limits)
        for u, (temperature, *limits) in zip(noise.tolist(), SETTINGS, strict=True)
    ]
    tokens, picks = zip(*expected, strict=True)
    assert kernels.draw(rows, noise, truncation(kernels, SETTINGS)).tolist() == list(tokens)
    assert max(picks) > 2


def test_ties_go_to_the_lower_id(kernels):
    logits = torch.full((2, VOCABULARY), -1.0)
    logits[0, [250, 9, 40]] = 3
    logits[1, [5, 6, 290]] = torch.tensor([-0.0, 0.0, -0.0])
    logits = logits.to(kernels.device)
    tokens = kernels.draw(logits, None)
    assert tokens.tolist() == [9, 5]
    assert kernels.draw(logits, torch.full((2,), GREEDY, device=kernels.device)).tolist() == [9, 5]
    assert kernels.logprobs(logits, tokens, 5).top_ids.tolist() == [[9, 40, 250, 0, 1], [5, 6, 290, 0, 1]]


def test_draws_and_logprobs_follow_the_literal_page(kernels):
    logits = tied_logits()
    logits[[0, -1]] = -math.inf
    totals = list(itertools.accumulate(literal.weights(logits.numpy())))
    # Both sides of the place where token 17 ends, and both ends of the range.
    edge = -(-totals[17] * 2**63 // totals[-1])
    noise = [0, edge - 1, edge, 2**63 - 1, *random_noise(kernels, 60).tolist()]
    rows = logits.repeat(len(noise), 1).to(kernels.device)
    tokens = kernels.draw(rows, torch.tensor(noise, device=kernels.device))
    assert tokens.tolist() == [sum(total <= u * totals[-1] >> 63 for total in totals) for u in noise]

    exact = (logits - logits.max()) - literal.log(totals[-1])
    scores = kernels.logprobs(rows, tokens, 5)
    assert_same_bits(scores.chosen, exact[tokens.cpu()])
    assert_same_bits(scores.top[0], exact.topk(5).values)


@pytest.mark.parametrize("limit", ["top_k", "top_p"])
def test_100_000_draws_stay_in_the_set_and_follow_the_distribution(kernels, limit):
    logits = torch.randn(1, VOCABULARY)
    best = logits[0].topk(13).indices
    logits[0, best[1]] = -math.inf
    allowed = best[torch.arange(13) != 1]
    share = (logits[0] / 0.5).softmax(0)[allowed].sum().item() - 1e-4
    settings = truncation(kernels, [(0.5, 12, 1, 0) if limit == "top_k" else (0.5, 0, share, 0)] * 10_000)
    rows = logits.repeat(10_000, 1).to(kernels.device)
    tokens = torch.cat([kernels.draw(rows, random_noise(kernels, len(rows)), settings) for _ in range(10)])
    counts = tokens.cpu().bincount(minlength=VOCABULARY)[allowed]
    assert counts.sum() == 100_000

    def chi_square(temperature):
        expected = (logits[0, allowed].double() / temperature).softmax(0) * 100_000
        return ((counts - expected) ** 2 / expected).sum()

    # The 99.9th percentile for 11 degrees of freedom.
    assert chi_square(0.5) < 31.26 < chi_square(0.55)


def test_logprobs_match_float64_at_152_000_tokens(kernels):
    logits = torch.randn(4, 152_000) * torch.tensor([[0.01], [1], [4], [12]])
    tokens = logits.argmin(1)
    scores = kernels.logprobs(logits.to(kernels.device), tokens.int().to(kernels.device), 5)
    expected = logits.double().log_softmax(1)
    assert scores.top_ids.tolist() == expected.topk(5).indices.tolist()
    torch.testing.assert_close(scores.top.cpu().double(), expected.topk(5).values, rtol=2e-7, atol=2e-7)
    torch.testing.assert_close(scores.chosen.cpu().double(), expected[range(4), tokens], rtol=2e-7, atol=0)


def test_refused_rows_harm_no_other(kernels):
    logits = torch.randn(4, VOCABULARY)
    logits[0, 7], logits[1, -1], logits[2] = math.nan, math.inf, -math.inf
    settings = [(0.7, 3, 0.5, 0.1)] * 4
    for rows in (logits.to(kernels.device), truncate(kernels, logits, settings)):
        noise = random_noise(kernels, 4)
        for how in ([None], [noise], [noise, truncation(kernels, settings)]):
            *refused, token = kernels.draw(rows, *how).tolist()
            assert refused == [NO_TOKEN] * 3
            assert token >= 0

    def undefined(token):
        tokens = torch.full((4,), token, dtype=torch.int32, device=kernels.device)
        return kernels.logprobs(logits.to(kernels.device), tokens, 5).chosen.isnan().tolist()

    assert undefined(0) == [True, True, True, False]
    assert undefined(NO_TOKEN) == [True] * 4
