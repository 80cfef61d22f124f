"""Measures matrix tiles on a GPU and rewrites tiles.json: `python -m samebits.deploy.bench.tune [PRESET...]`.

In a small step each kernel overlaps its neighbours, so a tile is judged by the time of several whole layers.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from samebits.deploy.bench.command import ONE_GPU_PRESETS, PRESETS, count
from samebits.deploy.bench.first_layers import MOST_DECODED, FirstLayers, Run, TunedKernels
from samebits.kernels.cuda.candidates import candidates
from samebits.kernels.cuda.tiles import TOKEN_BUCKETS, Product, Tile, product_tile, read_table, write_table

_CONTEXT = 256
_PREFETCHES = (0, 4, 8, 16, 32)
_FINALISTS = 4
# Each further tile is one more kernel to compile at start-up, so it must gain this much.
_WORTH_COMPILING = 0.998


class Stopwatch:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        self._graph: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    def microseconds(self, step: Callable[[], object], replays: int = 4) -> float:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool=self._pool)
            step()
            graph.capture_end()
        self._graph = graph
        events = [torch.Event(device="cuda", enable_timing=True) for _ in range(replays)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return 1000 * statistics.median(map(torch.Event.elapsed_time, events, events[1:]))


def usable_tiles(product: Product, tokens: int, run: Run) -> list[Tile]:
    """The candidates that fit the GPU. Each must give the bits of the tile in use."""
    expected, usable = run(product_tile(product, tokens)).view(torch.int16), []
    for tile in candidates(product, tokens):
        try:
            bits = run(tile).view(torch.int16)
        except OutOfResources:
            continue
        if not torch.equal(bits, expected):
            raise AssertionError(f"{tile} changes the bits of {product} at {tokens} tokens.")
        usable.append(tile)
    return usable


def fastest(
    tiles: list[Tile], time: Callable[[Tile, int], float], before: Tile | None, *, prefetch: bool
) -> Tile:
    """`before` is the choice for the bucket below."""
    tiles = [replace(tile, prefetch=8 * prefetch) for tile in tiles]
    finalists = sorted(tiles, key=lambda tile: time(tile, 4))[:_FINALISTS]
    if prefetch:
        finalists = [replace(tile, prefetch=size) for tile in finalists for size in _PREFETCHES]
        finalists = sorted(finalists, key=lambda tile: time(tile, 4))[:_FINALISTS]
        finalists += [replace(tile, eager=True) for tile in finalists if tile.streamed and not tile.groups]
    times = {tile: time(tile, 8) for tile in finalists}

    def cost(tile: Tile) -> float:
        known = before is not None and replace(before, prefetch=tile.prefetch, eager=tile.eager) == tile
        return times[tile] * (_WORTH_COMPILING if known else 1)

    return min(times, key=cost)


def tune(layers: FirstLayers, done: set[Product]) -> dict[Product, list[Tile]]:
    table: dict[Product, list[Tile]] = {}
    kernels, stopwatch = layers.kernels, Stopwatch()
    for bucket in TOKEN_BUCKETS:
        tokens = 1 if bucket == TOKEN_BUCKETS[0] else bucket
        rows = 1 if tokens <= MOST_DECODED else _CONTEXT
        step = layers.begin(tokens // rows, rows, _CONTEXT)
        kernels.tiles.clear()
        in_step = kernels.watch(step)
        logits = kernels.watch(partial(layers.model.logits, step()[:MOST_DECODED]))
        for product, runs in (in_step | logits).items():
            if product in done:
                continue
            chosen = table.setdefault(product, [])
            if product in logits and rows > 1:  # logits come a few rows at a time
                chosen.append(chosen[-1])
                continue
            whole = product in in_step and rows == 1
            timed = partial(_time, stopwatch, kernels, product, step if whole else None, runs)
            tiles, before = usable_tiles(product, tokens, runs[0]), chosen[-1] if chosen else None
            chosen.append(
                fastest(tiles, timed, before, prefetch=whole and tokens <= 16 and not product.mxfp4)
            )
            print(f"{tokens:5} tokens {timed(chosen[-1], 4):9.1f} us {product} {chosen[-1]}", flush=True)
    return table


def _time(
    stopwatch: Stopwatch,
    kernels: TunedKernels,
    product: Product,
    step: Callable[[], Tensor] | None,
    runs: list[Run],
    tile: Tile,
    replays: int,
) -> float:
    kernels.tiles[product] = tile
    return stopwatch.microseconds(step or (lambda: [run(tile) for run in runs[:2]]), replays)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure matrix tiles and rewrite their table.")
    parser.add_argument("presets", nargs="*", metavar="PRESET", help=f"default: {', '.join(ONE_GPU_PRESETS)}")
    parser.add_argument("-tp", type=count, default=1, metavar="N", help="tune a rank's share under TP=N")
    parser.add_argument("--new", action="store_true", help="leave the products that the table has")
    args = parser.parse_args()
    presets = args.presets or ONE_GPU_PRESETS
    if unknown := [name for name in presets if name not in PRESETS]:
        parser.error(f"there is no preset {unknown[0]}. Choose from {', '.join(PRESETS)}.")
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU.")
    measured: dict[Product, list[Tile]] = {}
    for preset in presets:
        layers = FirstLayers(preset, torch.device("cuda"), _CONTEXT, args.tp)
        measured |= tune(layers, {*measured, *(read_table() if args.new else ())})
        write_table(read_table() | measured)


if __name__ == "__main__":
    main()
