"""Matrix products: plain, gated, per head and per expert.

Every output is one tensor-core sum over the whole depth in ascending order, so the tile changes only time.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.kernels.cuda.activations import activate
from samebits.kernels.cuda.bands import locate_tile
from samebits.kernels.cuda.elementary import silu, to_bf16
from samebits.kernels.cuda.launch import (
    HOPPER,
    Constants,
    admit_next,
    ceil_div,
    hardware,
    launch,
    power_of_two,
    prefetch,
    wait_for_previous,
)
from samebits.kernels.cuda.mxfp4 import load_mxfp4
from samebits.kernels.cuda.routing import ExpertGroups, sorted_tile, unsorted_tile
from samebits.kernels.cuda.tiles import GATHERED_BOX, PERSISTENT_STRIPS, Tile
from samebits.kernels.cuda.weights import FP8_BLOCK, as_loaded, weight_rows, widen_fp8
from samebits.kernels.gathered import side_by_side
from samebits.kernels.interface import Activation, Matrix

_BAND = tl.constexpr(8)


@dataclass(frozen=True)
class _Form:
    """What a product is compiled for."""

    tokens: int
    rows: int  # of the weight: with a gate, half of them are gate rows and half are up rows
    depth: int
    swapped: bool
    parts: int  # 2 with a gate, else 1
    ragged: bool  # the last step over the depth is partial
    x_by_tma: bool
    weight_by_tma: bool
    persistent: bool
    threads: int
    drained: bool  # each step waits for its product, because the weights pass through registers
    mxfp4: bool
    part: int  # a rank's columns, if the input is gathered, else 0

    @property
    def outputs(self) -> int:
        return self.rows // self.parts


@triton.jit
def _load_rows(
    starts: tl.tensor, wanted: tl.tensor, at: tl.tensor, depth: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    columns = at + tl.arange(0, FORM.depth)[None, :]
    inside = tl.full((1, 1), True, tl.int1) if wanted is None else wanted[:, None]
    if FORM.ragged:
        inside &= columns < depth
    return tl.load(starts[:, None] + columns, inside, 0)


@triton.jit
def _dequantize(
    bits: tl.tensor, scales: tl.tensor, rows: tl.tensor, at: tl.tensor, depth: tl.tensor
) -> tl.tensor:
    tl.static_assert(bits.shape[1] <= FP8_BLOCK)
    scale = tl.load(scales + rows * tl.cdiv(depth, FP8_BLOCK) + at // FP8_BLOCK)
    return (widen_fp8(bits) * scale[:, None]).to(tl.bfloat16)


@triton.jit
def _prefetch(
    values: tl.tensor,
    matrix: tl.tensor,
    first_output: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    piece: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Have each thread ask the L2 cache for `piece` elements from the start of the tile's weight rows."""
    threads = tl.arange(0, FORM.threads)
    rows = weight_rows(threads % FORM.rows, matrix, first_output, width, FORM)
    prefetch(values + rows * depth + threads // FORM.rows * piece, piece)


@triton.jit
def _multiply(
    x: tl.tensor,
    x_at: tl.tensor,
    x_rows: tl.tensor,
    present: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    matrix: tl.tensor,
    first_output: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """One fp32 tile of [tokens, outputs], by the weight stack's matrix number `matrix`.

    `x_at` is the first token if `x` comes by TMA, else each token's offset, and `present` marks real ones.
    A gathered `x` has each rank's `x_rows` rows in turn.
    """
    rows = weight_rows(tl.arange(0, FORM.rows), matrix, first_output, width, FORM)
    if FORM.swapped:
        sums = tl.zeros((FORM.rows, FORM.tokens), tl.float32)
    else:
        sums = tl.zeros((FORM.tokens, FORM.rows), tl.float32)
    # With a path around the loop, ptxas waits for each tensor-core instruction in turn.
    tl.assume(depth > 0)
    for at in range(0, depth, FORM.depth):
        if FORM.part == 0:
            inputs = x.load([x_at, at]) if FORM.x_by_tma else _load_rows(x + x_at, present, at, depth, FORM)
        elif FORM.x_by_tma:
            inputs = x.load([x_at + at // FORM.part * x_rows, at % FORM.part])
        else:
            others = at // FORM.part * (x_rows - 1).to(tl.int64) * FORM.part
            inputs = _load_rows(x + others + x_at, present, at, depth, FORM)
        if FORM.mxfp4:
            strips_before = matrix.to(tl.int64) * (tl.cdiv(depth, FORM.depth) - 1) + at // FORM.depth
            weights = load_mxfp4(weight, scales, rows + strips_before * (FORM.parts * width))
        elif FORM.weight_by_tma:
            weights = tl.reshape(
                weight.load([matrix * FORM.parts, first_output, at]), (FORM.rows, FORM.depth)
            )
        else:
            weights = _load_rows(weight + rows * depth, None, at, depth, FORM)
        if scales is not None and not FORM.mxfp4:
            weights = _dequantize(weights, scales, rows, at, depth)
        sums = tl.dot(weights, inputs.T, sums) if FORM.swapped else tl.dot(inputs, weights.T, sums)
        if FORM.drained:
            # Triton 3.6 refills a left operand's registers while the tensor core may still be reading them:
            # https://github.com/triton-lang/triton/issues/9433
            wait: tl.constexpr = "wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;"
            tl.inline_asm_elementwise(wait, "=r", [], tl.int32, is_pure=False, pack=1)
    if not FORM.persistent:
        admit_next()  # any sooner, and the next kernel's prefetch would only compete with this one
    if FORM.swapped:
        sums = sums.T
    if FORM.parts == 2:
        halves = tl.reshape(to_bf16(sums), (FORM.tokens, 2, FORM.outputs))
        gate, up = tl.split(tl.permute(halves, (0, 2, 1)))
        sums = silu(gate) * up.to(tl.float32)
    return sums


@triton.jit
def _dense_tile(tile: tl.tensor, operands: tl.tuple, sizes: tl.tuple, FORM: tl.constexpr) -> None:
    x, weight, scales, bias, scale, out = operands
    token_count, width, depth, token_stride, head_stride = sizes
    head = tl.program_id(1)
    first_token, first_output = locate_tile(tile, token_count, width, _BAND, FORM)
    tokens = first_token + tl.arange(0, FORM.tokens)
    present = tokens < token_count
    x_at = first_token if FORM.x_by_tma else tokens.to(tl.int64) * token_stride + head * head_stride
    result = _multiply(x, x_at, token_count, present, weight, scales, head, first_output, width, depth, FORM)
    outputs = first_output + tl.arange(0, FORM.outputs)[None, :]
    if bias is not None:
        result += tl.load(bias + outputs, outputs < width).to(tl.float32)
    if scale is not None:
        result *= scale
    rows = (tokens.to(tl.int64) * tl.num_programs(1) + head)[:, None]
    tl.store(out + rows * width + outputs, result, present[:, None] & (outputs < width))


@triton.jit(do_not_specialize=["token_count", "piece"])
def _dense(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    values: tl.tensor,
    piece: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    # Weights do not depend on the kernel before, so they can be on their way while it runs.
    if piece > 0:
        first_output = locate_tile(tl.program_id(0), token_count, width, _BAND, FORM)[1]
        _prefetch(values, tl.program_id(1), first_output, width, depth, piece, FORM)
    wait_for_previous()
    sizes = token_count, width, depth, token_stride, head_stride
    if FORM.persistent:
        tiles = tl.cdiv(token_count, FORM.tokens) * tl.cdiv(width, FORM.outputs)
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _dense_tile(tile, (x, weight, scales, bias, scale, out), sizes, FORM)
    else:
        _dense_tile(tl.program_id(0), (x, weight, scales, bias, scale, out), sizes, FORM)


@triton.jit(do_not_specialize=["slot_count", "piece"])
def _grouped(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    slot_count: tl.tensor,
    expert_count: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    x_stride: tl.tensor,
    values: tl.tensor,
    piece: tl.tensor,
    SLOTS_PER_INPUT: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    across = tl.cdiv(width, FORM.outputs)
    tile = tl.program_id(0) // across
    first_output = tl.program_id(0) % across * FORM.outputs
    if members is None:
        if piece > 0:
            # Right unless the router is still running, and a wrong guess costs only time.
            guess = tl.load(ids + tile, cache_modifier=".cg")
            if (guess >= 0) & (guess < expert_count):
                _prefetch(values, guess, first_output, width, depth, piece, FORM)
        wait_for_previous()
        expert, slots, taken = unsorted_tile(tile, ids, slot_count, tl.arange(0, FORM.tokens))
    else:
        wait_for_previous()
        groups = members, counts, slot_count, expert_count
        expert, slots, taken = sorted_tile(
            tile, groups, tl.arange(0, PADDED_EXPERTS), tl.arange(0, FORM.tokens)
        )
    if expert >= 0:
        x_at = (slots // SLOTS_PER_INPUT).to(tl.int64) * x_stride
        result = _multiply(
            x, x_at, slot_count, taken, weight, scales, expert, first_output, width, depth, FORM
        )
        outputs = first_output + tl.arange(0, FORM.outputs)[None, :]
        if bias is not None:
            result += tl.load(bias + expert * width + outputs, outputs < width).to(tl.float32)
        tl.store(
            out + slots.to(tl.int64)[:, None] * width + outputs, result, taken[:, None] & (outputs < width)
        )


def _suits_tma(tensor: Tensor) -> bool:
    strides = (stride * tensor.itemsize for stride in tensor.stride()[:-1])
    return tensor.numel() > 0 and all(size % 16 == 0 for size in (tensor.data_ptr(), *strides))


def _readable(x: Tensor, tile: Tile) -> Tensor:
    """Gathered [rows, ranks, columns] as it is, if no load would cross from rank to rank."""
    step = min(tile.depth, GATHERED_BOX) if tile.streamed else tile.depth
    in_place = len(x) > 1 and x.shape[2] % step == 0 and x.transpose(0, 1).is_contiguous()
    return x if in_place else side_by_side(x)


def _prefetch_piece(weight: Matrix, tile: Tile, form: _Form, matrices: int) -> int:
    if weight.columns % 16 or weight.is_mxfp4:
        return 0
    size = matrices * weight.rows * weight.columns * weight.values.itemsize
    row_share = weight.columns * min(1.0, (tile.prefetch << 20) / size)
    return int(row_share) // ceil_div(form.threads, form.rows) // 16 * 16


def _prepare(weight: Matrix, tile: Tile, gated: bool, x_by_tma: bool, part: int) -> tuple[_Form, Any]:
    """The form to compile, and the weight as the kernel takes it."""
    values = as_loaded(weight)
    tma = tile.tma and hardware().has_tma and _suits_tma(values) and not weight.is_mxfp4
    parts = 2 if gated else 1
    ragged = weight.columns % tile.depth != 0
    through_registers = tile.swapped and (weight.scales is not None or (gated and tma))
    form = _Form(
        *(tile.tokens, tile.rows, tile.depth, tile.swapped, parts, ragged),
        x_by_tma=tma and x_by_tma,
        weight_by_tma=tma,
        persistent=tile.persistent,
        threads=32 * tile.warps,
        drained=through_registers and hardware().capability == HOPPER,
        mxfp4=weight.is_mxfp4,
        part=part,
    )
    if not tma:
        return form, values
    stack = values.view(-1, weight.rows // parts, weight.columns)
    return form, TensorDescriptor.from_tensor(stack, [parts, form.outputs, form.depth])


def _settled(tile: Tile, x: Tensor, weight: Matrix, streamable: bool) -> Tile:
    """The tile, or the nearest portable one where no streamed kernel takes these operands."""
    takes = streamable and hardware().has_gluon
    if tile.streamed and takes and _suits_tma(x) and _suits_tma(weight.values):
        return tile
    return tile.portable(fp8=weight.scales is not None, dense=weight.values.ndim == 2)


def _suits_persistent(weight: Matrix, tile: Tile) -> bool:
    steps, rest = divmod(weight.columns, tile.depth)
    plain = weight.scales is None and weight.bias is None
    return plain and steps > PERSISTENT_STRIPS and not rest and weight.rows % 2 == 0


def _streams_dense(tile: Tile, weight: Matrix, dtype: torch.dtype) -> bool:
    by_head = weight.values.ndim == 3
    if tile.persistent:
        return not by_head and dtype == torch.bfloat16 and _suits_persistent(weight, tile)
    return not (tile.groups and by_head)


def dense_product(
    x: Tensor,
    weight: Matrix,
    tile: Tile,
    *,
    gated: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    scale: float | None = None,
) -> Tensor:
    """[tokens, columns] by a matrix, or [tokens, heads, columns] by a stack of one matrix a head."""
    tokens, by_head = len(x), weight.values.ndim == 3
    tile = _settled(tile, x, weight, _streams_dense(tile, weight, dtype))
    if dtype == torch.float32 and tile.persistent:
        tile = replace(tile, persistent=False)  # the wider output leaves no shared memory for the next tile
    if x.ndim == 3 and not by_head:
        x = _readable(x, tile)
    gathered = x.ndim == 3 and not by_head
    heads, head_stride = (x.shape[1], x.stride(1)) if by_head else (1, 0)
    width = weight.rows // (2 if gated else 1)
    out = torch.empty((tokens, heads, width) if by_head else (tokens, width), dtype=dtype, device=x.device)
    if tile.by_warps:
        from samebits.kernels.cuda.hopper.warp_matmul import multiply_by_warps

        multiply_by_warps(x, weight, tile, gated, out, scale=scale)
        return out
    if tile.groups:
        from samebits.kernels.cuda.hopper.fp8_matmul import stream_fp8

        stream_fp8(x, weight, tile, gated, out)
        return out
    if tile.streamed and tile.persistent:
        from samebits.kernels.cuda.hopper.persistent_matmul import multiply_persistently

        multiply_persistently(x, weight, tile, gated, out)
        return out
    if tile.streamed:
        from samebits.kernels.cuda.hopper.matmul import stream_dense

        stream_dense(x, weight, tile, gated, scale, out)
        return out
    x = x.transpose(0, 1).flatten(0, 1) if gathered else x
    form, source = _prepare(weight, tile, gated, not by_head and _suits_tma(x), x.shape[1] if gathered else 0)
    tiles = ceil_div(tokens, form.tokens) * ceil_div(width, form.outputs)
    piece = _prefetch_piece(weight, tile, form, heads) if tokens <= form.tokens else 0
    launch(
        _dense,
        (min(tiles, hardware().processors) if form.persistent else tiles, heads),
        TensorDescriptor.from_tensor(x, [form.tokens, form.depth]) if form.x_by_tma else x,
        *(source, weight.scales, weight.bias, scale, out),
        *(tokens, width, weight.columns, x.stride(0), head_stride),
        *(as_loaded(weight), piece, Constants(form)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def _streams_experts(tile: Tile, x: Tensor, weight: Matrix, groups: ExpertGroups) -> bool:
    if weight.bias is not None or weight.is_mxfp4 or tile.groups:
        return False
    if not tile.persistent:
        return groups.members is None
    return groups.members is not None and x.ndim < 4 and x.is_contiguous() and _suits_persistent(weight, tile)


def expert_product(x: Tensor, weight: Matrix, tile: Tile, groups: ExpertGroups, *, gated: bool) -> Tensor:
    """[tokens, columns] or [tokens, slots, columns], by each slot's expert."""
    experts, slots, slot_count = groups.experts, groups.ids.shape[1], groups.ids.numel()
    width = weight.rows // (2 if gated else 1)
    out = torch.empty((len(x), slots, width), dtype=torch.bfloat16, device=x.device)
    tile = _settled(tile, x, weight, _streams_experts(tile, x, weight, groups))
    inputs = _readable(x.flatten(0, 1), tile) if x.ndim == 4 else x.flatten(0, -2)
    if tile.by_warps:
        from samebits.kernels.cuda.hopper.warp_matmul import multiply_by_warps

        multiply_by_warps(inputs, weight, tile, gated, out, ids=groups.ids)
        return out
    if tile.streamed and tile.persistent:
        from samebits.kernels.cuda.hopper.persistent_matmul import multiply_persistently

        multiply_persistently(inputs, weight, tile, gated, out, groups)
        return out
    if tile.streamed:
        from samebits.kernels.cuda.hopper.matmul import stream_by_slot

        stream_by_slot(inputs, weight, tile, gated, groups.ids, out)
        return out
    form, source = _prepare(weight, tile, gated, False, inputs.shape[2] if inputs.ndim == 3 else 0)
    launch(
        _grouped,
        (groups.most_tiles(form.tokens) * ceil_div(width, form.outputs),),
        *(inputs, source, weight.scales, weight.bias, groups.ids, groups.members, groups.counts, out),
        *(slot_count, experts, width, weight.columns, inputs.stride(0)),
        *(as_loaded(weight), _prefetch_piece(weight, tile, form, max(min(experts, slot_count), 1))),
        *(slots if x.ndim == 2 else 1, power_of_two(experts), Constants(form)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def mxfp4_product(
    x: Tensor, weight: Matrix, tile: Tile, groups: ExpertGroups, activation: Activation | None
) -> Tensor:
    """`expert_product` of MXFP4. With an `activation`, the first half of the rows gates the second."""
    width = weight.rows // (2 if activation else 1)
    if not _settled(tile, x, weight, width % 16 == 0).streamed:
        both = expert_product(x, weight, tile, groups, gated=False)
        if activation is None:
            return both
        gate, up = both.flatten(0, 1).chunk(2, -1)
        return activate(gate, up, activation).view(*groups.ids.shape, width)
    from samebits.kernels.cuda.hopper.mxfp4_by_slot import stream_mxfp4_by_slot
    from samebits.kernels.cuda.hopper.mxfp4_matmul import stream_mxfp4

    out = x.new_empty((*groups.ids.shape, width))
    inputs = side_by_side(x.flatten(0, 1)) if x.ndim == 4 else x.flatten(0, -2)
    if groups.members is None:
        stream_mxfp4_by_slot(inputs, weight, groups.ids, activation, out)
    else:
        stream_mxfp4(inputs, weight, tile, groups, activation, out)
    return out
