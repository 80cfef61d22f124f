"""What the sampler's kernels share: rank order as one integer, and weights in fixed point."""

import triton
import triton.language as tl

from samebits.kernels import arithmetic, interface
from samebits.kernels.cuda.elementary import INFINITY, LOG2_E, exp2, from_ordered, to_ordered

NO_TOKEN = tl.constexpr(interface.NO_TOKEN)
WEIGHT_ONE = tl.constexpr(2.0**arithmetic.WEIGHT_BITS)
# No token has either of these keys.
BELOW_ALL = tl.constexpr(-(2**63) + 1)
ABOVE_ALL = tl.constexpr(2**63 - 1)
_LAST_ID = tl.constexpr(2**31 - 1)


@triton.jit
def rank_key(logits: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """An int64 that is higher for the token that comes first in rank order."""
    return (to_ordered(logits).to(tl.int64) << 32) + (_LAST_ID - ids)


@triton.jit
def logit_of(key: tl.tensor) -> tl.tensor:
    return from_ordered((key >> 32).to(tl.int32))


@triton.jit
def id_of(key: tl.tensor) -> tl.tensor:
    return _LAST_ID - key.to(tl.int32)


@triton.jit
def load_logits(row: tl.tensor, ids: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    """NaN reads as +inf, so that a row is usable exactly when its maximum is finite."""
    logits = tl.load(row + ids, ids < vocabulary, -INFINITY)
    return tl.where(logits == logits, logits, INFINITY)


@triton.jit
def real_weight_of(logits: tl.tensor, top: tl.tensor) -> tl.tensor:
    return exp2((logits - top) * LOG2_E, True) * WEIGHT_ONE


@triton.jit
def weight_of(logits: tl.tensor, top: tl.tensor) -> tl.tensor:
    return real_weight_of(logits, top).to(tl.int64)


@triton.jit
def fraction_of(total: tl.tensor, fraction: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """floor(total * fraction / 2^BITS), exactly, for a fraction below 2^BITS."""
    return tl.umulhi(fraction.to(tl.uint64) << (64 - BITS), total.to(tl.uint64)).to(tl.int64)


@triton.jit
def top_p_weight(top_p: tl.tensor, total: tl.tensor) -> tl.tensor:
    """What the run that a top-p below 1 keeps must weigh."""
    return tl.maximum(fraction_of(total, top_p * 2.0**32, 32), 1)
