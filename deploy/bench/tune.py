"""Measures matrix tiles on a GPU and rewrites tiles.json: `python -m samebits.deploy.bench.tune [PRESET...]`.

In a small step each kernel overlaps its neighbours, so a tile is judged by the time of several whole layers.
"""

import argparse
import statistics
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from samebits.deploy.bench.command import ONE_GPU_PRESETS, PRESETS, count
from samebits.deploy.bench.first_layers import MOST_DECODED, FirstLayers, Run, TunedKernels
from samebits.kernels.cuda.candidates import candidates
from samebits.kernels.cuda.tiles import TOKEN_BUCKETS, Product, Tile, product_tile, read_table, write_table

_CONTEXT = 256
_STARTS: dict[str, tuple[Any, ...]] = {
    "eager": (False, True),
    "prefetch": (0, 4, 8, 16, 32),
    "pace": (0, 1500, 3000),
}
_PLAIN_START = {name: values[0] for name, values in _STARTS.items()}
_FINALISTS = 4
_PASSES = 2
# Each further tile is one more kernel to compile at start-up, so it must gain this much.
_WORTH_COMPILING = 0.998

# The microseconds that a tile takes, as the median of so many replays.
Timer = Callable[[Tile, int], float]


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
    """The tile in use, and the candidates that fit the GPU. Each must give the same bits."""
    usable = [product_tile(product, tokens)]
    expected = run(usable[0]).view(torch.int16)
    for tile in candidates(product, tokens):
        try:
            bits = run(tile).view(torch.int16)
        except OutOfResources:
            continue
        if not torch.equal(bits, expected):
            raise AssertionError(f"{tile} changes the bits of {product} at {tokens} tokens.")
        usable.append(tile)
    return usable


def _fastest(tiles: Iterable[Tile], time: Timer, before: Tile | None) -> Tile:
    """`before` is the choice for the bucket below."""

    def cost(tile: Tile) -> float:
        known = before is not None and replace(before, **_PLAIN_START) == replace(tile, **_PLAIN_START)
        return time(tile, 8) * (_WORTH_COMPILING if known else 1)

    return min(dict.fromkeys(tiles), key=cost)


def _options(tile: Tile, product: Product, runs_ahead: bool) -> list[str]:
    """Those of _STARTS that have an effect."""
    if not tile.streamed or tile.groups or (product.experts and not tile.by_warps):
        return ["prefetch"]
    return [name for name in _STARTS if runs_ahead or name != "pace"]


def _with_best_start(tile: Tile, options: list[str], time: Timer) -> Tile:
    """Varies how the kernel overlaps its neighbours, one option at a time."""
    for name in options:
        changed = (replace(tile, **{name: value}) for value in _STARTS[name])
        tile = _fastest((tile, *changed), time, None)
    return tile


def tune_bucket(
    layers: FirstLayers, bucket: int, before: dict[Product, Tile], wanted: Callable[[Product], bool]
) -> dict[Product, Tile]:
    """`before` has the choices for the bucket below."""
    kernels, stopwatch = layers.kernels, Stopwatch()
    tokens = 1 if bucket == TOKEN_BUCKETS[0] else bucket
    rows = 1 if tokens <= MOST_DECODED else _CONTEXT
    step = layers.begin(tokens // rows, rows, _CONTEXT)
    kernels.tiles.clear()
    in_step = kernels.watch(step)
    # Logits come a few rows at a time, so a larger step keeps their tile.
    logits = kernels.watch(partial(layers.model.logits, step())) if rows == 1 else {}
    overlapping: dict[Product, tuple[list[Tile], Timer]] = {}
    for product, runs in (in_step | logits).items():
        if not wanted(product):
            continue
        whole = product in in_step and rows == 1
        time: Timer = partial(_time, stopwatch, kernels, product, step if whole else None, runs)
        tiles = usable_tiles(product, tokens, runs[0])
        tiles = tiles if kernels.runs_ahead else [replace(tile, pace=0) for tile in tiles]
        finalists = sorted(tiles, key=lambda tile: time(tile, 4))[:_FINALISTS]
        kernels.tiles[product] = _fastest(finalists, time, before.get(product))
        if whole and not product.mxfp4:
            overlapping[product] = finalists, time
    # The best start of one product depends on those of its neighbours.
    for product, (finalists, time) in [*overlapping.items()] * _PASSES:
        options = partial(_options, product=product, runs_ahead=kernels.runs_ahead)
        chosen = _with_best_start(kernels.tiles[product], options(kernels.tiles[product]), time)
        tiles = [
            replace(tile, **{name: getattr(chosen, name) for name in options(tile)}) for tile in finalists
        ]
        kernels.tiles[product] = _fastest((chosen, *tiles), time, before.get(product))
    print(f"{tokens:5} tokens {stopwatch.microseconds(step):9.1f} us", flush=True)
    return before | kernels.tiles


def tune(layers: FirstLayers, done: set[Product]) -> dict[Product, list[Tile]]:
    buckets: list[dict[Product, Tile]] = [{}]
    for bucket in TOKEN_BUCKETS:
        buckets.append(tune_bucket(layers, bucket, buckets[-1], lambda product: product not in done))
    return {product: [tiles[product] for tiles in buckets[1:]] for product in buckets[1]}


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
    parser.add_argument("--gather", choices=("nccl", "symm_mem"), default="nccl", help="with -tp")
    parser.add_argument("--new", action="store_true", help="leave the products that the table has")
    args = parser.parse_args()
    presets = args.presets or ONE_GPU_PRESETS
    if unknown := [name for name in presets if name not in PRESETS]:
        parser.error(f"there is no preset {unknown[0]}. Choose from {', '.join(PRESETS)}.")
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU.")
    measured: dict[Product, list[Tile]] = {}
    for preset in presets:
        layers = FirstLayers(preset, torch.device("cuda"), _CONTEXT, args.tp, args.gather)
        measured |= tune(layers, {*measured, *(read_table() if args.new else ())})
        write_table(read_table() | measured)


if __name__ == "__main__":
    main()
