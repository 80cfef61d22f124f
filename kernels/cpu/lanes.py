"""The dot product's fast path: the rule in fp32 and int32 vectors, one lane for each column of a panel.

A *panel* is bf16 [depth, LANES]. An *operand* holds up to MAX_ROWS rows to multiply it by, as
[depth / 16, rows, 2, 16] 32-bit words: 16 values in fp32, then their exponents, each twice in int16.

While a group's E lies between _LOWEST and _HIGHEST, fp32 holds every product that matters exactly, scaling by
2^(25 - E) is exact, and converting to int32 is the rule's cut. A lane that leaves this range, or whose total
nears the end of int32, becomes NaN and stays NaN, for `dot.py` to work out again.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from samebits.kernels.arithmetic import DOT_BITS, DOT_GROUP
from samebits.kernels.cpu.scalars import BF16_INFINITY, BF16_MAGNITUDE
from samebits.kernels.cpu.vectors import F32, I16, I32, I64, Vector

LANES = 32
MAX_ROWS = 32
GROUP_WORDS = 2 * DOT_GROUP

_BIAS = 127
_LOWEST, _HIGHEST = _BIAS - 100, _BIAS + 120
# Exponents that keep a product out of the maximum, or force it out of range, whatever the other factor is.
_OF_ZERO, _OF_NON_FINITE = -2000, 8000
_SIGN = -(2**31)
# A total is below 65.5 * 2^25, so one that wraps around int32 ends up this near to its end.
_WRAP_MARGIN = 2**26
# Inside `add_products` even lanes come first, because bf16 pairs widen to that order without a shuffle.
_EVEN_THEN_ODD = [*range(0, LANES, 2), *range(1, LANES, 2)]
_INTERLEAVED = [_EVEN_THEN_ODD.index(lane) for lane in range(LANES)]


def _offset(builder: Any, pointer: Any, *factors: Any) -> Any:
    offset = I64(1)
    for factor in factors:
        offset = builder.mul(offset, I64(factor) if isinstance(factor, int) else factor)
    return builder.gep(pointer, [offset])


def _widen(bf16: Vector) -> Vector:
    """To fp32, even lanes first."""
    pairs = bf16.view(I32)
    return (pairs << 16).shuffle(pairs & -(2**16), list(range(LANES))).view(F32)


def _exponents(magnitudes: Vector) -> Vector:
    """With the bias."""
    return (magnitudes >> 7).max(1).replace(magnitudes < 1, _OF_ZERO)


class _PanelGroup:
    """Sixteen rows of a panel, unpacked once for all the rows of an operand."""

    def __init__(self, builder: Any, panel: Any, stride: Any) -> None:
        self.builder = builder
        rows = [
            Vector.load(builder, _offset(builder, panel, k, stride), I16, LANES) for k in range(DOT_GROUP)
        ]
        self.exponents = []
        largest = rows[0] & 0
        for row in rows:
            magnitudes = row & BF16_MAGNITUDE
            largest = largest.max(magnitudes)
            self.exponents.append(_exponents(magnitudes))
        self.least_top = ((largest & 0) + _OF_ZERO).replace(largest > BF16_INFINITY - 1, _OF_NON_FINITE)
        self.values = [_widen(row) for row in rows]

    def _word(self, operand: Any, index: int, element: Any, lanes: int) -> Vector:
        return Vector.load(self.builder, _offset(self.builder, operand, index), element, 1).repeat(lanes)

    def _top_power(self, operand: Any) -> Vector:
        """The fp32 bits of 2^(the products' largest exponent), or 0 if all products are zero."""
        top = self.least_top
        for k, exponents in enumerate(self.exponents):
            top = top.max(exponents + self._word(operand, DOT_GROUP + k, I32, LANES // 2).view(I16))
        ceiling = (top - _OF_ZERO // 2).max(0).min(0xFF)
        return _widen(top.max(1).min(ceiling) << 7).view(I32)

    def _scale(self, operand: Any, sums: Vector) -> Vector:
        """2^(25 - E), or NaN in the lanes where E is out of range."""
        top = self._top_power(operand).max(sums.view(I32) & ~_SIGN)
        # Moving the range to the bottom of int32 lets one comparison test both of its ends.
        shift = -_SIGN - (_LOWEST << 23)
        out_of_range = (top + shift > (_HIGHEST - _LOWEST << 23) + _SIGN) & (top > 0)
        power = top.max(_LOWEST << 23) & (0xFF << 23)
        return _inverse(power.view(F32), DOT_BITS).replace(out_of_range, float("nan"))

    def add(self, operand: Any, sums: Vector) -> Vector:
        """One step of the rule."""
        scale = self._scale(operand, sums)
        total = (sums * scale).convert("fptosi", I32)
        for k, values in enumerate(self.values):
            total += (values * self._word(operand, k, F32, LANES) * scale).convert("fptosi", I32)
        return _cut(total, scale)


def _inverse(power: Vector, exponent: int = 0) -> Vector:
    """2^exponent over a power of two."""
    bits = power.view(I32)
    return ((bits & 0) + (2 * _BIAS << 23) - bits + (exponent << 23)).view(F32)


def _cut(total: Vector, scale: Vector) -> Vector:
    """total / scale, cut toward zero to fp32."""
    magnitude = total.max((total & 0) - total)
    # With the first bit that does not fit cleared, rounding to nearest rounds down.
    cut = (magnitude & ((magnitude >> 24) ^ -1)).convert("sitofp", F32)
    result = cut * (_inverse(scale).view(I32) | (total & _SIGN)).view(F32)
    result = result.replace(magnitude + _WRAP_MARGIN < 0, float("nan"))
    # This select also drops what `fptosi` leaves undefined in such lanes.
    return result.replace(scale.view(I32) > 0xFF << 23, float("nan"))


@intrinsic
def add_products(_: Any, operand: Any, rows: Any, groups: Any, panel: Any, stride: Any, sums: Any) -> Any:
    """Carry the running `sums` [rows, LANES] through `groups` groups. The panel's rows are `stride` apart."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        operand, rows, groups, panel, stride, sums = arguments

        def emit_loops(rows: Any) -> None:
            with cgutils.for_range(builder, groups) as group:
                unpacked = _PanelGroup(
                    builder, _offset(builder, panel, group.index, DOT_GROUP, stride), stride
                )
                words = _offset(builder, operand, group.index, rows, GROUP_WORDS)
                with cgutils.for_range(builder, rows) as row:
                    place = _offset(builder, sums, row.index, LANES)
                    before = Vector.load(builder, place, F32, LANES)
                    unpacked.add(_offset(builder, words, row.index, GROUP_WORDS), before).store(place)

        def reorder_sums(lanes: list[int]) -> None:
            with cgutils.for_range(builder, rows) as row:
                place = _offset(builder, sums, row.index, LANES)
                before = Vector.load(builder, place, F32, LANES)
                before.shuffle(before, lanes).store(place)

        reorder_sums(_EVEN_THEN_ODD)
        # A single row gets its own loop, in which the unpacked group need not go through memory.
        with builder.if_else(builder.icmp_signed("==", rows, I64(1))) as (single, several):
            with single:
                emit_loops(I64(1))
            with several:
                emit_loops(rows)
        reorder_sums(_INTERLEAVED)

    return types.none(operand, types.int64, types.int64, panel, types.int64, sums), emit


@intrinsic
def unpack_group(_: Any, source: Any, words: Any) -> Any:
    """Write 16 bf16 values as one group of an operand."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, words = arguments
        values = Vector.load(builder, source, I16, DOT_GROUP)
        magnitudes = values & BF16_MAGNITUDE
        exponents = (_exponents(magnitudes) - _BIAS).replace(magnitudes > BF16_INFINITY - 1, _OF_NON_FINITE)
        (values.convert("zext", I32) << 16).store(words)
        twice = exponents.shuffle(exponents, [k // 2 for k in range(2 * DOT_GROUP)])
        twice.store(_offset(builder, words, DOT_GROUP))

    return types.none(source, words), emit


@intrinsic
def transpose_group(_: Any, source: Any, stride: Any, panel: Any) -> Any:
    """Turn bf16 [LANES, 16], whose rows are `stride` apart, into 16 rows of a panel."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, stride, panel = arguments
        rows = [
            Vector.load(builder, _offset(builder, source, i, stride), I16, DOT_GROUP) for i in range(LANES)
        ]
        rows = [a.shuffle(b, list(range(LANES))) for a, b in zip(rows[::2], rows[1::2], strict=True)]
        # Putting even elements before odd ones rotates the bits of each element's index by one.
        for _ in range(DOT_GROUP.bit_length() - 1):
            pairs = list(zip(rows[::2], rows[1::2], strict=True))
            rows = [a.shuffle(b, list(range(odd, 2 * LANES, 2))) for odd in (0, 1) for a, b in pairs]
        for k, row in enumerate(rows):
            row.store(_offset(builder, panel, k, LANES))

    return types.none(source, types.int64, panel), emit
