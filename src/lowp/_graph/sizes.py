"""Sizes that may be symbolic, so that one graph serves every batch size and sequence length.

A graph is built by tracing: each symbol has a value, and the builder's code runs as if on integers. Whatever that code
learns about a symbol is recorded as a guard, and the graph is right for all values that keep its guards.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Size: TypeAlias = "int | Symbolic"
Shape: TypeAlias = "tuple[Size, ...]"
Bindings: TypeAlias = Mapping[str, int]


class Monomial(NamedTuple):
    """A coefficient times symbols. Unlike a `Symbolic`, it compares and hashes by form, and records nothing."""

    coefficient: int
    symbols: tuple[str, ...]  # sorted, and repeated for a power

    def at(self, bindings: Bindings) -> int:
        return math.prod(map(bindings.__getitem__, self.symbols), start=self.coefficient)


class Guard(NamedTuple):
    compare: Callable[[int, int], bool]
    left: Monomial
    right: Monomial
    outcome: bool


class Trace:
    """The symbols of one graph, their values while it is built, and what its builder relied on."""

    def __init__(self) -> None:
        self.values: dict[str, int] = {}
        self.guards: set[Guard] = set()

    def symbol(self, name: str, value: int) -> Symbolic:
        if self.values.setdefault(name, value) != value:
            raise ValueError(f"the size {name!r} is both {self.values[name]} and {value}; give each its own name")
        return Symbolic(Monomial(1, (name,)), self)

    def holds(self, bindings: Bindings) -> bool:
        guards = tuple(self.guards)  # another thread may be adding to them
        return all(compare(left.at(bindings), right.at(bindings)) == was for compare, left, right, was in guards)


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Symbolic, Any], bool]:
    def method(self: Symbolic, other: Any) -> bool:
        if not _is_size(other):
            return compare(int(self), other) if isinstance(other, float | np.floating) else NotImplemented
        left, right = self.monomial, monomial(other)
        outcome = compare(traced(self), traced(other))
        if left != right:
            self.trace.guards.add(Guard(compare, left, right, outcome))
        return outcome

    return method


def _pinning(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[[Symbolic, Any], Any]:
    def method(self: Symbolic, other: Any) -> Any:
        return operation(other, int(self)) if reflected else operation(int(self), other)

    return method


class Symbolic:
    """A monomial that acts as its value. Products and exact quotients stay symbolic; other arithmetic pins it."""

    __slots__ = ("monomial", "trace")

    def __init__(self, monomial: Monomial, trace: Trace) -> None:
        self.monomial, self.trace = monomial, trace

    def _like(self, coefficient: int, symbols: Iterable[str]) -> Size:
        names = tuple(sorted(symbols))
        return Symbolic(Monomial(coefficient, names), self.trace) if coefficient and names else coefficient

    def _exact_quotient(self, divisor: Any) -> Size | None:
        if not _is_size(divisor) or divisor == 0:
            return None
        top, bottom = self.monomial, monomial(divisor)
        if top.coefficient % bottom.coefficient or Counter(bottom.symbols) - Counter(top.symbols):
            return None
        remaining = Counter(top.symbols) - Counter(bottom.symbols)
        return self._like(top.coefficient // bottom.coefficient, remaining.elements())

    def __index__(self) -> int:
        for name in self.monomial.symbols:
            value = Monomial(self.trace.values[name], ())
            self.trace.guards.add(Guard(operator.eq, Monomial(1, (name,)), value, True))
        return traced(self)

    def __mul__(self, other: Any) -> Any:
        if type(other) is int:  # by far the commonest
            coefficient, symbols = self.monomial
            return other and Symbolic(Monomial(coefficient * other, symbols), self.trace)
        if not _is_size(other):
            return int(self) * other if isinstance(other, float | np.floating) else NotImplemented
        left, right = self.monomial, monomial(other)
        return self._like(left.coefficient * right.coefficient, left.symbols + right.symbols)

    def __floordiv__(self, other: Any) -> Any:
        quotient = self._exact_quotient(other)
        return int(self) // other if quotient is None else quotient

    def __mod__(self, other: Any) -> Any:
        return int(self) % other if self._exact_quotient(other) is None else 0

    def __add__(self, other: Any) -> Any:
        if not _is_size(other):
            return int(self) + other if isinstance(other, float | np.floating) else NotImplemented
        left, right = self.monomial, monomial(other)
        if right.coefficient == 0 or left.symbols == right.symbols:
            return self._like(left.coefficient + right.coefficient, left.symbols)
        return int(self) + int(other)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        coefficient, symbols = self.monomial
        return "*".join(symbols if coefficient == 1 else (str(coefficient), *symbols))

    __rmul__ = __mul__
    __radd__ = __add__
    __rfloordiv__ = _pinning(operator.floordiv, reflected=True)
    __rmod__ = _pinning(operator.mod, reflected=True)
    __truediv__ = _pinning(operator.truediv)
    __rtruediv__ = _pinning(operator.truediv, reflected=True)
    __eq__ = _comparison(operator.eq)
    __ne__ = _comparison(operator.ne)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)
    __hash__ = None  # type: ignore[assignment]  # a look-up would compare; use `form` for a key


def _is_size(value: object) -> bool:
    return isinstance(value, (int, Symbolic, np.integer))


def as_shape(sizes: Iterable[Any]) -> Shape:
    return tuple(size if isinstance(size, Symbolic) else operator.index(size) for size in sizes)


def monomial(size: Size) -> Monomial:
    return size.monomial if isinstance(size, Symbolic) else Monomial(int(size), ())


def traced(size: Size) -> int:
    """The value in this trace, with no guard: for choices that are right either way."""
    return size.monomial.at(size.trace.values) if isinstance(size, Symbolic) else int(size)


def resolve(shape: Iterable[Size], bindings: Bindings) -> tuple[int, ...]:
    return tuple([size.monomial.at(bindings) if isinstance(size, Symbolic) else size for size in shape])


# These four hold whatever the symbols' values, and record no guard.


def is_one(size: Size) -> bool:
    return type(size) is not Symbolic and size == 1


def is_zero(size: Size) -> bool:
    return type(size) is not Symbolic and size == 0


def equal(left: Size, right: Size) -> bool:
    if type(left) is Symbolic:
        return type(right) is Symbolic and left.monomial == right.monomial
    return type(right) is not Symbolic and left == right


def same(left: Sequence[Size], right: Sequence[Size]) -> bool:
    return left is right or (len(left) == len(right) and all(map(equal, left, right)))


def form(shape: Iterable[Size]) -> tuple[int | Monomial, ...]:
    """A key that is equal for shapes that are the `same`."""
    return tuple([size.monomial if isinstance(size, Symbolic) else size for size in shape])


def is_fixed(shape: Iterable[Size]) -> bool:
    return Symbolic not in map(type, shape)


def count(shape: Iterable[Size]) -> Size:
    total: Size = 1
    for size in shape:
        total = total * size
    return total


def broadcast_shapes(*shapes: Shape) -> Shape:
    """As NumPy's, with as few guards as it can."""
    longest = max(shapes, key=len)
    if all(not shape or same(shape, longest) for shape in shapes):
        return longest
    rank = len(longest)
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            known = result[axis]
            if is_one(known):
                result[axis] = size
            elif is_one(size) or size == known or size == 1:
                continue
            elif known == 1:
                result[axis] = size
            else:
                raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def bind(shapes: Iterable[Shape], found: Iterable[tuple[int, ...]]) -> dict[str, int] | None:
    """The symbols' values that make inputs' `shapes`, of integers and bare symbols, equal `found`, if any do."""
    bindings: dict[str, int] = {}
    for shape, values in zip(shapes, found, strict=True):
        if len(shape) != len(values):
            return None
        for size, value in zip(shape, values, strict=True):
            wanted = bindings.setdefault(size.monomial.symbols[0], value) if isinstance(size, Symbolic) else size
            if wanted != value:
                return None
    return bindings
