"""Random bf16 inputs, and how close to float64 a bf16 result must be."""

import torch


def normal(*shape):
    return torch.randn(shape).bfloat16()


def assert_rounds_to(actual, expected, roundings=1):
    """Allows each rounding to bf16 half a unit, and sums that cancel a little more."""
    slack = 1e-5 * roundings * expected.abs().max().item()
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=roundings * 2**-8, atol=slack)
