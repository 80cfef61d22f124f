"""Causal attention over a paged cache, one algorithm for prefill and decode, with or without MLA.

The cache is [slots, kv_heads, entry size]. An entry starts with its key, and holds its value at some offset.
Each tile of entries is copied out of its blocks first, so the block size plays no part in the arithmetic.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from samebits.kernels.arithmetic import DOT_GROUP, KEY_CHUNK, KEY_TILE, LOWEST_SCORE
from samebits.kernels.cpu.dot import dot, set_row, transpose
from samebits.kernels.cpu.jit import helper
from samebits.kernels.cpu.lanes import GROUP_WORDS, LANES, MAX_ROWS
from samebits.kernels.cpu.memory import Pointer, at, bf16s, int32s, release, zeros
from samebits.kernels.cpu.pool import ParallelKernel
from samebits.kernels.cpu.scalars import (
    COARSE,
    INFINITY,
    LOG2_E,
    ONE,
    ZERO,
    exp2,
    from_bf16,
    largest,
    round_up,
    to_bf16,
)

_TILE_GROUPS = KEY_TILE // DOT_GROUP
_PANEL_SUMS = MAX_ROWS * LANES


class _Sizes(NamedTuple):
    key_groups: int
    value_offset: int
    value_panels: int
    tile_stride: int
    window: int


class _Pages(NamedTuple):
    """One key head's entries for one sequence."""

    entries: Pointer
    entry_size: int
    slot_stride: int
    blocks: Pointer
    block_size: int


class _State(NamedTuple):
    """Of up to MAX_ROWS queries."""

    top: Pointer
    total: Pointer
    sums: Pointer  # [value panels, MAX_ROWS, LANES]


class _Scratch(NamedTuple):
    query: Pointer  # one, padded
    queries: Pointer  # as an operand
    positions: Pointer  # of the queries
    tile: Pointer  # [KEY_TILE, tile stride]. What it holds past the keys in use is finite, and meets zeros.
    panel: Pointer
    scores: Pointer  # [MAX_ROWS, KEY_TILE]
    decays: Pointer
    weights: Pointer  # bf16 [MAX_ROWS, KEY_TILE]
    weight_rows: Pointer  # as an operand
    ones: Pointer  # as an operand
    no_sums: Pointer
    sums: Pointer


@helper
def _new_state(sizes: _Sizes) -> _State:
    sums = zeros(sizes.value_panels * _PANEL_SUMS, float32)
    return _State(zeros(MAX_ROWS, float32), zeros(MAX_ROWS, float32), sums)


@helper
def _new_scratch(sizes: _Sizes) -> _Scratch:
    scratch = _Scratch(
        query=zeros(sizes.key_groups * DOT_GROUP, np.uint16),
        queries=zeros(sizes.key_groups * MAX_ROWS * GROUP_WORDS, float32),
        positions=zeros(MAX_ROWS, np.int64),
        tile=zeros(KEY_TILE * sizes.tile_stride, np.uint16),
        panel=zeros(max(sizes.key_groups, _TILE_GROUPS) * DOT_GROUP * LANES, np.uint16),
        scores=zeros(MAX_ROWS * KEY_TILE, float32),
        decays=zeros(MAX_ROWS, float32),
        weights=zeros(MAX_ROWS * KEY_TILE, np.uint16),
        weight_rows=zeros(_TILE_GROUPS * MAX_ROWS * GROUP_WORDS, float32),
        ones=zeros(_TILE_GROUPS * GROUP_WORDS, float32),
        no_sums=zeros(_PANEL_SUMS, float32),
        sums=zeros(_PANEL_SUMS, float32),
    )
    for j in range(KEY_TILE):
        scratch.weights[j] = to_bf16(ONE)
    set_row(scratch.ones, 1, 0, scratch.weights, _TILE_GROUPS)
    return scratch


@helper
def _reset(state: _State, rows: int, sizes: _Sizes) -> None:
    for row in range(rows):
        state.top[row], state.total[row] = float32(LOWEST_SCORE), ZERO
    for panel in range(sizes.value_panels):
        for i in range(rows * LANES):
            state.sums[panel * _PANEL_SUMS + i] = ZERO


@helper
def _score(scratch: _Scratch, rows: int, start: int, keys: int, sizes: _Sizes) -> None:
    for first in range(0, KEY_TILE, LANES):
        if first < keys:
            entries = at(scratch.tile, first * sizes.tile_stride)
            transpose(entries, sizes.tile_stride, sizes.key_groups, scratch.panel)
            dot(scratch.queries, rows, sizes.key_groups, scratch.panel, LANES, scratch.no_sums, scratch.sums)
        for row in range(rows):
            last = scratch.positions[row] - start - first
            for j in range(LANES):
                score = scratch.sums[row * LANES + j]
                scratch.scores[row * KEY_TILE + first + j] = (
                    score if last - sizes.window < j <= last else -INFINITY
                )


@helper
def _add_tile(state: _State, scratch: _Scratch, rows: int, keys: int, sizes: _Sizes) -> None:
    # Groups of masked keys change nothing.
    groups = round_up(keys, DOT_GROUP) // DOT_GROUP
    for row in range(rows):
        scores, weights = at(scratch.scores, row * KEY_TILE), at(scratch.weights, row * KEY_TILE)
        top = largest(scores, KEY_TILE, state.top[row])
        scratch.decays[row] = exp2(state.top[row] - top, COARSE)
        state.top[row] = top
        for j in range(KEY_TILE):
            weights[j] = to_bf16(exp2(scores[j] - top, COARSE))
        set_row(scratch.weight_rows, rows, row, weights, groups)

    # For the totals each query takes a lane, so that one product by ones serves them all.
    transpose(scratch.weights, KEY_TILE, groups, scratch.panel)
    for row in range(LANES):
        scratch.sums[row] = state.total[row] * scratch.decays[row] if row < rows else ZERO
    dot(scratch.ones, 1, groups, scratch.panel, LANES, scratch.sums, state.total)

    for panel in range(sizes.value_panels):
        sums = at(state.sums, panel * _PANEL_SUMS)
        for row in range(rows):
            decay = scratch.decays[row]
            for i in range(row * LANES, (row + 1) * LANES):
                scratch.sums[i] = sums[i] * decay
        values = at(scratch.tile, sizes.value_offset + panel * LANES)
        dot(scratch.weight_rows, rows, groups, values, sizes.tile_stride, scratch.sums, sums)


