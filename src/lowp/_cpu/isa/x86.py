"""Vector steps that all x86 kernels share, at 256 or 512 bits."""

from __future__ import annotations

from collections.abc import Sequence

from lowp._cpu.isa.base import Isa, Scaling
from lowp._cpu.llvm.ir import I8, I16, I32, I64, Function, Value, concatenate

_CURRENT_ROUNDING = 4
_LOW_WORD = 2**32 - 1


class X86(Isa):
    def in_register(self, offset: Value) -> Value:
        return offset.opaque()  # left alone, LLVM finds each row from the last, with a chain of adds

    def in_order(self, sums: Value) -> Value:
        """Keeps LLVM from regrouping the adds that made `sums`, which takes more registers than there are."""
        return sums.opaque()

    def _intrinsic(self, name: str) -> str:
        return f"llvm.x86.avx512.{name}.512" if self.lanes == 16 else f"llvm.x86.avx2.{name}"

    def dot_pairs(self, sums: Value, x: Value, y: Value) -> Value:
        name = "pmaddw.d" if self.lanes == 16 else "pmadd.wd"
        return sums + sums.code.call(self._intrinsic(name), sums.type, x, y)

    def multiply_high(self, x: Value, multiplier: Value) -> Value:
        even, odd = (product + 2**30 for product in _products(x, multiplier, _odd_lanes(multiplier), signed=True))
        blend = [lane + lane % 2 * self.lanes for lane in range(self.lanes)]
        return even.shift_in_zeros(31).view(I32).shuffle(blend, (odd + odd).view(I32))

    def round_twice(self, multiplier: Value, shift: Value, ties_away: Value) -> Scaling:
        # With the multiplier doubled, `multiply_high` is a product's high word, and one add has both roundings' halves.
        doubled = multiplier + multiplier
        half = (1 << shift).shift_in_zeros(1).view(I64)
        even_halves = (half << 32) | 2**31
        odd_halves = (half & ~_LOW_WORD) | 2**31
        # As unsigned, a negative sum is 2**32 too large. Taking 1 more from it turns ties up into ties away.
        excess = doubled + shift.min(ties_away)
        return Scaling([doubled, _odd_lanes(doubled), even_halves, odd_halves, excess, shift], _round_twice)

    def scale_down(self, multiplier: Value, shift: Value, rounds_product: bool) -> Scaling:
        # The products' high words lack only a bit that the shift would drop, and leave room to add its half.
        def formula(x: Value, multiplier: Value, odd_multiplier: Value, half: Value, shift: Value) -> Value:
            products = _products(x, multiplier, odd_multiplier, signed=True)
            even, odd = (product + 2**30 if rounds_product else product for product in products)
            return (_high_words(even, odd) + half) >> shift

        return Scaling([multiplier, _odd_lanes(multiplier), 1 << (shift - 2), shift - 1], formula)

    def round_to_integer(self, x: Value) -> Value:
        code, result = x.code, I32 * self.lanes
        if self.lanes == 8:
            return code.call("llvm.x86.avx.cvt.ps2dq.256", result, x)
        all_lanes = code.value(0, result), code.value(-1, I16), code.value(_CURRENT_ROUNDING, I32)
        return code.call(self._intrinsic("mask.cvtps2dq"), result, x, *all_lanes)

    def saturate_to_bytes(self, vectors: Sequence[Value], zero_point: Value) -> Value:
        return self._packed(vectors, zero_point, "packsswb")

    def narrow_to_bytes(self, vectors: Sequence[Value], signed: bool) -> Value:
        return self._packed(vectors, vectors[0].code.value(0, I16), "packsswb" if signed else "packuswb")

    def _packed(self, vectors: Sequence[Value], zero_point: Value, last_pack: str) -> Value:
        code = zero_point.code
        pairs = [vectors[first : first + 2] for first in range(0, len(vectors), 2)]
        halves = [code.call(self._intrinsic("packssdw"), I16 * (2 * self.lanes), pair[0], pair[-1]) for pair in pairs]
        halves = [half.intrinsic("sadd.sat", zero_point) for half in halves]
        packed = code.call(self._intrinsic(last_pack), I8 * self.vector_bytes, halves[0], halves[-1])
        # Packs work within 128-bit lanes, which leaves the vectors' groups of four interleaved.
        order = [4 * group + vector for vector in range(len(vectors)) for group in range(self.lanes // 4)]
        return packed.view(I32).shuffle(order).view(I8)

    def look_up_bytes(self, table: Value, indices: Value) -> Value:
        look_up = _look_up_in_pairs if self.lanes == 16 else _look_up_in_sixteens
        whole = indices if indices.type.lanes >= 32 else concatenate([indices, indices])
        return concatenate([look_up(table, part) for part in whole.split(32)])[: indices.type.lanes]

    def look_up_nibbles(self, table: Value, indices: Value) -> Value:
        entries = concatenate([table.load(I8 * 16, constant=True)] * (self.vector_bytes // 16))
        return table.code.call(self._intrinsic("pshuf.b"), indices.type, entries, indices)

    def pause(self, code: Function) -> None:
        code.call("llvm.x86.sse2.pause", None)


def _odd_lanes(x: Value) -> Value:
    """Each one copied to the even lane below it. A shift would do, but Intel's shifts all wait for one port."""
    return x.shuffle([lane | 1 for lane in range(x.type.lanes)])


def _products(x: Value, multiplier: Value, odd_multiplier: Value, signed: bool) -> tuple[Value, Value]:
    """In 64 bits, for the even lanes and for the odd. vpmuldq and vpmuludq take even lanes where they lie."""

    def widened(vector: Value) -> Value:
        return (vector.view(I64) << 32) >> 32 if signed else vector.view(I64) & _LOW_WORD

    return widened(x) * widened(multiplier), widened(_odd_lanes(x)) * widened(odd_multiplier)


def _high_words(even: Value, odd: Value) -> Value:
    lanes = 2 * even.type.lanes
    return even.view(I32).shuffle([(lane | 1) + lane % 2 * lanes for lane in range(lanes)], odd.view(I32))


def _round_twice(
    x: Value, doubled: Value, odd_doubled: Value, even_halves: Value, odd_halves: Value, excess: Value, shift: Value
) -> Value:
    even, odd = _products(x, doubled, odd_doubled, signed=False)
    high = _high_words(even + even_halves, odd + odd_halves)
    # The half can carry a positive value past int32, but never past uint32.
    return (x < 0).select((high - excess) >> shift, high.shift_in_zeros(shift))


def _look_up_in_pairs(table: Value, indices: Value) -> Value:
    """vpermi2w picks among 64 pairs of entries, so two of them cover the table."""
    words, quarters = indices.to(I16, signed=False), (table.load(I16 * 128, constant=True)).split(32)
    low, high = (
        table.code.call("llvm.x86.avx512.vpermi2var.hi.512", words.type, first, words >> 1, second)
        for first, second in (quarters[:2], quarters[2:])
    )
    return (indices < 0).select(high, low).shift_in_zeros((words & 1) << 3).to(I8)


def _look_up_in_sixteens(table: Value, indices: Value) -> Value:
    """vpshufb picks among 16 entries, and gives 0 where an index has its top bit."""
    found = table.code.value(0, indices.type)
    for first in range(0, 256, 16):
        entries = (table + first).load(I8 * 16, constant=True)
        within = (indices - first).intrinsic("uadd.sat", 128 - 16)
        found |= table.code.call("llvm.x86.avx2.pshuf.b", indices.type, concatenate([entries, entries]), within)
    return found
