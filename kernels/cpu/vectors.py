"""Operators for writing LLVM vector IR. LLVM splits the vectors to fit whatever registers the CPU has."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()

Operand: TypeAlias = "Vector | float"


@dataclass(frozen=True)
class Vector:
    """A value in the function that `builder` is writing. Integers are signed, and wrap."""

    builder: Any
    value: Any

    @classmethod
    def load(cls, builder: Any, pointer: Any, element: Any, lanes: int) -> "Vector":
        pointer = builder.bitcast(pointer, ir.VectorType(element, lanes).as_pointer())
        return cls(builder, builder.load(pointer, align=1))

    def store(self, pointer: Any) -> None:
        self.builder.store(self.value, self.builder.bitcast(pointer, self.value.type.as_pointer()), align=1)

    @property
    def lanes(self) -> int:
        return int(self.value.type.count)

    def _lift(self, other: Operand) -> Any:
        if isinstance(other, Vector):
            return other.value
        return ir.Constant(self.value.type, [other] * self.lanes)

    def _emit(self, instruction: str, *arguments: Any) -> "Vector":
        return Vector(self.builder, getattr(self.builder, instruction)(*arguments))

    def _binary(self, instruction: str, other: Operand) -> "Vector":
        return self._emit(instruction, self.value, self._lift(other))

    def __add__(self, other: Operand) -> "Vector":
        return self._binary("add", other)

    def __sub__(self, other: Operand) -> "Vector":
        return self._binary("sub", other)

    def __mul__(self, other: Operand) -> "Vector":
        return self._binary("fmul", other)

    def __and__(self, other: Operand) -> "Vector":
        return self._binary("and_", other)

    def __or__(self, other: Operand) -> "Vector":
        return self._binary("or_", other)

    def __xor__(self, other: Operand) -> "Vector":
        return self._binary("xor", other)

    def __lshift__(self, other: Operand) -> "Vector":
        return self._binary("shl", other)

    def __rshift__(self, other: Operand) -> "Vector":
        """Shifts zeros in."""
        return self._binary("lshr", other)

    def __lt__(self, other: Operand) -> "Vector":
        return self._emit("icmp_signed", "<", self.value, self._lift(other))

    def __gt__(self, other: Operand) -> "Vector":
        return self._emit("icmp_signed", ">", self.value, self._lift(other))

    def replace(self, mask: "Vector", other: Operand) -> "Vector":
        """`other` in the lanes where `mask` is set."""
        return self._emit("select", mask.value, self._lift(other), self.value)

    def max(self, other: Operand) -> "Vector":
        return self._call("smax", other)

    def min(self, other: Operand) -> "Vector":
        return self._call("smin", other)

    def _call(self, intrinsic: str, other: Operand) -> "Vector":
        kind = self.value.type
        name = f"llvm.{intrinsic}.v{self.lanes}i{kind.element.width}"
        function = cgutils.get_or_insert_function(
            self.builder.module, ir.FunctionType(kind, [kind] * 2), name
        )
        return self._emit("call", function, [self.value, self._lift(other)])

    def convert(self, instruction: str, element: Any) -> "Vector":
        return self._emit(instruction, self.value, ir.VectorType(element, self.lanes))

    def view(self, element: Any) -> "Vector":
        """The same bits, in lanes of another type."""
        before, after = (32 if kind == F32 else kind.width for kind in (self.value.type.element, element))
        return self._emit("bitcast", self.value, ir.VectorType(element, self.lanes * before // after))

    def shuffle(self, other: "Vector", lanes: list[int]) -> "Vector":
        """The given lanes of `self` followed by `other`."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
        return self._emit("shuffle_vector", self.value, other.value, mask)

    def repeat(self, lanes: int) -> "Vector":
        return self.shuffle(self, [0] * lanes)
