"""The experts' products with MXFP4 weights, for slots that are sorted by expert."""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

from samebits.kernels.cuda.hopper.mxfp4_streaming import (
    Form,
    ask_strip,
    finish,
    load_bias,
    operands,
    read_strip,
    widen_strip,
)
from samebits.kernels.cuda.hopper.pipeline import (
    Shared,
    await_turn,
    barriers,
    buffers,
    column_numbers,
    load_async,
    slot,
    sums_layout,
)
from samebits.kernels.cuda.hopper.streaming import computed_now
from samebits.kernels.cuda.launch import Constants, ceil_div, follow_previous, launch, power_of_two
from samebits.kernels.cuda.mxfp4 import STRIP
from samebits.kernels.cuda.routing import ExpertGroups, sorted_tile
from samebits.kernels.cuda.tiles import Tile
from samebits.kernels.interface import Activation, Matrix


@gluon.jit
def _ask(inputs: gl.tuple, weights: gl.tuple, filled: Shared, step: gl.tensor, depth: gl.tensor) -> None:
    """Each thread copies its part of the tokens' rows, since TMA cannot gather them."""
    starts, taken, x_ring = inputs
    columns = column_numbers(STRIP, gl.constexpr(starts.type.layout))
    inside = taken & (columns < depth - step * STRIP)
    load_async(slot(x_ring, step), starts + columns + step * STRIP, inside)
    async_copy.commit_group()
    ask_strip(weights, filled, step, step * STRIP < depth)


@gluon.jit
def _widened(rings: gl.tuple, step: gl.tensor, SUMS: gl.constexpr, FORM: gl.constexpr) -> gl.tensor:
    return computed_now(widen_strip(read_strip(rings, step, SUMS, FORM), SUMS))


@gluon.jit
def _multiply(
    starts: gl.tensor,
    taken: gl.tensor,
    sources: gl.tuple,
    corner: gl.tuple,
    depth: gl.tensor,
    FORM: gl.constexpr,
) -> gl.tensor:
    """The fp32 [rows, tokens]."""
    SUMS: gl.constexpr = sums_layout(FORM.rows, FORM.tokens, FORM.warps)
    x_ring = gl.allocate_shared_memory(
        gl.bfloat16, [FORM.stages, FORM.tokens, STRIP], gl.NVMMASharedLayout(128, 16)
    )
    rings, filled = (
        (buffers(sources[0], FORM.stages), buffers(sources[1], FORM.stages)),
        barriers(FORM.stages, 1),
    )
    hopper.fence_async_shared()
    inputs, weights = (starts, taken, x_ring), (sources, rings, corner[0], corner[1])
    for step in range(FORM.stages - 1):
        _ask(inputs, weights, filled, step, depth)
    sums, steps = gl.zeros((FORM.rows, FORM.tokens), gl.float32, SUMS), gl.cdiv(depth, STRIP)
    if FORM.ahead:
        await_turn(filled, 0)
        rows = _widened(rings, 0, SUMS, FORM)
    gl.assume(steps > 0)
    for step in range(steps):
        async_copy.wait_group(FORM.stages - 2)
        hopper.fence_async_shared()
        tl.debug_barrier()
        tokens = slot(x_ring, step).permute([1, 0])
        if FORM.ahead:
            coming = hopper.warpgroup_mma(rows, tokens, sums, is_async=True)
            _ask(inputs, weights, filled, step + FORM.stages - 1, depth)
            await_turn(filled, step + 1, step + 1 < steps)
            rows = _widened(rings, step + 1, SUMS, FORM)
            # This returns at once, and keeps ptxas from moving the next wait up.
            await_turn(filled, step + 1, step + 1 < steps)
            sums = hopper.warpgroup_mma_wait(0, [coming])
        else:
            _ask(inputs, weights, filled, step + FORM.stages - 1, depth)
            await_turn(filled, step)
            sums = hopper.warpgroup_mma(_widened(rings, step, SUMS, FORM), tokens, sums)
    async_copy.wait_group(0)
    tl.debug_barrier()
    return sums


@gluon.jit(do_not_specialize=["slot_count"])
def _streamed_mxfp4(
    x: gl.tensor,
    x_stride: gl.tensor,
    codes: tma.tensor_descriptor,
    powers: tma.tensor_descriptor,
    bias: gl.tensor,
    slope_and_limit: gl.tuple,
    members: gl.tensor,
    counts: gl.tensor,
    slot_count: gl.tensor,
    expert_count: gl.tensor,
    out: gl.tensor,
    width: gl.tensor,
    depth: gl.tensor,
    PADDED_EXPERTS: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [FORM.warps, 1], [1, 0])
    across, strips = gl.cdiv(width, FORM.outputs), gl.cdiv(depth, STRIP)
    tile, first_output = gl.program_id(0) // across, gl.program_id(0) % across * FORM.outputs
    lanes = gl.arange(0, FORM.tokens, gl.SliceLayout(1, ROWS))
    follow_previous()
    experts = gl.arange(0, PADDED_EXPERTS, gl.BlockedLayout([1], [32], [FORM.warps], [0]))
    expert, slots, taken = sorted_tile(tile, (members, counts, slot_count, expert_count), experts, lanes)
    if expert >= 0:
        places, present = slots.to(gl.int64)[:, None], taken[:, None]
        starts = x + places // FORM.slots_per_input * x_stride
        sums = _multiply(starts, present, (codes, powers), (expert * strips, first_output), depth, FORM)
        biases = load_bias(bias, expert, first_output, width, gl.constexpr(sums.type.layout), FORM)
        result = finish(sums, biases, slope_and_limit, FORM)
        columns = first_output + column_numbers(FORM.outputs, ROWS)
        gl.store(out + places * width + columns, gl.convert_layout(result, ROWS), present & (columns < width))


def stream_mxfp4(
    x: Tensor, weight: Matrix, tile: Tile, groups: ExpertGroups, activation: Activation | None, out: Tensor
) -> None:
    """`x` has a row for each token or for each slot."""
    slot_count, width = groups.ids.numel(), out.shape[-1]
    sizes = tile.tokens, tile.rows, tile.warps, tile.stages, slot_count // len(x)
    form = Form(*sizes, activation.kind if activation else "")
    launch(
        _streamed_mxfp4,
        (groups.most_tiles(tile.tokens) * ceil_div(width, form.outputs),),
        *(x, x.stride(0), *operands(weight, form, activation)),
        *(groups.members, groups.counts, slot_count, groups.experts, out, width, weight.columns),
        *(power_of_two(groups.experts), Constants(form)),
        num_warps=tile.warps,
    )
