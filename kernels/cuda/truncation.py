"""Temperature, min-p, top-k and top-p, by selection instead of a sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels.cuda.elementary import INFINITY, to_ordered
from samebits.kernels.cuda.launch import follow_previous, launch
from samebits.kernels.cuda.vocabulary import (
    ABOVE_ALL,
    BELOW_ALL,
    WEIGHT_ONE,
    load_logits,
    logit_of,
    rank_key,
    top_p_weight,
    weight_of,
)
from samebits.kernels.interface import Truncation

_STEP = tl.constexpr(4096)
_PIVOTS = tl.constexpr(8)
_FLOOR_BITS = tl.constexpr(18)


@triton.jit
def _append(candidates: tl.tensor, count: tl.tensor, keys: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    places = tl.cumsum(wanted.to(tl.int32), 0)
    # The list is rewritten in place, so every thread must have read its part.
    tl.debug_barrier()
    tl.store(candidates + count + places - 1, keys, wanted)
    return count + tl.max(places)


@triton.jit
def _list_candidates(
    row: tl.tensor,
    vocabulary: tl.tensor,
    candidates: tl.tensor,
    top: tl.tensor,
    last_key: tl.tensor,
    least_weight: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Write down the keys of the tokens that are still in. Returns their number and their weight."""
    count = 0
    mass = tl.zeros((_STEP,), tl.int64)
    for at in range(0, vocabulary, _STEP):
        ids = at + tl.arange(0, _STEP)
        logits = load_logits(row, ids, vocabulary)
        keys, weights = rank_key(logits, ids), weight_of(logits, top)
        wanted = (ids < vocabulary) & (keys >= last_key) & (weights >= least_weight)
        count = _append(candidates, count, keys, wanted)
        mass += tl.where(wanted, weights, 0)
    return count, tl.sum(mass)


