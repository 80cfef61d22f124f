"""Finding a sequence's record in the cache, and reading and writing its state and its rings."""

import triton
import triton.language as tl

from samebits.kernels import arithmetic
from samebits.kernels.attention import delta

SPAN = tl.constexpr(arithmetic.DELTA_SPAN)
RING = tl.constexpr(delta.RING)
# A step starts with its numbers of sequences and of spans, and where the spans' sequences are listed.
HEADER = tl.constexpr(4)
_FIELDS = tl.constexpr(len(delta.Field))


@triton.jit
def find_record(
    cache: tl.tensor, elements: tl.tensor, fields: tl.tensor, number: tl.tensor, RECORD: tl.constexpr
) -> tl.tensor:
    """A sequence's record of this number."""
    in_block = elements // RECORD.size
    block = tl.load(fields + _FIELDS + number // in_block).to(tl.int64)
    return cache + block * elements + number % in_block * RECORD.size


@triton.jit
def input_rows(record: tl.tensor, positions: tl.tensor, RECORD: tl.constexpr) -> tl.tensor:
    return record + 2 * RECORD.state_size + (positions & (RING - 1)) * RECORD.row_size


@triton.jit
def convolved_rows(record: tl.tensor, positions: tl.tensor, RECORD: tl.constexpr) -> tl.tensor:
    return record + RECORD.convolved_at + (positions & (RING - 1)) * RECORD.convolved_size


@triton.jit
def upper_half(state: tl.tensor) -> tl.tensor:
    return ((state.to(tl.int32, bitcast=True) + 0x8000) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def load_state(stored: tl.tensor, wanted: tl.tensor, RECORD: tl.constexpr) -> tl.tensor:
    upper = tl.load(stored, wanted, 0.0).to(tl.int16, bitcast=True).to(tl.int32)
    lower = tl.load(stored + RECORD.state_size, wanted, 0.0).to(tl.int16, bitcast=True).to(tl.int32)
    return ((upper << 16) + lower).to(tl.float32, bitcast=True)


@triton.jit
def store_state(stored: tl.tensor, state: tl.tensor, RECORD: tl.constexpr) -> None:
    tl.store(stored, upper_half(state))
    lower = state.to(tl.int32, bitcast=True).to(tl.int16)
    tl.store(stored + RECORD.state_size, lower.to(tl.bfloat16, bitcast=True))
