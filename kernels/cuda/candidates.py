"""The tiles that are worth measuring for a product."""

from dataclasses import replace

from samebits.kernels.arithmetic import FP8_BLOCK
from samebits.kernels.cuda.tiles import Product, Tile

# For each (tokens, rows): its (depth, warps, stages).
_PLAIN = {
    (16, 16): [(256, 2, 6), (512, 2, 4), (128, 2, 8)],
    (16, 32): [(256, 4, 5), (256, 4, 3), (128, 2, 6)],
    (16, 64): [(128, 4, 5), (128, 4, 3)],
    (32, 16): [(256, 2, 6)],
    (32, 32): [(256, 4, 5), (128, 4, 6)],
    (32, 128): [(128, 4, 3)],
    (64, 16): [(256, 4, 5)],
    (64, 32): [(128, 4, 7), (256, 4, 4)],
    (64, 64): [(128, 4, 6), (64, 4, 6), (128, 4, 3)],
    (64, 128): [(64, 4, 4), (128, 4, 4)],
    (64, 256): [(64, 4, 4)],
    (128, 32): [(128, 8, 5)],
    (128, 64): [(128, 8, 4), (64, 4, 4)],
    (128, 128): [(64, 4, 3), (64, 8, 6), (128, 8, 3)],
    (128, 256): [(64, 8, 4)],
}
_SWAPPED = {
    (16, 64): [(128, 4, 5), (128, 4, 9), (256, 4, 5), (256, 4, 3), (64, 4, 6)],
    (16, 128): [(128, 4, 3), (64, 4, 4)],
    (32, 64): [(128, 4, 4)],
    (32, 128): [(64, 4, 5)],
    (64, 64): [(128, 4, 6)],
    (64, 128): [(64, 4, 4)],
    (128, 64): [(128, 4, 4)],
    (128, 128): [(64, 8, 4)],
    (256, 128): [(64, 8, 4)],
}
_PERSISTENT = {(128, 128): [(64, 8, 5)], (128, 256): [(64, 8, 3), (64, 8, 4)]}
_STREAMED = {
    (64, 8): [(256, 4, 6)],
    (64, 16): [(256, 4, 5), (128, 4, 5), (128, 4, 10)],
    (128, 16): [(128, 8, 6)],
    (64, 32): [(128, 4, 4), (128, 4, 8), (256, 4, 4)],
    (64, 64): [(64, 4, 6), (128, 4, 6)],
    (64, 128): [(64, 4, 4), (128, 4, 4)],
    (128, 32): [(128, 8, 5)],
    (128, 64): [(64, 8, 4), (64, 8, 8), (128, 8, 4)],
    (128, 128): [(64, 8, 3), (64, 8, 6)],
    (128, 256): [(64, 8, 4)],
}
_STREAMED_SWAPPED = {
    (8, 16): [(256, 1, 4), (256, 1, 8), (512, 1, 4)],
    (8, 32): [(128, 2, 6), (256, 2, 3), (256, 2, 5), (512, 2, 4)],
    (8, 64): [(128, 4, 3), (128, 4, 4), (128, 4, 6), (256, 4, 3), (256, 4, 6)],
    (16, 16): [(256, 1, 6)],
    (16, 32): [(256, 2, 4)],
    (16, 64): [(128, 4, 3), (128, 4, 5), (256, 4, 5)],
    (32, 32): [(256, 2, 3), (256, 2, 6)],
    (32, 64): [(128, 4, 4), (128, 4, 8), (256, 4, 4)],
    (32, 128): [(64, 8, 5)],
    (64, 64): [(128, 4, 3), (128, 4, 6)],
    (128, 64): [(64, 4, 4), (64, 4, 8), (128, 4, 4)],
    (256, 64): [(64, 4, 5)],
    (256, 128): [(64, 8, 4)],
}
# With a warp that fetches. A group has four warps.
_FETCHED = {
    (8, 64): [(128, 4, 6), (128, 4, 10)],
    (8, 192): [(128, 12, 4)],
    (16, 64): [(128, 4, 6)],
    (16, 192): [(128, 12, 4)],
    (32, 64): [(128, 4, 4), (128, 4, 8)],
    (32, 192): [(128, 12, 4)],
    (64, 64): [(128, 4, 4), (128, 4, 8)],
    (64, 128): [(128, 8, 6)],
    (64, 192): [(128, 12, 4)],
    (128, 64): [(128, 4, 4), (128, 4, 5)],
    (128, 128): [(64, 8, 7), (128, 8, 4)],
    (128, 192): [(64, 12, 6), (128, 12, 3)],
    (256, 64): [(64, 4, 5)],
    (256, 128): [(64, 8, 4)],
    (256, 192): [(64, 12, 4)],
}
_IN_GROUP = {
    (8, 8): [(1024, 4, 3), (1024, 4, 4), (1024, 4, 7), (2048, 4, 3)],
    (8, 16): [(1024, 4, 3), (1024, 4, 4)],
    (32, 16): [(512, 4, 4)],
    (32, 32): [(256, 4, 6)],
}
_BY_WARPS = {(8, 16): [(256, 1, 8), (512, 1, 4)], (16, 16): [(256, 1, 8)], (32, 32): [(256, 2, 4)]}
_FP8_IN_GROUP = {
    (8, 8): [(1024, 4, 4), (1024, 4, 8), (2048, 4, 2), (2048, 4, 4)],
    (8, 16): [(512, 4, 4), (1024, 4, 3), (1024, 4, 7)],
}
_FP8_BY_WARPS = {
    (8, 16): [(256, 1, 4), (256, 1, 8), (256, 1, 16), (512, 1, 3), (512, 1, 7)],
    (8, 32): [(256, 2, 3), (256, 2, 6), (256, 2, 12), (512, 2, 2), (512, 2, 4), (512, 2, 8)],
    (16, 16): [(256, 1, 4), (256, 1, 12)],
    (16, 32): [(256, 2, 4), (256, 2, 12)],
    (32, 16): [(256, 1, 8)],
    (32, 32): [(256, 2, 4), (256, 2, 12)],
}
_MXFP4 = {
    (8, 64): [(128, 4, 4), (128, 4, 6), (128, 4, 8)],
    (8, 128): [(128, 4, 6), (128, 8, 8)],
    (16, 64): [(128, 4, 4), (128, 4, 8)],
    (16, 128): [(128, 4, 4), (128, 8, 4), (128, 8, 8)],
    (32, 64): [(128, 4, 3), (128, 4, 4)],
    (32, 128): [(128, 4, 3), (128, 4, 4), (128, 8, 4), (128, 8, 6)],
    (16, 256): [(128, 4, 3), (128, 8, 4)],
    (32, 256): [(128, 4, 3), (128, 8, 3), (128, 8, 4)],
    (64, 64): [(128, 4, 3)],
    (64, 128): [(128, 4, 3), (128, 8, 4)],
    (64, 256): [(128, 8, 3)],
    (128, 128): [(128, 4, 2), (128, 8, 3), (128, 8, 5)],
    (256, 128): [(128, 8, 3)],
}