@helper
def _merge(merged: _State, chunk: _State, rows: int, sizes: _Sizes) -> None:
    for row in range(rows):
        top = max(merged.top[row], chunk.top[row])
        a, b = exp2(merged.top[row] - top, COARSE), exp2(chunk.top[row] - top, COARSE)
        merged.top[row] = top
        merged.total[row] = merged.total[row] * a + chunk.total[row] * b
        for first in range(row * LANES, sizes.value_panels * _PANEL_SUMS, _PANEL_SUMS):
            for i in range(first, first + LANES):
                merged.sums[i] = merged.sums[i] * a + chunk.sums[i] * b


@helper
def _gather(pages: _Pages, start: int, keys: int, tile: Pointer, tile_stride: int) -> None:
    block, offset = divmod(start, pages.block_size)
    for j in range(keys):
        source = at(pages.entries, (pages.blocks[block] * pages.block_size + offset) * pages.slot_stride)
        target = at(tile, j * tile_stride)
        for i in range(pages.entry_size):
            target[i] = source[i]
        offset += 1
        if offset == pages.block_size:
            block, offset = block + 1, 0


@helper
def _attend(
    pages: _Pages, scratch: _Scratch, merged: _State, chunk: _State, rows: int, sizes: _Sizes
) -> None:
    """Take the queries in `scratch` through all their keys. What is masked for a query changes nothing."""
    length = scratch.positions[rows - 1] + 1
    first = max(scratch.positions[0] - sizes.window + 1, 0) // KEY_TILE * KEY_TILE
    _reset(merged, rows, sizes)
    for chunk_start in range(first - first % KEY_CHUNK, length, KEY_CHUNK):
        _reset(chunk, rows, sizes)
        for start in range(max(chunk_start, first), min(chunk_start + KEY_CHUNK, length), KEY_TILE):
            keys = min(KEY_TILE, length - start)
            _gather(pages, start, keys, scratch.tile, sizes.tile_stride)
            _score(scratch, rows, start, keys, sizes)
            _add_tile(chunk, scratch, rows, keys, sizes)
        _merge(merged, chunk, rows, sizes)


@helper
def _write_output(state: _State, row: int, size: int, out: Pointer) -> None:
    factor = ONE / state.total[row]
    for first in range(0, size, LANES):
        sums = at(state.sums, first * MAX_ROWS + row * LANES)
        for i in range(min(LANES, size - first)):
            out[first + i] = to_bf16(sums[i] * factor)


@helper
def _mix(
    piece: int,
    pieces: int,
    queries: int,
    heads: int,
    key_size: int,
    cache: int,
    kv_heads: int,
    value_offset: int,
    value_size: int,
    block_size: int,
    window: int,
    sinks: int,
    sequences: int,
    starts: int,
    counts: int,
    block_offsets: int,
    blocks: int,
    out: int,
) -> None:
    """From queries [tokens, heads, key_size] to [tokens, heads, value_size]."""
    entry_size, sharing = max(key_size, value_offset + value_size), heads // kv_heads
    sizes = _Sizes(
        key_groups=round_up(key_size, DOT_GROUP) // DOT_GROUP,
        value_offset=value_offset,
        value_panels=round_up(value_size, LANES) // LANES,
        tile_stride=round_up(entry_size, LANES) + LANES,
        window=window,
    )
    scratch, merged, chunk = _new_scratch(sizes), _new_state(sizes), _new_state(sizes)
    places = zeros(MAX_ROWS, np.int64)
    task = first_token = 0
    for sequence in range(sequences):
        table = at(int32s(blocks), int32s(block_offsets)[sequence])
        count = int32s(counts)[sequence]
        for kv_head in range(kv_heads):
            entries = at(bf16s(cache), kv_head * entry_size)
            pages = _Pages(entries, entry_size, kv_heads * entry_size, table, block_size)
            # A task is up to MAX_ROWS of the sequence's queries that share this head's keys.
            for first in range(0, count * sharing, MAX_ROWS):
                task += 1
                if task % pieces != piece:
                    continue
                rows = min(MAX_ROWS, count * sharing - first)
                for row in range(rows):
                    token, head = divmod(first + row, sharing)
                    places[row] = (first_token + token) * heads + kv_head * sharing + head
                    scratch.positions[row] = int32s(starts)[sequence] + token
                    for i in range(key_size):
                        scratch.query[i] = bf16s(queries)[places[row] * key_size + i]
                    set_row(scratch.queries, rows, row, scratch.query, sizes.key_groups)
                _attend(pages, scratch, merged, chunk, rows, sizes)
                if sinks:
                    _reset(chunk, rows, sizes)
                    for row in range(rows):
                        chunk.top[row] = from_bf16(bf16s(sinks)[places[row] % heads]) * LOG2_E
                        chunk.total[row] = ONE
                    _merge(merged, chunk, rows, sizes)
                for row in range(rows):
                    _write_output(merged, row, value_size, at(bf16s(out), places[row] * value_size))
        first_token += count
    release(scratch)
    release(merged)
    release(chunk)
    release((places,))


mix = ParallelKernel(_mix)
