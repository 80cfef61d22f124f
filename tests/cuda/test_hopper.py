"""What only the Gluon kernels can get wrong: their rings of buffers, their early start and their dealing."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from samebits.kernels.attention.base import AttentionShape
from samebits.kernels.cpu.kernels import CpuKernels
from samebits.kernels.cuda.candidates import candidates
from samebits.kernels.cuda.kernels import CudaKernels
from samebits.kernels.cuda.launch import hardware, launch, pass_through
from samebits.kernels.cuda.tiles import Product, Tile
from samebits.kernels.interface import NO_EXPERT
from tests.cuda import cases
from tests.support.bits import assert_same_bits, same_bits

pytestmark = pytest.mark.gpu

CPU = CpuKernels(torch.device("cpu"))
# More steps than any ring has buffers, and a partial one at the end.
DEEP = 2576


class OneTile(CudaKernels):
    def __init__(self, tile):
        super().__init__(torch.device("cuda"))
        self.tile = tile

    def multiply(self, product, tokens, run):
        return run(self.tile)


@pytest.fixture(autouse=True)
def needs_gluon():
    if not hardware().has_gluon:
        pytest.skip("This GPU, or this Triton, does not run the Gluon kernels.")


def streamed_tiles():
    for fp8 in (False, True):
        found = (tile for tokens in (1, 16, 64, 256) for tile in candidates(Product(1, 1, fp8=fp8), tokens))
        for tile in dict.fromkeys(tile for tile in found if tile.streamed):
            name = f"{tile.tokens}x{tile.rows}x{tile.depth}-{tile.warps}-{tile.stages}{'-fp8' * fp8}"
            yield pytest.param(replace(tile, prefetch=1), fp8, id=name)


@pytest.mark.parametrize(("tile", "fp8"), list(streamed_tiles()))
def test_every_tile_gives_the_bits_of_the_cpu(tile, fp8):
    def products(kernels):
        make = cases.Inputs(kernels)
        for columns in (DEEP, 48):
            x = make.normal(tile.tokens + 3, columns, spread=4)
            yield kernels.linear(x, make.matrix(272, columns, fp8=fp8), torch.float32)
            yield kernels.gated_linear(x, make.matrix(2 * 144, columns, fp8=fp8))

    for result, expected in zip(products(OneTile(tile)), products(CPU), strict=True):
        assert_same_bits(result, expected)


@triton.jit
def copy_late(source, target, COUNT: tl.constexpr):
    """Admits the next kernel a fifth of a second before it writes, as a very slow router would."""
    pass_through()
    start = globaltimer()
    while globaltimer() - start < 200_000_000:
        pass
    tl.store(target + tl.arange(0, COUNT), tl.load(source + tl.arange(0, COUNT)))


@pytest.mark.parametrize("columns", [DEEP, 192])
@pytest.mark.parametrize("sizes", [(64, 128, 4, 4), (32, 128, 2, 6)])
def test_a_wrong_guess_of_the_expert_changes_nothing(sizes, columns):
    stale, chosen = [[0, 1, 2, 3], [NO_EXPERT, 99, 1, 0]], [[3, 1, NO_EXPERT, 0], [2, 2, 0, 0]]
    present = torch.tensor(chosen) != NO_EXPERT

    def product(kernels, before, after=None):
        make = cases.Inputs(kernels)
        x, weight = make.normal(2, columns), make.matrix(4, 2 * 80, columns)
        ids = make.place(before, torch.int32)
        groups = kernels.group(ids, 4)
        if after:
            kernels.expert_gated_linear(x, weight, groups)  # compiles
            launch(copy_late, (1,), make.place(after, torch.int32), ids, 8)
        return kernels.expert_gated_linear(x, weight, groups).cpu()[present]

    gpu = OneTile(Tile(8, *sizes, swapped=True, tma=True, prefetch=1, streamed=True))
    assert_same_bits(product(gpu, stale, chosen), product(CPU, chosen))
    assert not same_bits(product(gpu, [stale[0]] * 2), product(CPU, chosen))


@pytest.mark.parametrize(
    ("shape", "block_size"),
    [
        (AttentionShape(1, 24, 8, 64, 0.12), 128),
        (AttentionShape(1, 16, 2, 128, 0.09), 64),
        (AttentionShape(1, 16, 1, 64, 0.07, 512), 64),
        (AttentionShape(1, 10, 1, 64, 0.07, 256), 128),
        (AttentionShape(1, 10, 1, 64, 0.07, 64), 64),
    ],
)
def test_a_prompt_of_three_chunks_and_more_jobs_than_processors(shape, block_size):
    results = [
        cases.attention(kernels, shape, block_size, prompt=1100)
        for kernels in (CudaKernels(torch.device("cuda")), CPU)
    ]
    for result, expected in zip(*results, strict=True):
        assert_same_bits(result, expected)
