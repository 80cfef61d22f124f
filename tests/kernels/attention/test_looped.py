"""The per-request loop, over the stock CPU decode kernel."""

from functools import partial

import torch

from samebits.kernels.attention.base import AttentionShape
from samebits.kernels.attention.looped import LoopedLatentAttention
from samebits.kernels.backends.selector import select
from samebits.kernels.sets import kernel_set
from samebits.kernels.stock.attention import plan_latent_decode
from tests.support.bits import assert_same_bits, same_bits
from tests.support.paged_attention import Sequences, assert_rows_close

SHAPE = AttentionShape(layers=1, heads=16, kv_heads=1, head_size=16, scale=0.2, latent_size=128)
# Long enough that a BLAS cuts the padded sums elsewhere, and enough rows that bf16 cannot hide it in all.
LENGTHS = [(prompt, prompt + 80) for prompt in (1, 9, 16, 47, 90, 131, 300, 450, 700, 1100)]
BLOCK_SIZE = 16
stock_decode = partial(plan_latent_decode, BLOCK_SIZE)


def attached(*, loop, plan=stock_decode, lengths=LENGTHS):
    def build(*arguments):
        prefill = select(SHAPE, "cpu", True, "CPU_MLA", BLOCK_SIZE).build(*arguments)
        return LoopedLatentAttention(prefill, plan, loop=loop)

    sequences = Sequences(SHAPE, lengths, BLOCK_SIZE)
    sequences.attach(build, kernel_set(torch.device("cpu"), invariant=True))
    return sequences


def test_the_loop_hides_the_batch_the_chunking_and_recomputation():
    sequences = attached(loop=True)
    alone = sequences.run(sequences.steps(together=False))
    assert_rows_close(alone, sequences.expected())
    assert_same_bits(sequences.run(sequences.steps(together=True, chunk=50), padding=2), alone)
    assert_same_bits(sequences.run(sequences.recomputed()), alone)


def test_without_the_loop_the_batch_shows():
    sequences = attached(loop=False)
    together = sequences.run(sequences.steps(together=True))
    assert_rows_close(together, sequences.expected())
    assert not same_bits(together, sequences.run(sequences.steps(together=False)))


def test_only_generated_positions_reach_the_kernel_each_in_its_own_call():
    seen = []

    def plan(calls):
        seen.extend([(context.length, len(context.blocks)) for context in call] for call in calls)
        return stock_decode(calls)

    sequences = attached(loop=True, plan=plan, lengths=[(15, 18), (7, 7), (2, 3)])
    sequences.run(sequences.recomputed())
    assert seen == [[(16, 1)], [(17, 2)], [(18, 2)], [(3, 1)]]