def _tiles(table: dict[tuple[int, int], list[tuple[int, int, int]]], **flags: bool) -> list[Tile]:
    return [Tile(*size, *pipeline, **flags) for size, pipelines in table.items() for pipeline in pipelines]


_NARROW = [
    *_tiles(_BY_WARPS, swapped=True, tma=True, streamed=True, by_warps=True),
    *_tiles(_IN_GROUP, tma=True, streamed=True, by_warps=True),
]
_WIDENING = [
    *_tiles(_FP8_BY_WARPS, swapped=True, tma=True, streamed=True, by_warps=True),
    *_tiles(_FP8_IN_GROUP, tma=True, streamed=True, by_warps=True),
]
_ALL = [
    *(tile for tile in _tiles(_PLAIN) + _tiles(_SWAPPED, swapped=True) if tile.tokens <= 64),
    *_tiles(_PLAIN, tma=True),
    *_tiles(_SWAPPED, swapped=True, tma=True),
    *_tiles(_PERSISTENT, tma=True, persistent=True),
    Tile(128, 256, 64, 8, 4, tma=True, persistent=True, streamed=True),
    *_tiles(_STREAMED, tma=True, streamed=True),
    *_tiles(_STREAMED_SWAPPED, swapped=True, tma=True, streamed=True),
    *dict.fromkeys(_NARROW + _WIDENING),
    *(
        replace(tile, tma=True, streamed=True, groups=tile.warps // 4)
        for tile in _tiles(_FETCHED, swapped=True)
    ),
]


def _suits(tile: Tile, product: Product, tokens: int) -> bool:
    if tile.by_warps and tile not in (_WIDENING if product.fp8 else _NARROW):
        return False
    if tile.groups:
        return product.fp8 and not product.experts
    if tile.streamed and tile.persistent:
        return product.heads == 1 and not product.fp8 and (product.experts > 0 or tokens >= 256)
    if tile.streamed:
        in_registers = (tile.rows if tile.swapped else tile.tokens) < 64  # too low for a warp group
        return tokens <= (2 if product.experts else 256) and (in_registers or not product.fp8)
    if tile.persistent and (product.heads > 1 or product.experts or tokens < 256):
        return False
    # FP8 is widened in registers, where only the left operand of a Hopper tensor core may lie.
    return not product.fp8 or (tile.swapped and tile.depth <= FP8_BLOCK)


def _padded(tile: Tile) -> int:
    """A warp group takes 64 tokens. For very few, that pays only with so few rows that the work spreads."""
    return 64 if tile.streamed and not tile.swapped and tile.rows <= 16 else 16


def candidates(product: Product, tokens: int) -> list[Tile]:
    height = tokens * product.share
    if product.mxfp4:
        tiles = _tiles(_MXFP4, swapped=True, streamed=True)
    else:
        tiles = [tile for tile in _ALL if _suits(tile, product, tokens)]
    return [tile for tile in tiles if min(height / 4, 64) <= tile.tokens <= max(4 * height, _padded(tile))]
