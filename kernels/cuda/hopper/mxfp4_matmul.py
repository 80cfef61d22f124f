"""The experts' products with MXFP4 weights. Each thread widens just what the tensor core takes from it."""

from dataclasses import dataclass
from functools import cache

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from samebits.kernels.cuda.activations import activated
from samebits.kernels.cuda.hopper.pipeline import (
    Shared,
    await_turn,
    barriers,
    buffers,
    column_numbers,
    describe,
    load_async,
    load_box,
    slot,
    sums_layout,
)
from samebits.kernels.cuda.hopper.streaming import thread_numbers
from samebits.kernels.cuda.launch import (
    Constants,
    admit_next,
    ceil_div,
    launch,
    power_of_two,
    prefetch,
    wait_for_previous,
)
from samebits.kernels.cuda.mxfp4 import STRIP, WORDS, widen_mxfp4
from samebits.kernels.cuda.routing import ExpertGroups, sorted_tile, unsorted_tile
from samebits.kernels.cuda.tiles import Tile
from samebits.kernels.cuda.weights import as_loaded
from samebits.kernels.interface import Activation, Matrix


@dataclass(frozen=True)
class _Form:
    tokens: int
    rows: int
    warps: int
    stages: int
    slots_per_input: int
    padded_experts: int
    activation: str  # if there is one, half of a tile's rows are of the gate
    admit: int

    @property
    def parts(self) -> int:
        return 2 if self.activation else 1

    @property
    def outputs(self) -> int:
        return self.rows // self.parts

    @property
    def ahead(self) -> bool:
        """Whether a thread has the registers to widen the next strip while the last one's product runs."""
        return self.rows == 16 * self.warps


@gluon.jit
def _ask(inputs: gl.tuple, weights: gl.tuple, filled: Shared, step: gl.tensor, depth: gl.tensor) -> None:
    """Each thread copies its part of the tokens' rows, since TMA cannot gather them."""
    starts, taken, x_ring = inputs
    sources, rings, first_strip, first_output = weights
    wanted = step * STRIP < depth
    columns = column_numbers(STRIP, gl.constexpr(starts.type.layout))
    inside = taken & (columns < depth - step * STRIP)
    load_async(slot(x_ring, step), starts + columns + step * STRIP, inside)
    async_copy.commit_group()
    arrival, strip = slot(filled, step), (first_strip + step) * sources[0].block_shape[0]
    mbarrier.expect(arrival, sources[0].block_type.nbytes + sources[1].block_type.nbytes, wanted)
    load_box(sources[0], [strip, first_output, 0], arrival, slot(rings[0], step), wanted)
    load_box(sources[1], [strip, first_output], arrival, slot(rings[1], step), wanted)


@gluon.jit
def _widened(rings: gl.tuple, step: gl.tensor, SUMS: gl.constexpr, FORM: gl.constexpr) -> gl.tensor:
    """The copy at the end keeps the compiler from putting the work off until its result is used."""
    layout: gl.constexpr = gl.DotOperandLayout(0, SUMS, 1)
    words = slot(rings[0], step).reshape([FORM.rows, WORDS]).load(layout)
    powers = slot(rings[1], step).reshape([FORM.rows]).load(gl.SliceLayout(1, layout))
    wide = widen_mxfp4(words, powers[:, None], column_numbers(WORDS, layout))
    wide = gl.convert_layout(wide, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [wide], gl.bfloat16, is_pure=False, pack=2)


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
        if FORM.admit == 2:
            if step + FORM.stages >= steps:
                admit_next()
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


