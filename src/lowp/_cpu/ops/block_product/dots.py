"""The exact integer sum of a segment, by the cheapest means that an instruction set has for codes of a given size."""

from __future__ import annotations

from lowp._cpu.isa.arm import Neon
from lowp._cpu.isa.avx2 import Avx2
from lowp._cpu.isa.base import Isa
from lowp._cpu.isa.x86 import X86
from lowp._cpu.llvm.ir import I8, I32, Value
from lowp._cpu.ops.block_product.panels import Format
from lowp._spec.blocks import LARGEST_X
from lowp._spec.checks import INT16


class Sum:
    """One vector of sums of unsigned codes times x. `start` is the address of the int32 that they all start from."""

    def __init__(self, isa: Isa, form: Format, start: Value) -> None:
        self.isa = isa
        self.form = form
        self._start = start
        self._total: Value | None = None

    @property
    def wide(self) -> Value:
        return self._start.load(I32).splat(self.isa.lanes) if self._total is None else self._total

    @wide.setter
    def wide(self, value: Value) -> None:
        self._total = value

    def add(self, codes: Value, x: Value) -> None:
        self.wide = self.isa.dot_quads(self.wide, codes, x)

    def finish(self) -> Value:
        return self.wide


class _QuadSum(Sum):
    """vpdpbusd. Left to order these itself, LLVM copies and spills the sums, which took a sixth longer on Ice Lake."""

    isa: X86

    def add(self, codes: Value, x: Value) -> None:
        self.wide = self.isa.in_order(self.isa.dot_quads(self.wide, codes, x))


class _ByLaneSum(Sum):
    """sdot, which takes x as a lane of a vector."""

    isa: Neon

    def add(self, codes: Value, x: Value) -> None:
        self.wide = self.isa.in_order(self.isa.dot_quads(self.wide, x, codes))


class _NarrowSum(Sum):
    """Adds in 16 bits for as long as no sum can overflow, and only then widens."""

    products_per_lane = 1
    _pending: tuple[Value, ...] = ()
    _count = 0

    def multiply(self, codes: Value, x: Value) -> tuple[Value, ...]:
        raise NotImplementedError

    def widen(self, *narrow: Value) -> Value:
        raise NotImplementedError

    def add(self, codes: Value, x: Value) -> None:
        products, largest = self.multiply(codes, x), min(2**self.form.value_bits - 1, 128)
        if self._pending:
            products = tuple(self.keep(old + new) for old, new in zip(self._pending, products, strict=True))
        self._pending, self._count = products, self._count + 1
        if (self._count + 1) * self.products_per_lane * largest * LARGEST_X > INT16[1]:
            self.finish()

    def keep(self, narrow: Value) -> Value:
        """A running 16-bit sum. A subclass stops LLVM from reordering these."""
        return narrow

    def finish(self) -> Value:
        if self._pending:
            self.wide = self.widen(*self._pending)
            self._pending = ()
            self._count = 0
        return self.wide


class _PairSum(_NarrowSum):
    """vpmaddubsw. A signed code gives its sign to x, which is never -128."""

    isa: Avx2
    products_per_lane = 2

    def multiply(self, codes: Value, x: Value) -> tuple[Value, ...]:
        if self.form.is_signed(self.isa):
            codes, x = self.isa.move_signs(codes, x)
        return (self.isa.byte_pairs(codes, x),)

    def keep(self, narrow: Value) -> Value:
        return self.isa.in_order(narrow)

    def widen(self, *narrow: Value) -> Value:
        (pairs,) = narrow
        return self.isa.in_order(self.isa.dot_pairs(self.wide, pairs, pairs.code.value(1, pairs.type)))


class _LongSum(_NarrowSum):
    """smlal, on each half of a vector."""

    isa: Neon

    def multiply(self, codes: Value, x: Value) -> tuple[Value, ...]:
        return self.isa.byte_products(codes, x)

    def keep(self, narrow: Value) -> Value:
        return self.isa.in_order(narrow)

    def widen(self, *narrow: Value) -> Value:
        pairs = self.isa.widen_pairs(narrow)
        return self.isa.in_order(self.wide + self.isa.add_neighbours(*pairs))


_SUMS: dict[str | None, type[Sum]] = {
    "quads": _QuadSum,
    "quads by lane": _ByLaneSum,
    "pairs": _PairSum,
    "long": _LongSum,
}


def new_sum(isa: Isa, form: Format, start: Value) -> Sum:
    return _SUMS.get(isa.byte_multiply, Sum)(isa, form, start)


class Quads:
    """One row's codes for a run: `quads[i]` has four of them in every lane."""

    def __init__(self, isa: Isa, codes: Value) -> None:
        self._isa, self._codes = isa, codes
        self._vectors: dict[int, Value] = {}

    def __getitem__(self, quad: int) -> Value:
        isa = self._isa
        if isa.byte_multiply != "quads by lane":
            return (self._codes + I32.size * quad).load(I32).splat(isa.lanes).view(I8)
        index, lane = divmod(quad, isa.lanes)
        if index not in self._vectors:
            self._vectors[index] = (self._codes + index * isa.vector_bytes).load(I32 * isa.lanes)
        return self._vectors[index].shuffle([lane] * isa.lanes).view(I8)
