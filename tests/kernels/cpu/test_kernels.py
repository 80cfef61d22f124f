"""What only the CPU kernels have: threads, sizes of any kind, and checks in place of bounds."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from samebits.kernels.attention.base import AttentionShape
from samebits.kernels.backends.selector import select
from samebits.kernels.cpu.kernels import CpuKernels
from tests.support.bits import assert_same_bits
from tests.support.paged_attention import Sequences, assert_rows_close
from tests.support.tensors import normal

CPU = CpuKernels(torch.device("cpu"))
ODD_SHAPES = [AttentionShape(2, 35, 1, 6, 0.3), AttentionShape(2, 2, 1, 10, 0.1, latent_size=41)]


def attached(shape):
    sequences = Sequences(shape, [(150, 152), (3, 5)], block_size=5)
    sequences.attach(select(shape, "cpu", True, None, 5).build, CPU)
    return sequences


def test_the_thread_count_changes_no_bit():
    x, weight, stack = normal(70, 300), CPU.pack(normal(500, 300)), CPU.pack(normal(5, 70, 300))
    groups = CPU.group(torch.randint(5, (70, 2), dtype=torch.int32), 5)
    sequences = attached(ODD_SHAPES[0])

    def results(threads):
        torch.set_num_threads(threads)
        yield CPU.linear(x, weight, torch.float32)
        yield CPU.linear(x[:1], weight, torch.float32)
        yield CPU.expert_gated_linear(x, stack, groups)
        yield sequences.run(sequences.recomputed())

    expected = list(results(1))
    for threads in (3, 2):
        for actual, alone in zip(results(threads), expected, strict=True):
            assert_same_bits(actual, alone)


def test_callers_on_several_threads_get_their_own_results():
    torch.set_num_threads(2)
    inputs, weight = normal(200, 4, 300), CPU.pack(normal(500, 300))
    with ThreadPoolExecutor(3) as callers:
        results = list(callers.map(lambda x: CPU.linear(x, weight), inputs))
    assert_same_bits(torch.cat(results), CPU.linear(inputs.flatten(0, 1), weight))


@pytest.mark.parametrize("shape", ODD_SHAPES, ids=["heads", "latent"])
def test_attention_takes_sizes_that_fill_no_vector(shape):
    sequences = attached(shape)
    assert_rows_close(sequences.run(sequences.steps(together=True, chunk=40)), sequences.expected())


def test_no_tokens_give_no_rows():
    x = normal(0, 20)
    assert CPU.gated_linear(x, CPU.pack(normal(6, 20))).shape == (0, 3)
    assert CPU.add_norm(x, x, normal(20), 1e-5)[0].shape == (0, 20)


@pytest.mark.parametrize("x", [normal(2, 19), normal(2, 20).float(), normal(20, 2).T])
def test_a_tensor_that_does_not_fit_is_refused(x):
    with pytest.raises(ValueError, match=r"Expected|contiguous"):
        CPU.linear(x, CPU.pack(normal(6, 20)))


def test_a_block_outside_the_cache_is_refused():
    sequences = attached(ODD_SHAPES[0])
    sequences.attention.allocate(3)
    with pytest.raises(ValueError, match="outside the cache"):
        sequences.run(sequences.recomputed())