@gluon.jit
def _prefetch(
    words: gl.tensor,
    first: gl.tensor,
    count: gl.tensor,
    first_output: gl.tensor,
    width: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    """Ask the L2 cache for the tile's rows in `count` strips. Each thread takes 16 rows of one."""
    threads = thread_numbers(FORM)
    for at in range(0, count, 512 * FORM.warps // FORM.outputs):
        strips = first + gl.minimum(at + threads // (FORM.outputs // 16), count - 1)
        rows = gl.minimum(first_output + threads % (FORM.outputs // 16) * 16, width - 16)
        prefetch(words + (strips.to(gl.int64) * width + rows) * WORDS, gl.to_tensor(16 * WORDS))


@gluon.jit(do_not_specialize=["slot_count", "early_strips"])
def _streamed_mxfp4(
    x: gl.tensor,
    x_stride: gl.tensor,
    codes: tma.tensor_descriptor,
    powers: tma.tensor_descriptor,
    words: gl.tensor,
    early_strips: gl.tensor,
    bias: gl.tensor,
    ids: gl.tensor,
    members: gl.tensor,
    counts: gl.tensor,
    slot_count: gl.tensor,
    expert_count: gl.tensor,
    out: gl.tensor,
    width: gl.tensor,
    depth: gl.tensor,
    slope_and_limit: gl.tuple,
    FORM: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [FORM.warps, 1], [1, 0])
    across, strips = gl.cdiv(width, FORM.outputs), gl.cdiv(depth, STRIP)
    tile, first_output = gl.program_id(0) // across, gl.program_id(0) % across * FORM.outputs
    lanes = gl.arange(0, FORM.tokens, gl.SliceLayout(1, ROWS))
    if FORM.admit == 0:
        admit_next()
    if members is None:
        # Right unless the router is still running, and a wrong guess costs only time.
        guess = gl.load(ids + tile, early_strips > 0, -1, volatile=True)
        if (guess >= 0) & (guess < expert_count):
            _prefetch(
                words, guess * strips * FORM.parts, early_strips * FORM.parts, first_output, width, FORM
            )
        wait_for_previous()
        expert, slots, taken = unsorted_tile(tile, ids, slot_count, lanes)
    else:
        wait_for_previous()
        experts = gl.arange(0, FORM.padded_experts, gl.BlockedLayout([1], [32], [FORM.warps], [0]))
        expert, slots, taken = sorted_tile(tile, (members, counts, slot_count, expert_count), experts, lanes)
    if FORM.admit == 1:
        admit_next()
    if expert >= 0:
        places, present = slots.to(gl.int64)[:, None], taken[:, None]
        starts = x + places // FORM.slots_per_input * x_stride
        sums = _multiply(starts, present, (codes, powers), (expert * strips, first_output), depth, FORM)
        if bias is not None:
            rows = gl.arange(0, FORM.rows, gl.SliceLayout(1, sums.type.layout))
            outputs, matrices = first_output + rows % FORM.outputs, expert * FORM.parts + rows // FORM.outputs
            sums += gl.load(bias + matrices * width + outputs, outputs < width).to(gl.float32)[:, None]
        result = sums.to(gl.bfloat16).permute([1, 0])
        if FORM.parts == 2:
            PAIRS: gl.constexpr = gl.BlockedLayout([1, 8, 2], [4, 8, 1], [FORM.warps, 1, 1], [2, 1, 0])
            halves = result.reshape([FORM.tokens, 2, FORM.outputs]).permute([0, 2, 1])
            gate, up = gl.split(gl.convert_layout(halves, PAIRS).to(gl.float32))
            result = activated(gate, up, slope_and_limit[0], slope_and_limit[1], FORM.activation)
        columns = first_output + column_numbers(FORM.outputs, ROWS)
        gl.store(out + places * width + columns, gl.convert_layout(result, ROWS), present & (columns < width))


@cache
def _plain(bits: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=bits, rank=2)


ADMIT = 1


def stream_mxfp4(
    x: Tensor, weight: Matrix, tile: Tile, groups: ExpertGroups, activation: Activation | None, out: Tensor
) -> None:
    """`x` has a row for each token or for each slot."""
    assert weight.scales is not None
    slot_count, words, width = groups.ids.numel(), as_loaded(weight), out.shape[-1]
    tokens = tile.tokens if groups.members is not None else max(tile.tokens, power_of_two(slot_count))
    sizes = tokens, tile.rows, tile.warps, tile.stages, slot_count // len(x), power_of_two(groups.experts)
    form = _Form(*sizes, activation.kind if activation else "", ADMIT)
    early_strips = min((tile.prefetch << 20) // (slot_count * words[0, 0].nbytes), words.shape[1])
    launch(
        _streamed_mxfp4,
        (groups.most_tiles(tokens) * ceil_div(width, form.outputs),),
        *(
            x,
            x.stride(0),
            describe(words.view(-1, width, WORDS.value), [form.parts, form.outputs, WORDS.value]),
        ),
        TensorDescriptor.from_tensor(weight.scales.view(-1, width), [form.parts, form.outputs], _plain(32)),
        *(words, early_strips, weight.bias, groups.ids, groups.members, groups.counts),
        *(slot_count, groups.experts, out, width, weight.columns),
        (float(activation.slope), float(activation.limit)) if activation else None,
        Constants(form),
        num_warps=tile.warps,
    )
