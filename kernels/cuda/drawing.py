"""Drawing a row's token from the summaries of its spans."""

import triton
import triton.language as tl

from samebits.kernels import arithmetic, interface
from samebits.kernels.cuda.elementary import INFINITY
from samebits.kernels.cuda.launch import follow_previous
from samebits.kernels.cuda.spans import SPAN, Shaping, load_shaping, load_span, load_summaries, shaped_weights
from samebits.kernels.cuda.vocabulary import (
    BELOW_ALL,
    NO_TOKEN,
    fraction_of,
    id_of,
    logit_of,
    rank_key,
    top_p_weight,
)

_GREEDY = tl.constexpr(interface.GREEDY)
_MIX_STEP, _MIX_FIRST, _MIX_SECOND = map(tl.constexpr, (arithmetic.MIX_STEP, *arithmetic.MIX_MULTIPLIERS))


@triton.jit
def _pick(
    source: tl.tuple, top: tl.tensor, shaping: Shaping, masses: tl.tensor, bits: tl.tensor
) -> tl.tensor:
    target = fraction_of(tl.sum(masses), bits, 63)
    passed = tl.cumsum(masses, 0) <= target
    span = tl.sum(passed.to(tl.int32))
    target -= tl.sum(tl.where(passed, masses, 0))
    values, ids = load_span(source[0], source[1], source[2], span)
    reached = tl.cumsum(shaped_weights(values, ids, top, shaping), 0)
    return span * SPAN + tl.sum((reached <= target).to(tl.int32))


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
            values, ids = load_span(logits, stride, vocabulary, span)
            # Each span that is weighed again lowers a bound on what is ahead. Most tokens pass after a few.
            while rejected & (span * SPAN < vocabulary):
                coming = load_span(logits, stride, vocabulary, span + 1)
                ahead = tl.sum(shaped_weights(values, ids, top, (factor, least_weight, last_key)))
                masses = tl.where(tl.arange(0, masses.shape[0]) == span, ahead, masses)
                rejected = tl.sum(masses) >= limit
                values, ids = coming
                span += 1
            bits = _next_bits(bits)
    return token


@triton.jit(do_not_specialize_on_alignment=["temperatures", "min_ps", "top_ps", "noise"])
def draw(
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
    best = tl.max(load_summaries(leaders, vocabulary, BELOW_ALL, SPANS))
    top, token = logit_of(best), id_of(best)
    shaping = load_shaping(temperatures, min_ps, last_keys)
    usable = tl.abs(top * shaping[0]) < INFINITY
    if noise is not None:
        bits = tl.load(noise + tl.program_id(0))
        if usable & (bits != _GREEDY):
            source = logits, stride, vocabulary
            span_masses = load_summaries(masses, vocabulary, 0, SPANS)
            if top_ps is None:
                token = _pick(source, top, shaping, span_masses, bits)
            else:
                top_p = tl.load(top_ps + tl.program_id(0))
                token = _pick_within(source, top, shaping, span_masses, bits, top_p)
    tl.store(tokens + tl.program_id(0), tl.where(usable, token, NO_TOKEN))
