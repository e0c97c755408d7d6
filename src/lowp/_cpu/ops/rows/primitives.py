"""The elementwise primitives on vectors of any length. `_graph/primitives.py` defines them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowp._cpu.isa.base import Isa
from lowp._cpu.llvm.ir import BOOL, F32, I32, Type, Value, concatenate
from lowp._spec.checks import INT32, limits

_NO_FRACTION = 2.0**23  # floats this large are whole


def element(dtype: str) -> Type:
    """As it is in registers, where float16 is only bits."""
    return {"bool": BOOL, "float32": F32}.get(dtype) or Type("i", 8 * np.dtype(dtype).itemsize)


def neutral(reduction: str, dtype: str) -> float:
    low, high = (-np.inf, np.inf) if dtype == "float32" else limits(np.dtype(dtype))
    return {"sum": 0, "max": low, "min": high}[reduction]


def _unary(name: str, x: Value, *flags: Value) -> Value:
    return x.code.call(f"llvm.{name}.{x.type.suffix}", x.type, x, *flags)


def _instruction(name: str, x: Value, y: Value, result: Type | None = None) -> Value:
    return x.code.emit(result or x.type, f"{name} {x.typed}, {y.text}")


class Primitives:
    """On operands of one `dtype`. Each public method is the primitive of that name."""

    def __init__(self, isa: Isa, dtype: str) -> None:
        self._isa = isa
        self._is_real = dtype == "float32"
        self._is_signed = dtype not in ("uint8", "bool")
        self._is_half = dtype == "float16"

    def apply(self, primitive: str, operands: Sequence[Value], result: str) -> Value:
        if primitive in ("cast", "bit_cast", "saturate"):
            return getattr(self, primitive)(*operands, result)
        names = {"and": "both", "or": "either", "sum": "add", "max": "maximum", "min": "minimum"}
        return getattr(self, names.get(primitive, primitive))(*operands)

    def add(self, x: Value, y: Value) -> Value:
        return x + y

    def subtract(self, x: Value, y: Value) -> Value:
        return x - y

    def multiply(self, x: Value, y: Value) -> Value:
        return x * y

    def divide(self, x: Value, y: Value) -> Value:
        if self._is_real:
            return x / y
        if not self._is_signed:
            return (y == 0).select(0, x // (y == 0).select(1, y))
        would_trap = (y == 0) | (y == -1)
        return would_trap.select(x * y, _instruction("sdiv", x, would_trap.select(1, y)))

    def negative(self, x: Value) -> Value:
        return x.code.emit(x.type, f"fneg {x.typed}") if self._is_real else -x

    def absolute(self, x: Value) -> Value:
        if self._is_real:
            return _unary("fabs", x)
        return _unary("abs", x, x.code.value(0, BOOL)) if self._is_signed else x

    def minimum(self, x: Value, y: Value) -> Value:
        return (x < y).select(x, y) if self._is_real else x.intrinsic("smin" if self._is_signed else "umin", y)

    def maximum(self, x: Value, y: Value) -> Value:
        return (x > y).select(x, y) if self._is_real else x.intrinsic("smax" if self._is_signed else "umax", y)

    def fma(self, x: Value, y: Value, z: Value) -> Value:
        return self._isa.fma(x, y, z)

    def sqrt(self, x: Value) -> Value:
        return _unary("sqrt", x)

    def round(self, x: Value) -> Value:
        size = _unary("fabs", x)
        return (size < _NO_FRACTION).select((size + _NO_FRACTION) - _NO_FRACTION, size).intrinsic("copysign", x)

    def floor(self, x: Value) -> Value:
        nearest = self.round(x)
        return (nearest > x).select(nearest - 1, nearest)

    def equal(self, x: Value, y: Value) -> Value:
        return x == y

    def not_equal(self, x: Value, y: Value) -> Value:
        return x != y

    def less(self, x: Value, y: Value) -> Value:
        return x < y if self._is_signed else _instruction("icmp ult", x, y, BOOL * x.type.lanes)

    def less_equal(self, x: Value, y: Value) -> Value:
        return x <= y if self._is_signed else _instruction("icmp ule", x, y, BOOL * x.type.lanes)

    def select(self, condition: Value, x: Value, y: Value) -> Value:
        return condition.select(x, y)

    def both(self, x: Value, y: Value) -> Value:
        return x & y

    def either(self, x: Value, y: Value) -> Value:
        return x | y

    def xor(self, x: Value, y: Value) -> Value:
        return x ^ y

    def shift_left(self, x: Value, shift: Value) -> Value:
        return x << (shift & (x.type.bits - 1))

    def shift_right(self, x: Value, shift: Value) -> Value:
        amount = shift & (x.type.bits - 1)
        return x >> amount if self._is_signed else x.shift_in_zeros(amount)

    def leading_zeros(self, x: Value) -> Value:
        return _unary("ctlz", x, x.code.value(0, BOOL))

    def high_multiply(self, x: Value, y: Value) -> Value:
        pairs = zip(x.split(self._isa.lanes), y.split(self._isa.lanes), strict=True)
        high = concatenate([self._isa.multiply_high(*pair) for pair in pairs])
        return (high == INT32[0]).select(INT32[1], high)  # only the square of the least int32 wraps, and to this

    def rounding_shift(self, x: Value, shift: Value) -> Value:
        amount = shift & 31
        size = (self.absolute(x) + (1 << amount).shift_in_zeros(1)).shift_in_zeros(amount)
        return (x < 0).select(-size, size)

    def bit_cast(self, x: Value, dtype: str) -> Value:
        return x.view(element(dtype))

    def saturate(self, x: Value, dtype: str) -> Value:
        if dtype == "int16":
            return x.clip(*limits(np.dtype(dtype))).to(element(dtype))
        return self._isa.narrow_to_bytes(x.split(self._isa.lanes), signed=dtype == "int8")

    def cast(self, x: Value, dtype: str) -> Value:
        if self._is_half:
            return self._isa.widen_halves(x)
        if dtype == "float16":
            return self._isa.narrow_to_halves(x)
        target = element(dtype)
        if target == BOOL:
            return x != 0
        if not self._is_real:
            return (x.to(I32, self._is_signed) if target == F32 and x.type.bits < 32 else x).to(target, self._is_signed)
        low, high = limits(np.dtype(dtype))
        too_high = x >= float(high + 1)
        in_range = (too_high | (x != x)).select(0.0, x.max(float(low)))
        return too_high.select(high, in_range.to(target if target.bits > 32 else I32).to(target))
