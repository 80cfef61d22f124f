"""Choosing tiles. They follow the batch and the shape freely, because every tile gives the same bits."""

import json
import math
from bisect import bisect_left
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from samebits.kernels.arithmetic import FP8_BLOCK, KEY_TILE
from samebits.kernels.attention.base import AttentionShape
from samebits.kernels.cuda.launch import HOPPER, hardware

TABLE = Path(__file__).with_name("tiles.json")
# A step uses the tile of the first of these that holds it, or of the last.
TOKEN_BUCKETS = (2, 8, 16, 32, 64, 128, 256, 512, 1024, 8192)
# The lanes of attention that one Hopper warp group takes.
GROUP_LANES = 64
# The most columns of a gathered input that a streamed product asks for at once.
GATHERED_BOX = 128
# hopper/persistent_matmul.py stores a tile in so many strips, one in each of the next tile's first steps.
PERSISTENT_STRIPS = 4
_REGISTERS = 65536  # of a processor


@dataclass(frozen=True)
class Tile:
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    swapped: bool = False  # the weight is the tensor core's left operand, which suits few tokens
    tma: bool = False
    persistent: bool = False  # one program a processor, which overlaps each tile's end with the next's start
    prefetch: int = 0  # MiB of the weight to fetch into the L2 cache while the kernel before still runs
    streamed: bool = False  # by Gluon: hopper/matmul.py, unless a field below or `persistent` picks another
    groups: int = 0  # above 0, by hopper/fp8_matmul.py, with so many groups of warps that share the rows
    by_warps: bool = False  # by hopper/warp_matmul.py
    eager: bool = False  # it admits the next kernel at once, since it leaves the memory idle
    pace: int = 0  # the most GB/s at which it asks for weights while earlier kernels run, or 0 for no limit

    def portable(self, *, fp8: bool, dense: bool = False) -> "Tile":
        """The nearest tile that needs no Gluon. MXFP4 takes those of FP8."""
        if not self.streamed:
            return self
        if fp8:
            return Tile(
                min(max(self.tokens, 16), 64), 64, FP8_BLOCK, 4, 5, swapped=True, prefetch=self.prefetch
            )
        if self.persistent and dense:  # Triton's form of it needs one stage's memory for the output
            return replace(self, streamed=False, stages=self.stages - 1)
        swapped = self.swapped and self.rows >= 64
        sizes = (
            max(self.tokens, 16),
            max(self.rows, 16),
            min(self.depth, 256),
            max(self.warps, 2),
            min(self.stages, 5),
        )
        return Tile(*sizes, swapped, tma=True, prefetch=self.prefetch)


class Product(NamedTuple):
    """A matrix product, less its number of tokens."""

    rows: int
    columns: int
    gated: bool = False
    fp8: bool = False
    heads: int = 1
    experts: int = 0
    slots: int = 1  # of each token
    mxfp4: bool = False

    @property
    def share(self) -> float:
        """How much of the tokens each matrix gets."""
        return self.slots / (self.experts or 1)

    @property
    def kind(self) -> tuple[bool, ...]:
        return self.mxfp4, self.fp8, self.experts > 0, self.heads > 1, self.gated

    def distance(self, other: "Product") -> tuple[list[bool], float]:
        sizes = (self.rows * self.heads, other.rows * other.heads), (self.columns, other.columns)
        kinds = [mine != theirs for mine, theirs in zip(self.kind, other.kind, strict=True)]
        return kinds, sum(abs(math.log(mine / theirs)) for mine, theirs in sizes)


@cache
def read_table() -> dict[Product, list[Tile]]:
    """The fastest tile of each measured product, for each of TOKEN_BUCKETS."""
    entries = json.loads(TABLE.read_text())
    return {Product(**entry["product"]): [Tile(*tile) for tile in entry["tiles"]] for entry in entries}


def write_table(table: dict[Product, list[Tile]]) -> None:
    lines = []
    for product, tiles in table.items():
        fields = {k: v for k, v in product._asdict().items() if v != Product._field_defaults.get(k)}
        lines.append(json.dumps({"product": fields, "tiles": list(map(astuple, tiles))}))
    TABLE.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def fitted(tile: Tile, *, fp8: bool, dense: bool = False) -> Tile:
    """A tile of the table as this GPU runs it. One with less shared memory gets a shorter pipeline."""
    if hardware().capability == HOPPER:
        return tile
    tile = tile.portable(fp8=fp8, dense=dense)
    stage_bytes = (tile.tokens + tile.rows) * tile.depth * 2
    return replace(tile, stages=max(1, min(tile.stages, hardware().shared_bytes // stage_bytes - 1)))


@cache
def _nearest(product: Product) -> tuple[list[Tile], float]:
    """The tiles of the measured product that is most like this one, and what a token counts for there."""
    table = read_table()
    measured = min(table, key=product.distance)
    quantized = product.fp8 or product.mxfp4
    tiles = [fitted(tile, fp8=quantized, dense=not product.experts) for tile in table[measured]]
    return tiles, product.share / measured.share


def product_tile(product: Product, tokens: int) -> Tile:
    tiles, weight = _nearest(product)
    return tiles[min(bisect_left(TOKEN_BUCKETS, tokens * weight), len(tiles) - 1)]


@dataclass(frozen=True)
class AttentionTile:
    lanes: int
    warps: int
    stages: int
    tma: bool = False
    programs: int = 1  # that fit on one processor together

    @property
    def registers(self) -> int | None:
        """The most for a thread, where that would otherwise keep some of the programs out."""
        share = _REGISTERS // (32 * self.warps * self.programs) // 8 * 8
        return share if share < 255 else None


def attention_tile(shape: AttentionShape, *, decode: bool, rows: int = 1) -> AttentionTile:
    """`rows` may change the warps and the stages only."""
    wide = (shape.latent_size or shape.head_size) > 128
    if shape.head_size > 256:  # a tile's keys and values take all of the shared memory
        return AttentionTile(16, 8, 1)
    if hardware().capability != HOPPER:
        return AttentionTile(16 if decode or wide else 64, 4, 2)
    lanes = 8 if shape.heads <= 8 * shape.kv_heads else 16
    if wide and not decode:
        return AttentionTile(64, 8, 3, tma=True)
    if wide:
        return AttentionTile(16, 8, 5, tma=True) if shape.uses_mla else AttentionTile(lanes, 4, 3, programs=2)
    if not decode:
        return AttentionTile(64, 4, 5, tma=True)
    # Where there are many jobs for each processor, light programs keep more of them in flight.
    warps, stages = (2, 3) if rows * shape.kv_heads > 4 * hardware().processors else (4, 5)
    return AttentionTile(lanes, warps, stages, programs=3)


def prefix_tile(shape: AttentionShape) -> AttentionTile:
    """For the keys that several decoding sequences share."""
    tile = attention_tile(shape, decode=False)
    return replace(tile, stages=3, programs=2) if tile.stages > 3 else tile


def specialized_prefill_lanes(shape: AttentionShape, block_size: int) -> int | None:
    """The lanes of a job, where a kernel of `hopper/` takes this shape."""
    if not hardware().has_gluon or block_size < KEY_TILE or shape.window or shape.sinks:
        return None
    if shape.uses_mla:
        # There a tile's weights take the place of its rotated keys.
        return GROUP_LANES if shape.head_size == KEY_TILE else None
    return 2 * GROUP_LANES if shape.head_size in (64, 128) else None
