"""The full-tier attention of each device."""

import math

import numpy as np
import pytest
import torch

from samebits.kernels.attention.base import AttentionShape
from samebits.kernels.backends.selector import select
from tests.support import literal
from tests.support.bits import assert_same_bits, same_bits
from tests.support.paged_attention import EPSILON, Sequences, assert_rows_close

HEADS = AttentionShape(layers=1, heads=6, kv_heads=2, head_size=32, scale=0.4)
LATENT = AttentionShape(layers=1, heads=3, kv_heads=1, head_size=16, scale=0.2, latent_size=64)
# Decoding crosses into a new chunk and a new tile, and runs in a third chunk.
LENGTHS = [(509, 515), (1, 4), (62, 66), (1030, 1032)]

both_shapes = pytest.mark.parametrize("shape", [HEADS, LATENT], ids=["heads", "latent"])


def attached(kernels, shape, lengths=LENGTHS, block_size=64):
    sequences = Sequences(shape, lengths, block_size)
    sequences.attach(select(shape, kernels.device.type, kernels.invariant, None, block_size).build, kernels)
    return sequences


def prefilled(kernels, shape):
    sequences = attached(kernels, shape)
    return sequences.run(sequences.recomputed())


def stepped(kernels, shape, block_size, together, chunk):
    sequences = attached(kernels, shape, block_size=block_size)
    return sequences.run(sequences.steps(together=together, chunk=chunk), padding=2)


@both_shapes
def test_matches_float64(kernels, shape):
    sequences = attached(kernels, shape)
    assert_rows_close(sequences.run(sequences.recomputed()), sequences.expected())


@both_shapes
def test_steps_and_block_size_change_no_bit(kernels, shape):
    expected = prefilled(kernels, shape)
    block_sizes = (1, 7, 600) if kernels.device.type == "cpu" else (64, 64, 16)
    for block_size, together, chunk in zip(block_sizes, (True, False, True), (37, 511, 2000), strict=True):
        assert_same_bits(stepped(kernels, shape, block_size, together, chunk), expected)


def test_stock_attention_depends_on_the_steps(stock):
    assert not same_bits(stepped(stock, HEADS, 64, True, 37), prefilled(stock, HEADS))


@pytest.mark.parametrize(
    ("sharpness", "value_scale"), [(1, 1), (16, 2.0**-120)], ids=["plain", "underflowing"]
)
def test_follows_the_literal_page(kernels, sharpness, value_scale):
    length, size = 530, HEADS.head_size
    sequences = attached(kernels, HEADS, [(length, length)])
    heads = sequences.inputs[0][0].view(length, -1, size)
    heads[:, -HEADS.kv_heads :] *= value_scale
    query_gain, key_gain, _ = sequences.weights
    query_gain *= sharpness
    out = sequences.run(sequences.recomputed())

    def turned(position, head, gain):
        normed = literal.rms(heads[position, head].float().numpy(), gain.float().cpu().numpy(), EPSILON)
        return literal.turn(normed, *sequences.rotary[position].numpy())

    keys = literal.bf16(np.array([turned(position, HEADS.heads + 1, key_gain) for position in range(length)]))
    values = heads[:, -1].float().numpy()
    for t in (0, 70, length - 1):
        query = literal.bf16(turned(t, HEADS.heads - 1, query_gain) * np.float32(0.4 * 1.4426950408889634))
        expected = literal.attend(query, keys[: t + 1], values[: t + 1])
        assert_same_bits(out[t, -size:], torch.from_numpy(expected).bfloat16())


@both_shapes
@pytest.mark.parametrize(
    ("value", "from_end"), [(math.inf, 1), (math.nan, 70)], ids=["last part", "first part"]
)
def test_a_non_finite_key_or_value_faults_its_row_alone(kernels, shape, value, from_end):
    sequences = attached(kernels, shape, [(5, 5), (9, 9)])
    clean = sequences.run(sequences.recomputed())
    assert not sequences.attention.faults.any()

    sequences.inputs[0][-1][3, -from_end] = value
    out = sequences.run(sequences.recomputed())
    assert sequences.attention.faults.nonzero().flatten().tolist() == [3]
    assert sequences.attention.cache.isfinite().all()
    assert_same_bits(out[:3], clean[:3])
    assert_same_bits(out[5:], clean[5:])
