"""The GPU's kernels with one tile for every product."""

import torch

from samebits.kernels.cuda.kernels import CudaKernels
from samebits.kernels.cuda.tiles import Tile

BY_WARPS = Tile(8, 16, 256, 1, 4, swapped=True, tma=True, streamed=True, by_warps=True)
IN_GROUP = Tile(8, 8, 512, 4, 3, tma=True, streamed=True, by_warps=True)
LARGE_EXPERTS = Tile(128, 256, 64, 8, 4, tma=True, persistent=True, streamed=True)


class OneTile(CudaKernels):
    def __init__(self, tile, device="cuda"):
        super().__init__(torch.device(device))
        self.tile = tile

    def multiply(self, product, tokens, run):
        return run(self.tile)
