"""Drawing tokens and reporting logprobs.

A row is cut into spans that are read in parallel. Maxima and integer sums have no order, so the cut is free.
"""

from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels import arithmetic, interface
from samebits.kernels.cuda.elementary import INFINITY
from samebits.kernels.cuda.launch import ceil_div, follow_previous, launch, power_of_two
from samebits.kernels.cuda.truncation import top_k_keys
from samebits.kernels.cuda.vocabulary import (
    BELOW_ALL,
    WEIGHT_ONE,
    fraction_of,
    id_of,
    load_logits,
    logit_of,
    rank_key,
    real_weight_of,
    top_p_weight,
    weight_of,
)

_SPAN = tl.constexpr(4096)
_WARPS = 8
_TWO_ROWS_A_PROCESSOR = {"num_warps": 16, "maxnreg": 64}
_NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
_GREEDY = tl.constexpr(interface.GREEDY)
_WEIGHT_BITS = tl.constexpr(arithmetic.WEIGHT_BITS)
_LN_2 = tl.constexpr(arithmetic.LN_2)
_SQRT_2 = tl.constexpr(arithmetic.SQRT_2)
_LOG_TERMS = tl.constexpr(arithmetic.LOG_TERMS)
_MIX_STEP, _MIX_FIRST, _MIX_SECOND = map(tl.constexpr, (arithmetic.MIX_STEP, *arithmetic.MIX_MULTIPLIERS))

# A row's inverse temperature, and the least weight and the last key of a token that is still in.
Shaping: TypeAlias = tl.tuple


@triton.jit
def _load_span(
    logits: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor, span: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    ids = span * _SPAN + tl.arange(0, _SPAN)
    return tl.load(logits + tl.program_id(0).to(tl.int64) * stride + ids, ids < vocabulary, -INFINITY), ids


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
    ids = tl.program_id(1) * _SPAN + tl.arange(0, _SPAN)
    values = load_logits(logits + tl.program_id(0).to(tl.int64) * stride, ids, vocabulary)
    top = tl.max(values)
    key = rank_key(top, tl.min(tl.where(values == top, ids, vocabulary)))
    tl.store(leaders + tl.program_id(0) * SPANS + tl.program_id(1), key)


@triton.jit
def _load_shaping(temperatures: tl.tensor, min_ps: tl.tensor, last_keys: tl.tensor) -> Shaping:
    factor, least_weight, last_key = 1.0, 0.0, rank_key(tl.full((), -INFINITY, tl.float32), 0)
    if temperatures is not None:
        row = tl.program_id(0)
        factor = tl.div_rn(1.0, tl.load(temperatures + row))
        last_key = tl.maximum(tl.load(last_keys + row), last_key)
        least_weight = (tl.load(min_ps + row) * WEIGHT_ONE).to(tl.int64).to(tl.float32)
    return factor, least_weight, last_key


@triton.jit
def _shaped_weights(values: tl.tensor, ids: tl.tensor, top: tl.tensor, shaping: Shaping) -> tl.tensor:
    factor, least_weight, last_key = shaping
    scaled = values * factor
    weights = real_weight_of(scaled, top * factor)
    # Instructions bound these passes, and comparing keys would take more. A tie goes to the lower id.
    least_logits = tl.where(ids <= id_of(last_key), logit_of(last_key), logit_of(last_key + 2**32))
    weights = tl.where(scaled >= least_logits, weights, 0.0)
    return tl.where(weights >= least_weight, weights, 0.0).to(tl.int64)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "min_ps"])
