import pytest
import torch

from samebits.kernels.attention.base import AttentionShape
from samebits.kernels.backends.selector import select
from samebits.kernels.sets import kernel_set
from tests.support.paged_attention import Sequences, assert_rows_close

HEADS = AttentionShape(layers=2, heads=6, kv_heads=2, head_size=24, scale=0.3)
LATENT = AttentionShape(layers=2, heads=3, kv_heads=1, head_size=8, scale=0.3, latent_size=40)
shapes = pytest.mark.parametrize("shape", [HEADS, LATENT], ids=["heads", "latent"])


def attached(shape, block_size):
    sequences = Sequences(shape, [(1, 6), (33, 37), (16, 18)], block_size)
    selection = select(shape, "cpu", False, None, block_size)
    sequences.attach(selection.build, kernel_set(torch.device("cpu"), invariant=False))
    return sequences


@shapes
@pytest.mark.parametrize("block_size", [1, 5, 16])
def test_matches_float64(shape, block_size):
    sequences = attached(shape, block_size)
    for steps in (sequences.steps(together=True, chunk=7), sequences.recomputed()):
        assert_rows_close(sequences.run(steps, padding=3), sequences.expected())
        assert not sequences.attention.faults.any()


@shapes
def test_a_value_that_is_not_finite_is_flagged_and_not_stored(shape):
    sequences = attached(shape, 4)
    sequences.inputs[1][-1][2, -1] = torch.inf
    sequences.run([[(0, 0, 1), (1, 0, 33)]])
    assert sequences.attention.faults.nonzero().flatten().tolist() == [3]
    assert sequences.attention.cache.isfinite().all()
    sequences.run([[(0, 1, 2)]])
    assert not sequences.attention.faults.any()
