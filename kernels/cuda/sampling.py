"""Drawing tokens and reporting logprobs.

A row is cut into spans that are read in parallel. Maxima and integer sums have no order, so the cut is free.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels import arithmetic, interface
from samebits.kernels.cuda.elementary import INFINITY
from samebits.kernels.cuda.launch import ceil_div, follow_previous, launch, power_of_two
from samebits.kernels.cuda.vocabulary import (
    BELOW_ALL,
    fraction_of,
    id_of,
    load_logits,
    logit_of,
    rank_key,
    weight_of,
)

_SPAN = tl.constexpr(4096)
_WARPS = 8
_NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
_GREEDY = tl.constexpr(interface.GREEDY)
_WEIGHT_BITS = tl.constexpr(arithmetic.WEIGHT_BITS)
_LN_2 = tl.constexpr(arithmetic.LN_2)
_SQRT_2 = tl.constexpr(arithmetic.SQRT_2)
_LOG_TERMS = tl.constexpr(arithmetic.LOG_TERMS)


@triton.jit
def _load_span(
    logits: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor, span: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    ids = span * _SPAN + tl.arange(0, _SPAN)
    return load_logits(logits + tl.program_id(0).to(tl.int64) * stride, ids, vocabulary), ids


@triton.jit
def _load_summaries(
    table: tl.tensor, vocabulary: tl.tensor, other: tl.constexpr, SPANS: tl.constexpr
) -> tl.tensor:
    spans = tl.arange(0, SPANS)
    return tl.load(table + tl.program_id(0) * SPANS + spans, spans * _SPAN < vocabulary, other)


@triton.jit
def _find_leaders(
    logits: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor, leaders: tl.tensor, SPANS: tl.constexpr
) -> None:
    follow_previous()
    values, ids = _load_span(logits, stride, vocabulary, tl.program_id(1))
    top = tl.max(values)
    key = rank_key(top, tl.min(tl.where(values == top, ids, vocabulary)))
    tl.store(leaders + tl.program_id(0) * SPANS + tl.program_id(1), key)


@triton.jit
def _weigh(
    logits: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    leaders: tl.tensor,
    masses: tl.tensor,
    SPANS: tl.constexpr,
) -> None:
    follow_previous()
    values, _ = _load_span(logits, stride, vocabulary, tl.program_id(1))
    top = logit_of(tl.max(_load_summaries(leaders, vocabulary, BELOW_ALL, SPANS)))
    tl.store(masses + tl.program_id(0) * SPANS + tl.program_id(1), tl.sum(weight_of(values, top)))


@triton.jit(do_not_specialize_on_alignment=["noise"])
def _draw(
    logits: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    leaders: tl.tensor,
    masses: tl.tensor,
    noise: tl.tensor,
    tokens: tl.tensor,
    SPANS: tl.constexpr,
) -> None:
    follow_previous()
    best = tl.max(_load_summaries(leaders, vocabulary, BELOW_ALL, SPANS))
    top, token = logit_of(best), id_of(best)
    if noise is not None:
        bits = tl.load(noise + tl.program_id(0))
        if bits != _GREEDY:
            span_masses = _load_summaries(masses, vocabulary, 0, SPANS)
            target = fraction_of(tl.sum(span_masses), bits, 63)
            passed = tl.cumsum(span_masses, 0) <= target
            span = tl.sum(passed.to(tl.int32))
            target -= tl.sum(tl.where(passed, span_masses, 0))
            values, _ = _load_span(logits, stride, vocabulary, span)
            token = span * _SPAN + tl.sum((tl.cumsum(weight_of(values, top), 0) <= target).to(tl.int32))
    tl.store(tokens + tl.program_id(0), tl.where(tl.abs(top) < INFINITY, token, _NO_TOKEN))


@triton.jit
def _log_mass(mass: tl.tensor) -> tl.tensor:
    bits = mass.to(tl.float64).to(tl.int64, bitcast=True)
    exponent = (bits >> 52) - 1023
    mantissa = (bits - (exponent << 52)).to(tl.float64, bitcast=True)
    high = mantissa > tl.full((), _SQRT_2, tl.float64)
    mantissa = tl.where(high, mantissa * 0.5, mantissa)
    exponent += high.to(tl.int64)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = tl.full((), 1.0 / (2 * _LOG_TERMS - 1), tl.float64)
    for term in tl.static_range(1, _LOG_TERMS):
        series = series * square + 1.0 / (2 * (_LOG_TERMS - term) - 1)
    return ((exponent - _WEIGHT_BITS).to(tl.float64) * _LN_2 + 2.0 * ratio * series).to(tl.float32)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["tokens"])
def _report(
    logits: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    leaders: tl.tensor,
    masses: tl.tensor,
    tokens: tl.tensor,
    chosen: tl.tensor,
    top_ids: tl.tensor,
    top_logprobs: tl.tensor,
    count: tl.tensor,
    SPANS: tl.constexpr,
) -> None:
    follow_previous()
    row = tl.program_id(0).to(tl.int64)
    keys = _load_summaries(leaders, vocabulary, BELOW_ALL, SPANS)
    top = logit_of(tl.max(keys))
    log_total = _log_mass(tl.sum(_load_summaries(masses, vocabulary, 0, SPANS)))
    token = tl.load(tokens + row)
    logit = tl.load(
        logits + row * stride + token, (token != _NO_TOKEN) & (tl.abs(top) < INFINITY), float("nan")
    )
    tl.store(chosen + row, (logit - top) - log_total)
    for place in range(count):
        best = tl.max(keys)
        tl.store(top_ids + row * count + place, id_of(best))
        tl.store(top_logprobs + row * count + place, (logit_of(best) - top) - log_total)
        # The span that gave this token puts its next best forward.
        values, ids = _load_span(logits, stride, vocabulary, id_of(best) // _SPAN)
        rivals = rank_key(values, ids)
        keys = tl.where(keys == best, tl.max(tl.where(rivals < best, rivals, BELOW_ALL)), keys)


def _summarize(logits: Tensor, *, weigh: bool) -> tuple[tuple[Tensor, int, int, Tensor, Tensor], int]:
    """Find each span's best key and, if asked, its weight. Returns the last kernel's first arguments."""
    rows, vocabulary = logits.shape
    spans = ceil_div(vocabulary, _SPAN.value)
    # Two int64 keep each table aligned, and so compiled once.
    padded = max(power_of_two(spans), 2)
    leaders, masses = torch.empty((2, rows, padded), dtype=torch.int64, device=logits.device)
    source = logits, logits.stride(0), vocabulary
    launch(_find_leaders, (rows, spans), *source, leaders, padded, num_warps=_WARPS)
    if weigh:
        launch(_weigh, (rows, spans), *source, leaders, masses, padded, num_warps=_WARPS)
    return (*source, leaders, masses), padded


def draw(logits: Tensor, noise: Tensor | None) -> Tensor:
    summary, spans = _summarize(logits, weigh=noise is not None)
    tokens = torch.empty(len(logits), dtype=torch.int32, device=logits.device)
    launch(_draw, (len(logits),), *summary, noise, tokens, spans, num_warps=_WARPS)
    return tokens


def logprobs(logits: Tensor, tokens: Tensor, count: int) -> interface.Logprobs:
    rows = len(logits)
    summary, spans = _summarize(logits, weigh=True)
    report = interface.Logprobs(
        logits.new_empty(rows), tokens.new_empty((rows, count)), logits.new_empty((rows, count))
    )
    launch(_report, (rows,), *summary, tokens, *report, count, spans, num_warps=_WARPS)
    return report