def _weigh(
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
    values, ids = _load_span(logits, stride, vocabulary, tl.program_id(1))
    shaping = _load_shaping(temperatures, min_ps, last_keys)
    top = logit_of(tl.max(_load_summaries(leaders, vocabulary, BELOW_ALL, SPANS)))
    place = tl.program_id(0) * SPANS + tl.program_id(1)
    if masses is not None:
        tl.store(masses + place, tl.sum(weight_of(values, top)))
    if shaped_masses is not None:
        tl.store(shaped_masses + place, tl.sum(_shaped_weights(values, ids, top, shaping)))


@triton.jit
def _pick(
    source: tl.tuple, top: tl.tensor, shaping: Shaping, masses: tl.tensor, bits: tl.tensor
) -> tl.tensor:
    target = fraction_of(tl.sum(masses), bits, 63)
    passed = tl.cumsum(masses, 0) <= target
    span = tl.sum(passed.to(tl.int32))
    target -= tl.sum(tl.where(passed, masses, 0))
    values, ids = _load_span(source[0], source[1], source[2], span)
    reached = tl.cumsum(_shaped_weights(values, ids, top, shaping), 0)
    return span * _SPAN + tl.sum((reached <= target).to(tl.int32))


@triton.jit
def _next_bits(bits: tl.tensor) -> tl.tensor:
    state = bits.to(tl.uint64) + _MIX_STEP
    state = (state ^ (state >> 30)) * _MIX_FIRST
    state = (state ^ (state >> 27)) * _MIX_SECOND
    return ((state ^ (state >> 31)) >> 1).to(tl.int64)


@triton.jit
def _pick_within(
    source: tl.tuple, top: tl.tensor, shaping: Shaping, masses: tl.tensor, bits: tl.tensor, top_p: tl.tensor
) -> tl.tensor:
    """Pick until top-p keeps the token."""
    logits, stride, vocabulary = source
    factor, least_weight, last_key = shaping
    limit = top_p_weight(top_p, tl.sum(masses))
    token, rejected = 0, True
    while rejected:
        token = _pick(source, top, (factor, least_weight, last_key), masses, bits)
        rejected = top_p < 1.0
        if rejected:
            logit = tl.load(logits + tl.program_id(0).to(tl.int64) * stride + token)
            last_key = rank_key(logit * factor, token) + 1
            span = 0
            values, ids = _load_span(logits, stride, vocabulary, span)
            # Each span that is weighed again lowers a bound on what is ahead. Most tokens pass after a few.
            while rejected & (span * _SPAN < vocabulary):
                coming = _load_span(logits, stride, vocabulary, span + 1)
                ahead = tl.sum(_shaped_weights(values, ids, top, (factor, least_weight, last_key)))
                masses = tl.where(tl.arange(0, masses.shape[0]) == span, ahead, masses)
                rejected = tl.sum(masses) >= limit
                values, ids = coming
                span += 1
            bits = _next_bits(bits)
    return token


@triton.jit(do_not_specialize_on_alignment=["temperatures", "min_ps", "top_ps", "noise"])
def _draw(
    logits: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    leaders: tl.tensor,
    masses: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    last_keys: tl.tensor,
    top_ps: tl.tensor,
    noise: tl.tensor,
    tokens: tl.tensor,
    SPANS: tl.constexpr,
) -> None:
    follow_previous()
    best = tl.max(_load_summaries(leaders, vocabulary, BELOW_ALL, SPANS))
    top, token = logit_of(best), id_of(best)
    shaping = _load_shaping(temperatures, min_ps, last_keys)
    usable = tl.abs(top * shaping[0]) < INFINITY
    if noise is not None:
        bits = tl.load(noise + tl.program_id(0))
        if usable & (bits != _GREEDY):
            source = logits, stride, vocabulary
            span_masses = _load_summaries(masses, vocabulary, 0, SPANS)
            if top_ps is None:
                token = _pick(source, top, shaping, span_masses, bits)
            else:
                top_p = tl.load(top_ps + tl.program_id(0))
                token = _pick_within(source, top, shaping, span_masses, bits, top_p)
    tl.store(tokens + tl.program_id(0), tl.where(usable, token, _NO_TOKEN))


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
        if place + 1 < count:
            # The span that gave this token puts its next best forward.
            values, ids = _load_span(logits, stride, vocabulary, id_of(best) // _SPAN)
            behind = (values < logit_of(best)) | ((values == logit_of(best)) & (ids > id_of(best)))
            rival = tl.max(tl.where(behind, values, -INFINITY))
            rival_id = tl.min(tl.where(behind & (values == rival), ids, vocabulary))
            keys = tl.where(keys == best, rank_key(rival, rival_id), keys)


class Spans:
    """Rows of logits with each span's best key and, where a draw or logprobs will need them, its weights."""

    def __init__(
        self,
        logits: Tensor,
        noise: Tensor | None = None,
        truncation: interface.Truncation | None = None,
        *,
        scored: bool = False,
    ) -> None:
        rows, vocabulary = logits.shape
        grid = rows, ceil_div(vocabulary, _SPAN.value)
        # Two int64 keep each table aligned, and so compiled once.
        self._padded = max(power_of_two(grid[1]), 2)
        leaders, masses, shaped = torch.empty(
            (3, rows, self._padded), dtype=torch.int64, device=logits.device
        )
        self._logits, self._noise, self._masses, self._drawn_masses = logits, noise, masses, masses
        self._source = logits, logits.stride(0), vocabulary, leaders
        self._shaping: tuple[Tensor | None, ...] = None, None, None
        self._top_p = None
        launch(_find_leaders, grid, *self._source, self._padded, num_warps=_WARPS)
        if truncation is not None and noise is not None:
            self._shaping = truncation.temperature, truncation.min_p, top_k_keys(logits, truncation)
            self._top_p, self._drawn_masses = truncation.top_p, shaped
            tables: tuple[Tensor | None, ...] = masses if scored else None, shaped
        elif scored or noise is not None:
            tables = masses, None
        else:
            return
        launch(_weigh, grid, *self._source, *tables, *self._shaping, self._padded, num_warps=_WARPS // 2)

    def draw(self) -> Tensor:
        tokens = self._logits.new_empty(len(self._logits), dtype=torch.int32)
        drawing = self._drawn_masses, *self._shaping, self._top_p, self._noise
        launch(_draw, (len(tokens),), *self._source, *drawing, tokens, self._padded, **_TWO_ROWS_A_PROCESSOR)
        return tokens

    def logprobs(self, tokens: Tensor, count: int) -> interface.Logprobs:
        rows, logits = len(tokens), self._logits
        report = interface.Logprobs(
            logits.new_empty(rows), tokens.new_empty((rows, count)), logits.new_empty((rows, count))
        )
        launch(
            _report,
            (rows,),
            *self._source,
            self._masses,
            tokens,
            *report,
            count,
            self._padded,
            num_warps=_WARPS,
        )
        return report
