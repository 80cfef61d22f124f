"""What only the Gluon kernels can get wrong: their rings of buffers, their early start and their dealing."""

from dataclasses import replace
from functools import partial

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
from samebits.kernels.cuda.tiles import Product, Tile, read_table
from samebits.kernels.interface import NO_EXPERT
from tests.support import kernel_cases
from tests.support.bits import assert_same_bits
from tests.support.one_tile import BY_WARPS, IN_GROUP, PERSISTENT, OneTile, many_tiles, many_tiles_of_experts

pytestmark = pytest.mark.gpu

CPU = CpuKernels(torch.device("cpu"))
# More steps than most rings have buffers, and a partial one at the end.
DEEP = 2576


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that ran, so that no test passes on the portable ones."""
    if not hardware().has_gluon:
        pytest.skip("This GPU, or this Triton, does not run the Gluon kernels.")
    names, run = set(), triton.JITFunction.run

    def note(kernel, *arguments, **options):
        names.add(kernel.__name__)
        return run(kernel, *arguments, **options)

    monkeypatch.setattr(triton.JITFunction, "run", note)
    return names


def streamed_tiles(**storage):
    like = Product(1, 1, **storage)
    found = [tile for tokens in (1, 16, 64, 256) for tile in candidates(like, tokens)]
    for product, tiles in read_table().items():
        found += tiles if (product.fp8, product.mxfp4) == (like.fp8, like.mxfp4) else []
    dense = [tile for tile in found if tile.streamed and not tile.persistent]
    return list(dict.fromkeys(replace(tile, prefetch=1, eager=False, pace=0) for tile in dense))


def name_of(tile):
    if isinstance(tile, Tile):
        return f"{tile.tokens}x{tile.rows}x{tile.depth}-{tile.warps}-{tile.stages}{'-warps' * tile.by_warps}"
    return "fp8" if tile else "bf16"


@pytest.mark.parametrize(
    ("tile", "fp8"), [(tile, fp8) for fp8 in (False, True) for tile in streamed_tiles(fp8=fp8)], ids=name_of
)
def test_every_tile_gives_the_bits_of_the_cpu(launched, tile, fp8):
    def products(kernels):
        make = kernel_cases.Inputs(kernels)
        for columns in (DEEP, 48):
            x = make.normal(tile.tokens + 3, columns, spread=4)
            yield kernels.linear(x, make.matrix(272, columns, fp8=fp8), torch.float32)
            yield kernels.gated_linear(x, make.matrix(2 * 144, columns, fp8=fp8))
        columns = (tile.stages + 1) * tile.depth + 64
        yield kernels.linear(make.normal(3, columns), make.matrix(272, columns, fp8=fp8), torch.float32)
        gathered = make.normal(5, tile.tokens + 3, 512, spread=4).movedim(0, 1)
        yield kernels.linear(gathered, make.matrix(272, 5 * 512, fp8=fp8), torch.float32)

    kernel_cases.assert_agree(products(OneTile(tile)), products(CPU))
    assert launched == {"_by_warps" if tile.by_warps else "_streamed_fp8" if tile.groups else "_streamed"}


@pytest.mark.parametrize("fp8", [False, True], ids=name_of)
@pytest.mark.parametrize("tile", [BY_WARPS, IN_GROUP, replace(BY_WARPS, by_warps=False)], ids=name_of)
def test_a_step_over_the_depth_may_cross_from_one_rank_to_the_next(launched, tile, fp8):
    def products(kernels):
        make = kernel_cases.Inputs(kernels)
        yield kernels.linear(make.normal(5, 3, 384).movedim(0, 1), make.matrix(40, 5 * 384, fp8=fp8))
        groups = kernels.group(make.place([[2, 0], [1, 2]], torch.int32), 3)
        gathered = make.normal(5, 2, 2, 384).movedim(0, 2)
        yield kernels.expert_linear(gathered, make.matrix(3, 40, 5 * 384, fp8=fp8), groups)
        yield kernels.head_linear(make.normal(3, 4, 192), make.matrix(4, 40, 192), 0.3)

    kernel_cases.assert_agree(products(OneTile(replace(tile, prefetch=1, pace=100))), products(CPU))
    assert launched == ({"_by_warps"} if tile.by_warps else {"_streamed", "_streamed_by_slot"})


@pytest.mark.parametrize("tile", streamed_tiles(fp8=True), ids=name_of)
def test_programs_that_crowd_a_processor_free_no_buffer_early(launched, tile):
    """Their loads from shared memory queue up, so that an arrival at a barrier could overtake one."""
    torch.manual_seed(0)
    kernels, x = OneTile(tile), torch.randn(tile.tokens, 4096, device="cuda").bfloat16()
    values = torch.randn(24576, 4096, device="cuda").to(torch.float8_e4m3fn)
    weight = kernels.pack(values, torch.rand(24576, 32, device="cuda"))
    expected = OneTile(tile.portable(fp8=True)).linear(x, weight, torch.float32)
    results = [kernels.linear(x, weight, torch.float32).view(torch.int32) for _ in range(40)]
    assert all(torch.equal(result, expected.view(torch.int32)) for result in results)


@pytest.mark.parametrize(("products", "before"), [(many_tiles, "_widen"), (many_tiles_of_experts, "_group")])
def test_more_tiles_than_processors_give_the_bits_of_the_cpu(launched, products, before):
    kernel_cases.assert_agree(products(OneTile(PERSISTENT)), products(CPU))
    assert launched == {before, "_persistent"}


def test_what_the_persistent_kernel_cannot_take_goes_to_the_portable_one(launched):
    def products(kernels):
        make = kernel_cases.Inputs(kernels)
        for rows, columns in (16, 256), (16, 336), (17, 320):
            yield kernels.linear(make.normal(3, columns), make.matrix(rows, columns))
        yield kernels.linear(make.normal(3, 320), make.matrix(16, 320), torch.float32)
        yield kernels.linear(make.normal(3, 320), make.matrix(16, 320, bias=True))

    kernel_cases.assert_agree(products(OneTile(PERSISTENT)), products(CPU))
    assert launched == {"_dense"}


@pytest.mark.parametrize("tile", streamed_tiles(mxfp4=True), ids=name_of)
def test_every_mxfp4_tile_gives_the_bits_of_the_cpu(launched, tile):
    def product(kernels):
        return kernel_cases.packed_experts(kernels, 2 * tile.tokens + 3, rows=288, blocks=81, with_bf16=False)

    kernel_cases.assert_agree(product(OneTile(tile)), product(CPU))
    assert launched - {"_group"} == {"_streamed_mxfp4"}


@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("blocks", [1, 81])
def test_mxfp4_in_a_step_of_few_slots_gives_the_bits_of_the_cpu(launched, tokens, blocks):
    product = partial(kernel_cases.packed_experts, tokens=tokens, rows=288, blocks=blocks, with_bf16=False)
    kernel_cases.assert_agree(product(CudaKernels(torch.device("cuda"))), product(CPU))
    assert launched == {"_mxfp4_by_slot"}


@triton.jit
def copy_late(source, target, COUNT: tl.constexpr):
    """Admits the next kernel a fifth of a second before it writes, as a very slow router would."""
    pass_through()
    start = globaltimer()
    while globaltimer() - start < 200_000_000:
        pass
    tl.store(target + tl.arange(0, COUNT), tl.load(source + tl.arange(0, COUNT)))


@triton.jit
def copy_early(source, target, COUNT: tl.constexpr):
    """Shows what a kernel reads before it waits."""
    seen = tl.load(source + tl.arange(0, COUNT), volatile=True)
    tl.store(target + tl.arange(0, COUNT), seen)
    pass_through()


@pytest.mark.parametrize("columns", [DEEP, 192])
@pytest.mark.parametrize(("rows", "fp8"), [(64, False), (32, False), (32, True)])
@pytest.mark.parametrize("by_warps", [False, True])
def test_a_wrong_guess_of_the_expert_changes_nothing(launched, by_warps, rows, fp8, columns):
    stale, chosen = [[0, 1, 2, 3], [NO_EXPERT, 99, 1, 0]], [[3, 1, NO_EXPERT, 0], [2, 2, 0, 0]]
    present = torch.tensor(chosen) != NO_EXPERT

    def prepare(kernels):
        make = kernel_cases.Inputs(kernels)
        x, weight = make.normal(2, columns), make.matrix(4, 2 * 80, columns, fp8=fp8)
        ids = make.place(chosen, torch.int32)
        # By warps, a gated product makes no guess.
        product = kernels.expert_linear if by_warps else kernels.expert_gated_linear
        return ids, partial(product, x, weight, kernels.group(ids, 4))

    tile = Tile(8, rows, 128, rows // 16, 4, swapped=True, tma=True, prefetch=1, streamed=True)
    tile = replace(tile, by_warps=by_warps)
    ids, product = prepare(OneTile(tile))
    late, seen = ids.clone(), ids.clone()
    for first in (chosen, stale):  # the first round compiles, and guesses right
        ids.copy_(torch.tensor(first))
        launch(copy_late, (1,), late, ids, 8)
        launch(copy_early, (1,), ids, seen, 8)
        assert_same_bits(product().cpu()[present], prepare(CPU)[1]()[present])
        assert seen.tolist() == first
    assert ("_by_warps" if by_warps else "_streamed_by_slot") in launched


@pytest.mark.parametrize(
    ("shape", "block_size"),
    [
        (AttentionShape(1, 24, 8, 64, 0.12), 128),
        (AttentionShape(1, 16, 2, 128, 0.09), 64),
        (AttentionShape(1, 16, 1, 64, 0.07, 512), 64),
        (AttentionShape(1, 10, 1, 64, 0.07, 256), 128),
        (AttentionShape(1, 10, 1, 64, 0.07, 128), 64),
        (AttentionShape(1, 10, 1, 64, 0.07, 64), 64),
    ],
)
def test_a_prompt_of_three_chunks_and_more_jobs_than_processors(launched, shape, block_size):
    attend = partial(kernel_cases.attention, shape=shape, block_size=block_size, prompt=1100)
    kernel_cases.assert_agree(attend(CudaKernels(torch.device("cuda"))), attend(CPU))
    assert ("_prefill_latents" if shape.uses_mla else "_prefill_heads") in launched


@pytest.mark.parametrize(
    ("heads", "rotary", "latent_size"), [(16, 64, 512), (32, 64, 512), (5, 16, 64), (20, 32, 256)]
)
def test_a_long_decode_with_latents_alone_and_among_others(launched, heads, rotary, latent_size):
    """It has more pieces than are run or merged at once."""
    shape = AttentionShape(1, heads, 1, rotary, 0.07, latent_size)
    attend = partial(kernel_cases.attention, shape=shape, block_size=64, forks=[(13_100, 1, 0)])
    kernel_cases.assert_agree(attend(CudaKernels(torch.device("cuda"))), attend(CPU))
    assert {"_score_latents", "_mix_latents", "merge_pieces"} <= set(launched)
