"""Two modules are compiled: paged attention at head size 128, and MLA."""

from importlib.util import find_spec

import pytest
import torch

from samebits.kernels.attention.base import AttentionShape
from samebits.kernels.backends.selector import select
from samebits.kernels.sets import kernel_set
from tests.support.bits import assert_same_bits
from tests.support.paged_attention import Sequences, assert_rows_close

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer")]

HEADS = AttentionShape(layers=2, heads=14, kv_heads=2, head_size=128, scale=0.12)
LATENT = AttentionShape(layers=2, heads=16, kv_heads=1, head_size=64, scale=0.15, latent_size=512)
# Recomputed at once, these need more MLA calls than there are wrappers.
LENGTHS = [(prompt, prompt + 20) for prompt in (1, 50, 128, 300, 1100)]


def attached(name, shape, invariant, block_size=None):
    selection = select(shape, "cuda", invariant, name, block_size)
    sequences = Sequences(shape, LENGTHS, selection.block_size)
    sequences.attach(selection.build, kernel_set(torch.device("cuda"), invariant))
    return sequences


@pytest.mark.parametrize(
    ("name", "shape", "invariant"),
    [("FLASHINFER", HEADS, False), ("FLASHINFER_MLA", LATENT, False), ("FLASHINFER_MLA", LATENT, True)],
)
@pytest.mark.parametrize("block_size", [16, 64])
def test_matches_float64(name, shape, invariant, block_size):
    sequences = attached(name, shape, invariant, block_size)
    expected = sequences.expected()
    assert_rows_close(sequences.run(sequences.steps(together=True, chunk=200), padding=2), expected)
    assert_rows_close(sequences.run(sequences.recomputed()), expected)


def test_a_decode_graph_replays_for_other_sequences():
    sequences = attached("FLASHINFER", HEADS, invariant=False)
    sequences.run(sequences.recomputed())
    key, inputs = sequences.begin([(0, 1, 2)], padding=3)
    sequences.attend(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = sequences.attend(inputs)

    later_key, [qkv] = sequences.begin([(4, 1119, 1120), (1, 69, 70), (3, 319, 320)], padding=1)
    assert later_key == key is not None
    inputs[0].copy_(qkv)
    graph.replay()
    last_rows = torch.tensor(sequences.lengths).cumsum(0) - 1
    assert_rows_close(replayed[:3], sequences.expected()[last_rows[[4, 1, 3]]])


def test_the_loop_hides_the_batch_the_chunking_the_block_size_and_recomputation():
    sequences = attached("FLASHINFER_MLA", LATENT, invariant=True)
    alone = sequences.run(sequences.steps(together=False))
    sequences = attached("FLASHINFER_MLA", LATENT, invariant=True, block_size=16)
    assert_same_bits(sequences.run(sequences.steps(together=True, chunk=200), padding=2), alone)
    assert_same_bits(sequences.run(sequences.recomputed()), alone)
