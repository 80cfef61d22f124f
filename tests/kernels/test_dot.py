"""The dot product, bit for bit against the literal rule."""

import math

import pytest
import torch

from tests.support import literal
from tests.support.bits import assert_same_bits, same_bits

TOKENS, ROWS, COLUMNS = 3, 34, 56


def spread(rows, low, high, density=1.0):
    exponents = torch.randint(low, high + 1, (rows, COLUMNS)).double()
    signs = torch.randint(2, exponents.shape) * 2 - 1
    values = signs * (1 + torch.randint(128, exponents.shape) / 128) * 2**exponents
    return (values * (torch.rand(exponents.shape) < density)).bfloat16()


def exponents(of_x, of_weights, density=1.0):
    return lambda: (spread(TOKENS, *of_x, density), spread(ROWS, *of_weights, density))


def cancelling():
    x, weight = spread(TOKENS, -12, 12), spread(ROWS, -2, 2)
    x[:, 28:], weight[:, 28:] = x[:, :28], -weight[:, :28]
    return x, weight


def largest_mantissas():
    """The second group's total needs 33 bits."""
    x, weight = torch.full((TOKENS, COLUMNS), 255 / 128), torch.full((ROWS, COLUMNS), 255 / 128)
    x[:, 1:16], x[:, 0] = 0, torch.tensor([1, 0.5, -1])
    weight[::2] *= -1
    return x.bfloat16(), weight.bfloat16()


def totals_near_32_bits():
    x, weight = torch.full((TOKENS, COLUMNS), 255 / 128), torch.randint(244, 256, (ROWS, COLUMNS)) / 128
    x[:, 1:16], x[:, 0] = 0, torch.tensor([1, 0.5, -1])
    weight[::2] *= -1
    return x.bfloat16(), weight.bfloat16()


def zeros_beside_huge():
    x, weight = spread(TOKENS, -20, -10), spread(ROWS, -20, -10)
    x[:, ::3], weight[:, ::3] = 0, 2.0**127
    x[:, 1::3], weight[:, 1::3] = -(2.0**127), -0.0
    return x, weight


def negative_zeros():
    return spread(TOKENS, 0, 1).abs() * 0, -spread(ROWS, 0, 1).abs()


def non_finite():
    x, weight = spread(TOKENS, -60, 0, 0.7), spread(ROWS, -3, 3, 0.7)
    x[0, 20] = math.inf
    for row in range(ROWS - 4):
        weight[row, torch.randint(COLUMNS, (1 + row % 2,))] = (math.inf, -math.inf, math.nan)[row % 3]
    return x, weight


CASES = {
    "ordinary": exponents((-4, 2), (-8, 0)),
    "wide": exponents((-40, 40), (-40, 40)),
    "any and sparse": exponents((-135, 127), (-135, 127), 0.3),
    "products near 2^-100": exponents((-56, -50), (-56, -49)),
    "subnormal sums": exponents((-70, -64), (-72, -64)),
    "vanishing products": exponents((-82, -74), (-82, -74)),
    "subnormal inputs": exponents((-133, -127), (90, 110), 0.6),
    "subnormal weights": exponents((90, 110), (-133, -127), 0.6),
    "products near 2^120": exponents((56, 60), (56, 60)),
    "overflow": exponents((60, 63), (60, 63)),
    "cancelling": cancelling,
    "largest mantissas": largest_mantissas,
    "totals near 32 bits": totals_near_32_bits,
    "zeros beside huge factors": zeros_beside_huge,
    "negative zeros": negative_zeros,
    "non-finite": non_finite,
}


@pytest.mark.parametrize("case", CASES)
def test_linear_follows_the_rule(kernels, case):
    x, weight = CASES[case]()
    expected, packed, x = literal.linear(x, weight), kernels.pack(weight), x.to(kernels.device)
    assert_same_bits(kernels.linear(x, packed, torch.float32), expected)
    assert_same_bits(kernels.linear(x[:1], packed, torch.float32), expected[:1])


def test_the_rule_is_not_an_ordinary_sum(stock):
    x, weight = cancelling()
    assert not same_bits(stock.linear(x, stock.pack(weight), torch.float32), literal.linear(x, weight))


def test_the_reference_on_sums_worked_by_hand():
    assert literal.dot([1, 2**-25, -1], [1, 1, 1]) == 2**-25
    assert literal.dot([1, 2**-26, -1], [1, 1, 1]) == 0
    assert literal.dot([1, -(2**-25)], [1, 1]) == 1 - 2**-24
    assert literal.dot([2**127, 2**127], [1, 1]) == math.inf
