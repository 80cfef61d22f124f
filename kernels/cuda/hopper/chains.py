"""Summing a tile over its whole depth, with as little as possible between two tensor-core instructions.

Each takes two rings of bf16 buffers, whose first turn is filled. It frees a buffer only when the next turn is
under way, because an arrival at a barrier can overtake a load whose result has not been used yet.
"""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from samebits.kernels.cuda.hopper.pipeline import Shared, announce, await_turn, slot, sums_layout

# A ring's barriers: those that say that a buffer is filled, and those that say that it is free.
Guards: TypeAlias = gl.tuple

_WARP_STRIP = gl.constexpr(64)
_GROUP_STRIP = gl.constexpr(128)


@gluon.jit
def _strip(
    ring: Shared, step: gl.tensor, AT: gl.constexpr, WIDTH: gl.constexpr, FORM: gl.constexpr
) -> Shared:
    """Columns from AT on, which may be those of the next step."""
    buffer = slot(ring, step + AT // FORM.depth)
    return buffer.reshape([buffer.numel // FORM.depth, FORM.depth]).slice(AT % FORM.depth, WIDTH, 1)


@gluon.jit
def _read_both(
    tokens: Shared, rows: Shared, step: gl.tensor, AT: gl.constexpr, SUMS: gl.constexpr, FORM: gl.constexpr
) -> gl.tuple:
    left, right = _strip(rows, step, AT, _WARP_STRIP, FORM), _strip(tokens, step, AT, _WARP_STRIP, FORM)
    return left.load(gl.DotOperandLayout(0, SUMS, 2)), right.permute([1, 0]).load(
        gl.DotOperandLayout(1, SUMS, 2)
    )


@gluon.jit
def sum_by_warps(
    tokens: Shared, rows: Shared, ready: Guards, steps: gl.tensor, FORM: gl.constexpr
) -> gl.tensor:
    """[rows, tokens]. Each warp takes 16 rows, and reads a strip while it multiplies the one before."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [FORM.warps, 1], [16, 8])
    sums, strip = gl.zeros(FORM.shape, gl.float32, SUMS), _read_both(tokens, rows, 0, 0, SUMS, FORM)
    gl.assume(steps > 0)
    for step in range(steps):
        announce(ready[1], step - 1, step > 0)
        for at in gl.static_range(_WARP_STRIP, FORM.depth + 1, _WARP_STRIP):
            if at == FORM.depth:
                await_turn(ready[0], step + 1, step + 1 < steps)
            following = _read_both(tokens, rows, step, at, SUMS, FORM)
            sums, strip = hopper.mma_v2(strip[0], strip[1], sums), following
    return sums


@gluon.constexpr_function
def _warps_layout() -> gl.DistributedLinearLayout:
    """[4 warps, 8 tokens, columns], in which one load fills four registers for two instructions."""
    registers = [[0, 0, column] for column in (1, 16, 8, 32, 64)]
    lanes = [[0, 0, 2], [0, 0, 4], [0, 1, 0], [0, 2, 0], [0, 4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[1, 0, 0], [2, 0, 0]], [], [4, 8, 128])


@gluon.jit
def _read_tokens(tokens: Shared, step: gl.tensor, AT: gl.constexpr, FORM: gl.constexpr) -> gl.tensor:
    """In `_warps_layout`. Of 32 tokens each warp gets its own, and of 8 a copy."""
    strip = _strip(tokens, step, AT, _GROUP_STRIP, FORM)
    zeros = gl.zeros([4, 8, _GROUP_STRIP], gl.bfloat16, _warps_layout())
    if FORM.tokens == 8:
        read = gl.broadcast(strip.load(gl.SliceLayout(0, _warps_layout()))[None, :, :], zeros)[0]
    else:
        read = strip.load(zeros.reshape(strip.shape).type.layout).reshape(zeros.shape)
    return gl.convert_layout(read, _warps_layout(), assert_trivial=True)


@gluon.jit
def _as_left(strip: gl.tensor, SUMS: gl.constexpr) -> gl.tensor:
    """Of the left operand's 16 rows in each warp, the first 8 are tokens, and the rest may hold anything."""
    # With this filling, every other instruction takes its four registers just as they were loaded.
    filling = gl.inline_asm_elementwise(
        "mov.b32 $0, $5; mov.b32 $2, $7;", "=r,=r,=r,=r,r,r,r,r", [strip], gl.bfloat16, is_pure=True, pack=8
    )
    rows = gl.join(strip, filling).permute([0, 3, 1, 2]).reshape([64, _GROUP_STRIP])
    return gl.convert_layout(rows, gl.DotOperandLayout(0, SUMS, 2))


@gluon.jit
def sum_in_group(
    tokens: Shared, rows: Shared, ready: Guards, steps: gl.tensor, FORM: gl.constexpr
) -> gl.tensor:
    """[32, rows], with 8 tokens four times over. A warp group's instructions follow each other sooner."""
    SUMS: gl.constexpr = sums_layout(64, FORM.rows, 4)
    sums, strip = gl.zeros([64, FORM.rows], gl.float32, SUMS), _read_tokens(tokens, 0, 0, FORM)
    gl.assume(steps > 0)
    for step in range(steps):
        coming = hopper.warpgroup_mma_init(sums)
        for at in gl.static_range(0, FORM.depth, _GROUP_STRIP):
            following = _read_tokens(tokens, step, at + _GROUP_STRIP, FORM)
            right = _strip(rows, step, at, _GROUP_STRIP, FORM).permute([1, 0])
            coming, strip = (
                hopper.warpgroup_mma(_as_left(strip, SUMS), right, coming, is_async=True),
                following,
            )
            if at == 0:
                announce(ready[1], step - 1, step > 0)
            if at + 2 * _GROUP_STRIP == FORM.depth:
                await_turn(ready[0], step + 1, step + 1 < steps)
            if at > 0 and at + _GROUP_STRIP < FORM.depth:  # which frees the registers of the strip before
                coming = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, [coming]))
        sums = hopper.warpgroup_mma_wait(0, [coming])
    halves = (sums + 0.0).reshape([4, 2, 8, FORM.rows]).permute([0, 2, 3, 1])
    return gl.split(halves)[0].reshape([32, FORM.rows])
