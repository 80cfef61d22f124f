"""Reporting a row's logprobs from the summaries of its spans."""

import triton
import triton.language as tl

from samebits.kernels import arithmetic
from samebits.kernels.cuda.elementary import INFINITY
from samebits.kernels.cuda.launch import follow_previous
from samebits.kernels.cuda.spans import SPAN, load_span, load_summaries
from samebits.kernels.cuda.vocabulary import (
    BELOW_ALL,
    NO_TOKEN,
    id_of,
    logit_of,
    rank_key,
)

_WEIGHT_BITS = tl.constexpr(arithmetic.WEIGHT_BITS)
_LN_2 = tl.constexpr(arithmetic.LN_2)
_SQRT_2 = tl.constexpr(arithmetic.SQRT_2)
_LOG_TERMS = tl.constexpr(arithmetic.LOG_TERMS)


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
def report(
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
    keys = load_summaries(leaders, vocabulary, BELOW_ALL, SPANS)
    top = logit_of(tl.max(keys))
    log_total = _log_mass(tl.sum(load_summaries(masses, vocabulary, 0, SPANS)))
    token = tl.load(tokens + row)
    logit = tl.load(
        logits + row * stride + token, (token != NO_TOKEN) & (tl.abs(top) < INFINITY), float("nan")
    )
    tl.store(chosen + row, (logit - top) - log_total)
    for place in range(count):
        best = tl.max(keys)
        tl.store(top_ids + row * count + place, id_of(best))
        tl.store(top_logprobs + row * count + place, (logit_of(best) - top) - log_total)
        if place + 1 < count:
            # The span that gave this token puts its next best forward.
            values, ids = load_span(logits, stride, vocabulary, id_of(best) // SPAN)
            behind = (values < logit_of(best)) | ((values == logit_of(best)) & (ids > id_of(best)))
            rival = tl.max(tl.where(behind, values, -INFINITY))
            rival_id = tl.min(tl.where(behind & (values == rival), ids, vocabulary))
            keys = tl.where(keys == best, rank_key(rival, rival_id), keys)
