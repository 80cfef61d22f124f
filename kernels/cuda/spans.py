"""The sampler's passes over whole rows, which leave each span's best key and its weight.

A row is cut into spans that are read in parallel. Maxima and integer sums have no order, so the cut is free.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from samebits.kernels.cuda.elementary import INFINITY
from samebits.kernels.cuda.launch import follow_previous
from samebits.kernels.cuda.vocabulary import (
    BELOW_ALL,
    WEIGHT_ONE,
    id_of,
    load_logits,
    logit_of,
    rank_key,
    real_weight_of,
    weight_of,
)

SPAN = tl.constexpr(4096)

# A row's inverse temperature, and the least weight and the last key of a token that is still in.
Shaping: TypeAlias = tl.tuple


@triton.jit
def load_span(
    logits: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor, span: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    ids = span * SPAN + tl.arange(0, SPAN)
    return tl.load(logits + tl.program_id(0).to(tl.int64) * stride + ids, ids < vocabulary, -INFINITY), ids


@triton.jit
def load_summaries(
    table: tl.tensor, vocabulary: tl.tensor, other: tl.constexpr, SPANS: tl.constexpr
) -> tl.tensor:
    spans = tl.arange(0, SPANS)
    return tl.load(table + tl.program_id(0) * SPANS + spans, spans * SPAN < vocabulary, other)


@triton.jit
def find_leaders(
    logits: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor, leaders: tl.tensor, SPANS: tl.constexpr
) -> None:
    follow_previous()
    ids = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    values = load_logits(logits + tl.program_id(0).to(tl.int64) * stride, ids, vocabulary)
    top = tl.max(values)
    key = rank_key(top, tl.min(tl.where(values == top, ids, vocabulary)))
    tl.store(leaders + tl.program_id(0) * SPANS + tl.program_id(1), key)


@triton.jit
def load_shaping(temperatures: tl.tensor, min_ps: tl.tensor, last_keys: tl.tensor) -> Shaping:
    factor, least_weight, last_key = 1.0, 0.0, rank_key(tl.full((), -INFINITY, tl.float32), 0)
    if temperatures is not None:
        row = tl.program_id(0)
        factor = tl.div_rn(1.0, tl.load(temperatures + row))
        last_key = tl.maximum(tl.load(last_keys + row), last_key)
        least_weight = (tl.load(min_ps + row) * WEIGHT_ONE).to(tl.int64).to(tl.float32)
    return factor, least_weight, last_key


@triton.jit
def shaped_weights(values: tl.tensor, ids: tl.tensor, top: tl.tensor, shaping: Shaping) -> tl.tensor:
    factor, least_weight, last_key = shaping
    scaled = values * factor
    weights = real_weight_of(scaled, top * factor)
    # Instructions bound these passes, and comparing keys would take more. A tie goes to the lower id.
    least_logits = tl.where(ids <= id_of(last_key), logit_of(last_key), logit_of(last_key + 2**32))
    weights = tl.where(scaled >= least_logits, weights, 0.0)
    return tl.where(weights >= least_weight, weights, 0.0).to(tl.int64)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "min_ps"])
def weigh(
    logits: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    leaders: tl.tensor,
    masses: tl.tensor,
    shaped_masses: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    last_keys: tl.tensor,
    SPANS: tl.constexpr,
) -> None:
    """Each span's weight as it is, after temperature, min-p and top-k, or both."""
    follow_previous()
    values, ids = load_span(logits, stride, vocabulary, tl.program_id(1))
    shaping = load_shaping(temperatures, min_ps, last_keys)
    top = logit_of(tl.max(load_summaries(leaders, vocabulary, BELOW_ALL, SPANS)))
    place = tl.program_id(0) * SPANS + tl.program_id(1)
    if masses is not None:
        tl.store(masses + place, tl.sum(weight_of(values, top)))
    if shaped_masses is not None:
        tl.store(shaped_masses + place, tl.sum(shaped_weights(values, ids, top, shaping)))
