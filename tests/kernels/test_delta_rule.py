"""The gated delta rule against its recurrence in float64, and against itself however it is cut."""

import itertools

import pytest
import torch

from samebits.kernels.arithmetic import DELTA_SPAN
from samebits.kernels.attention.base import DeltaShape
from samebits.kernels.cpu.delta import CpuDeltaRule
from tests.support.bits import assert_same_bits, same_bits
from tests.support.delta_rule import Tokens

SHAPE = DeltaShape(key_heads=2, value_heads=4, key_size=32, value_size=16, taps=4)
LENGTH = 4 * DELTA_SPAN + 3


def attached(shape=SHAPE, length=LENGTH, **kind):
    tokens = Tokens(shape, [length], **kind)
    tokens.attach(CpuDeltaRule, "cpu")
    return tokens


def in_pieces(tokens, cuts):
    return torch.cat([tokens.step([(0, *span)])[0] for span in itertools.pairwise(cuts)])


@pytest.mark.parametrize(("alike", "log_rate"), [(0, -2), (0, -7), (1, -4), (5, -7), (0, 2)])
def test_it_is_as_near_to_the_recurrence_as_bf16_allows(alike, log_rate):
    tokens = attached(DeltaShape(1, 2, 128, 128, 4), 1024, alike=alike, log_rate=log_rate)
    expected = tokens.expected(0)
    found = in_pieces(tokens, [0, 1024]).double(), tokens.expected(0, lambda x: x.bfloat16().double())
    ours, of_rounded_inputs = ((each - expected).norm() / expected.norm() for each in found)
    print(f"relative error {ours:.4f}, and {of_rounded_inputs:.4f} for the exact recurrence on bf16 inputs")
    assert ours <= 1.25 * of_rounded_inputs


def test_a_cut_at_any_position_changes_no_bit():
    whole = in_pieces(attached(), [0, LENGTH])
    for cuts in (range(LENGTH + 1), *([0, cut, LENGTH] for cut in range(1, LENGTH))):
        assert_same_bits(in_pieces(attached(), cuts), whole)


def test_control_a_state_that_is_lost_between_steps_changes_bits():
    tokens, whole = attached(), in_pieces(attached(), [0, LENGTH])
    in_pieces(tokens, [0, 20])
    tokens.rule.cache.zero_()
    assert not same_bits(in_pieces(tokens, [20, LENGTH]), whole[20:])


@pytest.mark.parametrize("known", range(DELTA_SPAN, 2 * DELTA_SPAN + 2))
def test_a_rejected_draft_leaves_no_trace_even_if_it_is_not_finite(known):
    tokens, whole = attached(), in_pieces(attached(), [0, LENGTH])
    accepted, end = known + 2, known + tokens.rule.record.lag - DELTA_SPAN
    right = tokens.qkv[0].clone()
    tokens.qkv[0][accepted:] = torch.nan
    outputs, faults = tokens.step([(0, 0, end, known)])
    assert_same_bits(outputs[:accepted], whole[:accepted])
    assert faults.tolist() == [position >= accepted for position in range(end)]
    tokens.qkv[0] = right
    assert_same_bits(in_pieces(tokens, [accepted, LENGTH]), whole[accepted:])
