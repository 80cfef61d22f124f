"""Measures tiles for the products that tiles.json lists, and rewrites it: `python -m samebits.kernels.cuda.tune`.

A tile must give the same bits as the others before it is timed.
"""

import json
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterable
from dataclasses import astuple, replace
from functools import partial

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from samebits.kernels.arithmetic import FP8_BLOCK
from samebits.kernels.cuda.launch import ceil_div
from samebits.kernels.cuda.matmul import dense_product, expert_product
from samebits.kernels.cuda.routing import group
from samebits.kernels.cuda.tiles import TABLE, TOKEN_BUCKETS, Product, Tile, read_table
from samebits.kernels.interface import Matrix

_PLAIN = [
    *(
        (16, 16, 256, 2, 6),
        (16, 16, 512, 2, 5),
        (16, 32, 256, 4, 5),
        (16, 32, 128, 2, 6),
        (16, 64, 128, 4, 5),
    ),
    *(
        (32, 16, 256, 2, 6),
        (32, 32, 256, 4, 5),
        (64, 16, 256, 4, 5),
        (64, 32, 128, 4, 7),
        (64, 32, 256, 4, 4),
    ),
    *(
        (64, 64, 128, 4, 6),
        (64, 64, 64, 4, 6),
        (64, 128, 64, 4, 4),
        (64, 128, 128, 4, 4),
        (128, 32, 128, 8, 5),
    ),
    *((128, 64, 128, 8, 4), (128, 128, 64, 4, 3), (128, 128, 64, 8, 6), (128, 256, 64, 8, 4)),
]
_SWAPPED = [
    *(
        (16, 64, 128, 4, 5),
        (16, 64, 128, 4, 9),
        (16, 64, 256, 4, 5),
        (16, 128, 128, 4, 3),
        (32, 64, 128, 4, 4),
    ),
    *(
        (32, 128, 64, 4, 5),
        (64, 64, 128, 4, 6),
        (128, 64, 128, 4, 4),
        (128, 128, 64, 8, 4),
        (256, 128, 64, 8, 4),
    ),
]
_PERSISTENT = [(128, 128, 64, 8, 5), (128, 256, 64, 8, 3), (128, 256, 64, 8, 4)]
_CANDIDATES = [
    *(Tile(*sizes, tma=tma) for sizes in _PLAIN for tma in (False, True) if tma or sizes[0] <= 64),
    *(Tile(*sizes, swapped=True, tma=True) for sizes in _SWAPPED),
    *(Tile(*sizes, swapped=True) for sizes in _SWAPPED[:5]),
    *(Tile(*sizes, tma=True, persistent=True) for sizes in _PERSISTENT),
]
# Weights are taken in turn from copies of this size in all, so that they come from memory and not the L2 cache.
_ROTATION_BYTES = 200 << 20


def candidates(product: Product, tokens: int) -> list[Tile]:
    height = tokens * product.slots / (product.experts or 1)
    return [
        tile
        for tile in _CANDIDATES
        if min(height / 8, 64) <= tile.tokens <= max(2 * height, 16)
        # FP8 is widened in registers, where only the left operand of a Hopper tensor core may lie.
        and (not product.fp8 or (tile.swapped and tile.depth <= FP8_BLOCK))
        and (not tile.persistent or (product.heads == 1 and not product.experts and tokens >= 256))
    ]


def _random_weight(product: Product) -> Matrix:
    shape = (product.experts or product.heads, product.rows, product.columns)
    values = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    if not product.fp8:
        return Matrix(product.rows, product.columns, values * 0.02)
    scales = torch.rand((*shape[:2], ceil_div(product.columns, FP8_BLOCK)), device="cuda") * 0.04
    return Matrix(product.rows, product.columns, values.to(torch.float8_e4m3fn), scales)


def _random_call(product: Product, tokens: int, weight: Matrix) -> Callable[[Tile], Tensor]:
    def inputs(*shape: int) -> Tensor:
        return torch.randn((tokens, *shape, product.columns), device="cuda", dtype=torch.bfloat16)

    if product.experts:
        ids = torch.rand((tokens, product.experts), device="cuda").topk(product.slots).indices
        x = inputs() if product.gated else inputs(product.slots)
        return partial(
            expert_product, x, weight, groups=group(ids.int(), product.experts), gated=product.gated
        )
    if product.heads > 1:
        return partial(dense_product, inputs(product.heads), weight, scale=1.0)
    return partial(dense_product, inputs(), weight, gated=product.gated)


def microseconds(calls: Iterable[Callable[[], object]]) -> float:
    """The time of one call, when they run back to back in a graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        graph.capture_begin()
        count = len([call() is None for call in calls])
        graph.capture_end()
    events = [torch.Event(device="cuda", enable_timing=True) for _ in range(4)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(map(torch.Event.elapsed_time, events, events[1:])) / count


def measure(product: Product, tokens: int, weights: list[Matrix]) -> dict[Tile, float]:
    repeats = 2 if tokens * product.rows * product.columns > 2**35 else max(len(weights), 6)
    calls = [_random_call(product, tokens, weights[i % len(weights)]) for i in range(repeats)]
    times, expected = {}, None
    for tile in candidates(product, tokens):
        try:
            bits = calls[0](tile).view(torch.int16)
        except OutOfResources:
            continue
        expected = bits if expected is None else expected
        if not torch.equal(bits, expected):
            raise AssertionError(f"{tile} changes the bits of {product} at {tokens} tokens")
        times[tile] = microseconds(partial(call, tile) for call in calls)
    return times


def _compile(job: tuple[Product, Tile]) -> None:
    product, tile = job
    try:
        _random_call(product, 1, _random_weight(product))(tile)
    except OutOfResources:
        return


def compile_all(products: list[Product]) -> None:
    """Fill Triton's cache from every core. Sizes are not compiled in, so small ones serve."""
    jobs = {
        (_shrink(product, tile), tile): None
        for product in products
        for tokens in TOKEN_BUCKETS
        for tile in candidates(product, tokens)
    }
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.map(_compile, jobs, chunksize=1)


def _shrink(product: Product, tile: Tile) -> Product:
    return product._replace(rows=256, columns=512 if product.columns % tile.depth == 0 else 528)


def tune(product: Product) -> list[Tile]:
    first = _random_weight(product)
    copies = min(ceil_div(_ROTATION_BYTES, first.nbytes), 24)
    weights = [first, *(replace(first, values=first.values.clone()) for _ in range(copies - 1))]
    best: list[Tile] = []
    for tokens in TOKEN_BUCKETS:
        if tokens * product.rows > 2**28:  # only logits are this wide, and they come a few rows at a time
            best.append(best[-1])
            continue
        times = measure(product, tokens, weights)
        best.append(min(times, key=times.__getitem__))
        # Each further tile is one more kernel to compile at start-up.
        if len(best) > 1 and times.get(best[-2], float("inf")) < 1.015 * times[best[-1]]:
            best[-1] = best[-2]
        print(f"{product} {tokens:5} tokens {times[best[-1]]:8.1f} us {best[-1]}", flush=True)
    return best


def write_table(table: dict[Product, list[Tile]]) -> None:
    lines = []
    for product, tiles in table.items():
        fields = {k: v for k, v in product._asdict().items() if v != Product._field_defaults.get(k)}
        lines.append(json.dumps({"product": fields, "tiles": list(map(astuple, tiles))}))
    TABLE.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    compile_all(list(read_table()))
    write_table({product: tune(product) for product in read_table()})
