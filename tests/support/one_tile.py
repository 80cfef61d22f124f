"""The GPU's kernels with one tile for every product, and products with more tiles than processors."""

import torch

from samebits.kernels.cuda.kernels import CudaKernels
from samebits.kernels.cuda.tiles import Tile
from samebits.kernels.interface import NO_EXPERT
from tests.support.kernel_cases import Inputs

BY_WARPS = Tile(8, 16, 256, 1, 4, swapped=True, tma=True, streamed=True, by_warps=True)
IN_GROUP = Tile(8, 8, 512, 4, 3, tma=True, streamed=True, by_warps=True)
PERSISTENT = Tile(128, 256, 64, 8, 4, tma=True, persistent=True, streamed=True)


class OneTile(CudaKernels):
    def __init__(self, tile, device="cuda"):
        super().__init__(torch.device(device))
        self.tile = tile

    def multiply(self, product, tokens, run):
        return run(self.tile)


def many_tiles(kernels):
    """The last tile is partial both ways, and so is the last band."""
    make = Inputs(kernels)
    yield kernels.gated_linear(make.normal(2200, 320, spread=4), make.matrix(2 * 1040, 320))
    yield kernels.linear(make.normal(3, 2200, 128, spread=4).movedim(0, 1), make.matrix(2100, 3 * 128))
    yield kernels.gated_linear(make.normal(2200, 384), make.matrix(2 * 144, 384, fp8=True))  # widened first
    yield kernels.gated_linear(make.normal(3, 320), make.matrix(2 * 37, 320))


def many_tiles_of_experts(kernels):
    make = Inputs(kernels)
    ids = make.random.choice([NO_EXPERT, 0, 1, 1, 1, 4], (2500, 3))
    groups, present = kernels.group(make.place(ids, torch.int32), 5), make.place(ids != NO_EXPERT)
    hidden = kernels.expert_gated_linear(make.normal(2500, 384), make.matrix(5, 2 * 320, 384), groups)
    yield hidden[present]
    yield kernels.expert_linear(hidden, make.matrix(5, 720, 320), groups)[present]
