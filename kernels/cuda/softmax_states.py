"""The states of attention's online softmax: adding a tile, merging, and passing them between programs."""

from typing import TypeAlias

import triton
import triton.language as tl

from samebits.kernels import arithmetic
from samebits.kernels.cuda.elementary import LOG2_E, exp2

LOWEST = tl.constexpr(arithmetic.LOWEST_SCORE)
# The narrowest matrix of ones that a tensor core multiplies by.
ONES = tl.constexpr(8)

# For each lane: the highest score [lanes], the total weight [lanes] and the weighted values [lanes, size].
State: TypeAlias = tl.tuple


@triton.jit
def empty(LANES: tl.constexpr, CONFIG: tl.constexpr) -> State:
    return (
        tl.full((LANES,), LOWEST, tl.float32),
        tl.zeros((LANES,), tl.float32),
        tl.zeros((LANES, CONFIG.padded_size), tl.float32),
    )


@triton.jit
def add_tile(
    top: tl.tensor, totals: tl.tensor, sums: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tl.tuple:
    """`totals` has the total weight in each of ONES columns."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    fade = exp2(top - new_top, False)[:, None]
    weights = exp2(scores - new_top[:, None], False).to(tl.bfloat16)
    totals *= fade
    sums *= fade
    totals = tl.dot(weights, tl.full((values.shape[0], ONES), 1.0, tl.float32).to(tl.bfloat16), totals)
    return new_top, totals, tl.dot(weights, values, sums)


@triton.jit
def merge_factors(first_top: tl.tensor, second_top: tl.tensor) -> tl.tuple:
    """The top of two merged states, and what each is multiplied by."""
    top = tl.maximum(first_top, second_top)
    return top, exp2(first_top - top, False), exp2(second_top - top, False)


@triton.jit
def merge(first: State, second: State) -> State:
    top, a, b = merge_factors(first[0], second[0])
    return top, first[1] * a + second[1] * b, first[2] * a[:, None] + second[2] * b[:, None]


@triton.jit
def partial_places(partials: tl.tensor, partial: tl.tensor, lanes: tl.tensor, DECODE: tl.constexpr) -> State:
    """A partial state lies in memory as its sums, then its tops, then its totals."""
    size: tl.constexpr = DECODE.padded_size
    state = partials + (partial * DECODE.kv_heads + tl.program_id(0)) * (DECODE.lanes * (size + 2))
    tops = state + DECODE.lanes * size + lanes
    return tops, tops + DECODE.lanes, (state + lanes * size)[:, None] + tl.arange(0, size)


@triton.jit
def store_partial(places: State, state: State, active: tl.tensor) -> None:
    tl.store(places[0], state[0], active)
    tl.store(places[1], state[1], active)
    tl.store(places[2], state[2], active[:, None])


@triton.jit
def load_partial(places: State, active: tl.tensor) -> State:
    tops, totals, sums = places
    return tl.load(tops, active, LOWEST), tl.load(totals, active, 0.0), tl.load(sums, active[:, None], 0.0)


@triton.jit
def merge_partials(
    partials: tl.tensor, first: tl.tensor, count: tl.tensor, active: tl.tensor, CONFIG: tl.constexpr
) -> State:
    merged, lanes = empty(CONFIG.lanes, CONFIG), tl.arange(0, CONFIG.lanes)
    for partial in tl.range(first, first + count, num_stages=1, loop_unroll_factor=CONFIG.merged_at_once):
        merged = merge(merged, load_partial(partial_places(partials, partial, lanes, CONFIG), active))
    return merged


@triton.jit
def is_last_piece(
    arrivals: tl.tensor, first_partial: tl.tensor, pieces: tl.tensor, parts: tl.tensor
) -> tl.tensor:
    """Call this after storing a partial state. `arrivals` is all zeros once every piece has.

    A piece has so many `parts`, along the grid's first axis, and each is counted apart.
    """
    # The whole program's stores must come before the one thread that announces them.
    tl.debug_barrier()
    arrived = arrivals + first_partial * parts + tl.program_id(0)
    last = tl.atomic_add(arrived, 1, sem="acq_rel") == pieces - 1
    tl.store(arrived, 0, last)
    return last


@triton.jit
def store_output(
    out: tl.tensor, sinks: tl.tensor, heads: tl.tensor, state: State, active: tl.tensor, CONFIG: tl.constexpr
) -> None:
    if sinks is not None:
        sink = tl.load(sinks + tl.reshape(heads, (CONFIG.lanes,)) % (CONFIG.kv_heads * CONFIG.group))
        nothing = empty(CONFIG.lanes, CONFIG)
        state = merge(state, (sink.to(tl.float32) * LOG2_E, nothing[1] + 1.0, nothing[2]))
    columns = tl.arange(0, CONFIG.padded_size)[None, :]
    result = state[2] * tl.div_rn(1.0, state[1])[:, None]
    tl.store(out + heads * CONFIG.size + columns, result, active[:, None] & (columns < CONFIG.size))