@triton.jit
def _narrow(
    candidates: tl.tensor, count: tl.tensor, need: tl.tensor, top: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Keep the candidates between two neighbouring pivots, which is at most one pivot."""
    tl.debug_barrier()
    pivots = tl.load(candidates + (2 * tl.arange(0, _PIVOTS) + 1) * count // (2 * _PIVOTS))
    reached = tl.zeros((_PIVOTS,), tl.int64)
    for at in range(0, count, STEP):
        places = at + tl.arange(0, STEP)
        keys = tl.load(candidates + places, places < count, BELOW_ALL)
        ahead = keys[None, :] >= pivots[:, None]
        if top is None:
            reached += tl.sum(ahead.to(tl.int32), 1)
        else:
            reached += tl.sum(tl.where(ahead, weight_of(logit_of(keys), top)[None, :], 0), 1)
    enough = reached >= need
    low = tl.max(tl.where(enough, pivots, BELOW_ALL))
    high = tl.min(tl.where(enough, ABOVE_ALL, pivots))
    kept = 0
    for at in range(0, count, STEP):
        places = at + tl.arange(0, STEP)
        keys = tl.load(candidates + places, places < count, ABOVE_ALL)
        kept = _append(candidates, kept, keys, (keys >= low) & (keys < high))
    return kept, need - tl.max(tl.where(enough, 0, reached))


@triton.jit
def _select(candidates: tl.tensor, count: tl.tensor, need: tl.tensor, top: tl.tensor) -> tl.tensor:
    """The key at which the candidates, taken in rank order, reach `need`: by weight, or by number if `top`
    is None."""
    while count > _STEP // 2:
        count, need = _narrow(candidates, count, need, top, _STEP)
    while count > 1:
        count, need = _narrow(candidates, count, need, top, _STEP // 8)
    tl.debug_barrier()
    return tl.load(candidates)


@triton.jit
def _top_k_key(
    row: tl.tensor, vocabulary: tl.tensor, factor: tl.tensor, top_k: tl.tensor, candidates: tl.tensor
) -> tl.tensor:
    """The key of the last token that top-k keeps."""
    last_key = tl.full((), BELOW_ALL, tl.int64)
    if (top_k > 0) & (top_k < vocabulary):
        # The k-th best of the lanes' leaders is a floor that few more than k tokens reach.
        leaders = tl.full((_STEP,), -INFINITY, tl.float32)
        for at in tl.range(0, vocabulary, _STEP, num_stages=3):
            leaders = tl.maximum(leaders, load_logits(row, at + tl.arange(0, _STEP), vocabulary))
        ordered = to_ordered(leaders * factor)
        floor, step = tl.full((), -(2**31), tl.int64), tl.full((), 2**31, tl.int64)
        for _ in range(_FLOOR_BITS):
            floor += tl.where(tl.sum((ordered >= (floor + step).to(tl.int32)).to(tl.int32)) >= top_k, step, 0)
            step >>= 1
        # They are few, and their order is free, so each takes its place from a counter.
        counter = candidates + vocabulary
        tl.store(counter, 0)
        tl.debug_barrier()
        for at in tl.range(0, vocabulary, _STEP, num_stages=3):
            ids = at + tl.arange(0, _STEP)
            scaled = load_logits(row, ids, vocabulary) * factor
            wanted = (ids < vocabulary) & (to_ordered(scaled) >= floor.to(tl.int32))
            places = tl.atomic_add(counter + tl.zeros_like(ids), 1, wanted, sem="relaxed")
            tl.store(candidates + places, rank_key(scaled, ids), wanted)
        tl.debug_barrier()
        count = tl.atomic_add(counter, 0).to(tl.int32)
        last_key = _select(candidates, count, top_k.to(tl.int64), None)
    return last_key


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks"])
def _find_top_k(
    logits: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    last_keys: tl.tensor,
    candidates: tl.tensor,
) -> None:
    follow_previous()
    row = tl.program_id(0).to(tl.int64)
    factor, top_k = tl.div_rn(1.0, tl.load(temperatures + row)), tl.load(top_ks + row)
    key = _top_k_key(logits + row * stride, vocabulary, factor, top_k, candidates + row * (vocabulary + 1))
    tl.store(last_keys + row, key)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps", "min_ps"])
def _truncate(
    logits: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    out: tl.tensor,
    candidates: tl.tensor,
) -> None:
    follow_previous()
    row = tl.program_id(0).to(tl.int64)
    out += row * vocabulary
    candidates += row * (vocabulary + 1)
    factor = tl.div_rn(1.0, tl.load(temperatures + row))
    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
    least_weight = (tl.load(min_ps + row) * WEIGHT_ONE).to(tl.int64)

    tops = tl.full((_STEP,), -INFINITY, tl.float32)
    for at in range(0, vocabulary, _STEP):
        ids = at + tl.arange(0, _STEP)
        scaled = load_logits(logits + row * stride, ids, vocabulary) * factor
        tl.store(out + ids, scaled, ids < vocabulary)
        tops = tl.maximum(tops, scaled)
    top = tl.max(tops)
    tl.debug_barrier()

    if (tl.abs(top) < INFINITY) & ((top_k > 0) | (top_p < 1.0) | (least_weight > 0)):
        last_key = _top_k_key(out, vocabulary, 1.0, top_k, candidates)
        if top_p < 1.0:
            count, mass = _list_candidates(
                out, vocabulary, candidates, top, last_key, tl.maximum(least_weight, 1)
            )
            last_key = _select(candidates, count, top_p_weight(top_p, mass), top)
        for at in range(0, vocabulary, _STEP):
            ids = at + tl.arange(0, _STEP)
            scaled = load_logits(out, ids, vocabulary)
            kept = (rank_key(scaled, ids) >= last_key) & (weight_of(scaled, top) >= least_weight)
            tl.store(out + ids, tl.where(kept, scaled, -INFINITY), ids < vocabulary)


def _room_for_candidates(logits: Tensor) -> Tensor:
    """For each row, a key for every token and then a counter."""
    return logits.new_empty((len(logits), logits.shape[1] + 1), dtype=torch.int64)


def top_k_keys(logits: Tensor, truncation: Truncation) -> Tensor:
    """For each row, the key of the last token that top-k keeps."""
    rows, vocabulary = logits.shape
    candidates = _room_for_candidates(logits)
    last_keys = candidates.new_empty(rows)
    arguments = logits, logits.stride(0), vocabulary, truncation.temperature, truncation.top_k
    launch(_find_top_k, (rows,), *arguments, last_keys, candidates, num_warps=16)
    return last_keys


def truncate(logits: Tensor, truncation: Truncation) -> Tensor:
    rows, vocabulary = logits.shape
    out = logits.new_empty((rows, vocabulary))
    candidates = _room_for_candidates(logits)
    launch(
        _truncate, (rows,), logits, logits.stride(0), vocabulary, *truncation, out, candidates, num_warps=16
    )
    return out
