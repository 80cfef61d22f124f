"""Which tile a product gets. That never changes a bit, so no other test would notice a poor choice."""

import pytest
import torch

from samebits.kernels.cuda import kernels as cuda_kernels
from samebits.kernels.cuda.kernels import CudaKernels
from samebits.kernels.cuda.routing import ExpertGroups
from samebits.kernels.cuda.tiles import Product, Tile
from samebits.kernels.interface import Matrix
from tests.support.one_tile import PERSISTENT

CPU = torch.device("cpu")


@pytest.mark.parametrize(("runs_ahead", "pace"), [(True, 3000), (False, 0)])
def test_a_product_that_cannot_start_early_does_not_hold_its_weights_back(monkeypatch, runs_ahead, pace):
    monkeypatch.setattr(cuda_kernels, "product_tile", lambda *_: Tile(8, 64, 256, 4, 6, pace=3000))
    kernels = CudaKernels(CPU)
    kernels.runs_ahead = runs_ahead
    assert kernels.multiply(Product(64, 64), 1, lambda tile: tile.pace) == pace


@pytest.mark.parametrize("experts", [0, 8])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_product_beside_a_gather_leaves_it_registers(monkeypatch, overlaps, experts):
    monkeypatch.setattr(cuda_kernels, "product_tile", lambda *_: PERSISTENT)
    kernels = CudaKernels(CPU)
    kernels.overlaps = overlaps
    tile = kernels.multiply(Product(64, 64, experts=experts), 4096, lambda tile: tile)
    assert (tile.streamed, tile.persistent) == (not overlaps, not (overlaps and experts))


@pytest.mark.parametrize(("ranks", "slots", "share"), [(1, 8, 1 / 4), (8, 8, 1 / 32), (8, 1, 1 / 32)])
def test_with_ep_an_expert_expects_only_the_slots_that_come_to_its_rank(ranks, slots, share):
    kernels, ids = CudaKernels(CPU), torch.zeros((256, slots), dtype=torch.int32)
    kernels.expert_ranks, kernels.multiply = ranks, lambda product, tokens, run: product
    weight = Matrix(16, 16, torch.zeros((32, 16, 16), dtype=torch.bfloat16))
    assert kernels.expert_linear(torch.zeros((256, 16)), weight, ExpertGroups(ids, 32)).share == share
