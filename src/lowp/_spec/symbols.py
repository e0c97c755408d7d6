"""Integers that may be symbolic, so that one graph and one plan serve every size.

Code is *traced*: each symbol has a value, and the code runs as if on integers. Arithmetic, comparisons and the
functions here give expressions. Whatever else the code learns, by `if` or by `int`, is recorded as a *guard*. Its
result is then right for all values that keep its guards, so plain code is never wrong, only less general.

An expression is a polynomial of *atoms*, which are symbols and all that does not multiply out. A trace has one object
for each polynomial, so sizes that are computed in different ways, as in a reshape, are seen to be equal.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

LARGEST_SYMBOL = 2**48
LARGEST_PRODUCT = 2**56  # native code declines sizes that take any product further
_MOST_TERMS, _MOST_FACTORS = 64, 32  # a polynomial with more, or with more in a term, is an atom instead
_NEAR = 4

OPERATIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "divide": lambda a, b: a // b if b else 0,  # both sides of a choice are computed, so nothing may fail
    "smaller": min,
    "larger": max,
    "is_zero": lambda a: int(a == 0),
    "is_natural": lambda a: int(a >= 0),
    "where": lambda condition, a, b: a if condition else b,
}

_Terms: TypeAlias = "dict[tuple[int, ...], int]"  # from the sorted numbers of some atoms to their coefficient
_Bounds: TypeAlias = "tuple[int, int]"

if TYPE_CHECKING:
    _Integer = int  # code is typed as it is written: for integers
else:
    _Integer = object


class Assumptions:
    """A value for each symbol, and the guards that have been recorded with those values."""

    def __init__(self, trace: Trace, symbols: Mapping[str, int]) -> None:
        self.trace, self.symbols = trace, dict(symbols)
        self._values: dict[int, int] = {}
        self._guards: dict[int, tuple[Symbolic, bool]] = {}

    @property
    def guards(self) -> list[tuple[Symbolic, bool]]:
        """Each is an expression, and whether it must be other than 0."""
        return list(self._guards.values())

    def value(self, size: int) -> int:
        if type(size) is not Symbolic:
            return int(size)
        values = self._values
        if size.number not in values:
            for step in in_order([size], values):
                operands = [values[x.number] if type(x) is Symbolic else x for x in step.operands]
                values[step.number] = OPERATIONS[step.operation](*operands) if operands else self.symbols[step.name]
        return values[size.number]

    def decide(self, condition: Symbolic) -> bool:
        outcome = self.value(condition) != 0
        self._guards[condition.number] = condition, outcome
        return outcome

    def keeps(self, guards: Iterable[tuple[Symbolic, bool]]) -> bool:
        return all((self.value(condition) != 0) == outcome for condition, outcome in guards)


_assumed: ContextVar[Assumptions | None] = ContextVar("assumed", default=None)


class Trace:
    """The expressions of one graph. `first` has the values with which it was built, and its guards."""

    def __init__(self) -> None:
        self.first = Assumptions(self, {})
        self._uniform: Assumptions | None = None
        self._numbers = itertools.count()
        self._known: dict[Any, Symbolic] = {}
        self._atoms: dict[int, Symbolic] = {}
        self.results: dict[Any, int] = {}  # of operators, which a model's layers repeat

    @property
    def current(self) -> Assumptions:
        assumed = _assumed.get()
        return assumed if assumed is not None and assumed.trace is self else self.first

    def where_all_are(self, value: int) -> Assumptions:
        """The assumptions in which every symbol has this one value."""
        if self._uniform is None or self._uniform.symbols != dict.fromkeys(self.first.symbols, value):
            self._uniform = Assumptions(self, dict.fromkeys(self.first.symbols, value))
        return self._uniform

    @contextmanager
    def assuming(self, symbols: Mapping[str, int]) -> Iterator[Assumptions]:
        """Traces more code with other values, and keeps its guards apart."""
        assumed = Assumptions(self, symbols)
        token = _assumed.set(assumed)
        try:
            yield assumed
        finally:
            _assumed.reset(token)

    @staticmethod
    def takes(value: int) -> bool:
        """Whether a symbol can have this value."""
        return 0 <= value <= LARGEST_SYMBOL

    def symbol(self, name: str, value: int) -> Symbolic:
        if (known := self.first.symbols.setdefault(name, value)) != value:
            raise ValueError(f"the size {name!r} is both {known} and {value}; give each its own name")
        return self._known[name] if name in self._known else self._new(name, name, (), (0, LARGEST_SYMBOL))

    def atom(self, operation: str, operands: tuple[int, ...], bounds: _Bounds) -> int:
        if bounds[0] == bounds[1]:
            return bounds[0]
        key = operation, *map(form_of, operands)
        known = self._known.get(key)
        return self._new(key, operation, operands, bounds) if known is None else known

    def polynomial(self, terms: _Terms, operation: str, operands: tuple[int, ...], bounds: _Bounds) -> int:
        """The one object with these `terms`. If it is new, it is computed as the `operation`."""
        if len(terms) > _MOST_TERMS or any(len(atoms) > _MOST_FACTORS for atoms in terms):
            return self.atom(operation, operands, bounds)
        if len(terms) <= 1:
            atoms, coefficient = next(iter(terms.items()), ((), 0))
            if not atoms or (len(atoms) == 1 == coefficient):
                return self._atoms[atoms[0]] if atoms else coefficient
        key = frozenset(terms.items())
        if (known := self._known.get(key)) is not None:
            return known
        low = high = 0
        for atoms, coefficient in terms.items():
            term = reduce(_product_bounds, [self._atoms[atom].bounds for atom in atoms], (coefficient, coefficient))
            low, high = low + term[0], high + term[1]
        return self._new(key, operation, operands, (max(low, bounds[0]), min(high, bounds[1])), terms)

    def from_terms(self, terms: _Terms) -> int:
        factors = self._atoms.__getitem__
        return sum(math.prod(map(factors, atoms)) * coefficient for atoms, coefficient in terms.items())

    def _new(
        self, key: Any, operation: str, operands: tuple[int, ...], bounds: _Bounds, terms: _Terms | None = None
    ) -> Symbolic:
        size = object.__new__(Symbolic)
        size.trace, size.number = self, next(self._numbers)
        size.operation, size.operands, size.bounds = operation, operands, bounds
        size.terms = terms or {(size.number,): 1}
        if terms is None:
            self._atoms[size.number] = size
        return self._known.setdefault(key, size)

    def substitution(self) -> Callable[[int], int] | None:
        """Writes sizes with fewer atoms, by the equations among the guards. None if there are no such equations."""
        solved: dict[int, int] = {}
        rewritten: dict[int, int] = {}

        def rewrite(size: int) -> int:
            if type(size) is not Symbolic:
                return size
            for step in in_order([size], rewritten):
                operands = [rewritten[x.number] if type(x) is Symbolic else x for x in step.operands]
                result = _REBUILD[step.operation](*operands) if operands else step
                if type(result) is Symbolic and (atom := result.number) in solved:
                    solution = solved.pop(atom)  # since a later equation may have led back to it
                    result, solved[atom] = rewrite(solution), solution
                rewritten[step.number] = result
            return rewritten[size.number]

        for condition, outcome in self.first.guards:
            zero = _what_is_zero(condition, outcome)
            if zero is not None and type(zero := rewrite(zero)) is Symbolic:
                # The latest atom cannot be inside any other.
                latest = max(atom for atoms in zero.terms for atom in atoms)
                coefficient = zero.terms.get((latest,), 0)
                if abs(coefficient) == 1 and sum(latest in atoms for atoms in zero.terms) == 1:
                    others = {
                        atoms: -coefficient * factor for atoms, factor in zero.terms.items() if atoms != (latest,)
                    }
                    solved[latest] = self.from_terms(others)
                    rewritten.clear()
        return rewrite if solved else None


def _what_is_zero(condition: Symbolic, outcome: bool) -> int | None:
    """An expression that a guard holds at 0."""
    if condition.operation == "is_zero":
        return condition.operands[0] if outcome else None
    opposite = 1 - condition
    if type(opposite) is Symbolic and opposite.operation == "is_zero":
        return None if outcome else opposite.operands[0]
    return None if outcome or _is_condition(condition) else condition


def in_order(sizes: Iterable[int], known: Mapping[int, Any]) -> list[Symbolic]:
    """The expressions that `sizes` need, each after its operands, but for those whose numbers are `known`."""
    found: dict[int, Symbolic] = {}
    stack = list(sizes)
    while stack:
        size = stack.pop()
        if type(size) is Symbolic and size.number not in found and size.number not in known:
            found[size.number] = size
            stack += size.operands
    return [found[number] for number in sorted(found)]


def _operator(symbolic: Callable[[Any, Any], Any] | None, plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """A method and its reflection. They pin the size, unless the operation has a `symbolic` form on integers."""

    def method(self: Symbolic, other: Any, reflected: bool = False) -> Any:
        if symbolic and isinstance(other, (int, Symbolic, np.integer, np.bool_)):
            other = other if type(other) is Symbolic else int(other)
            if symbolic in (_both, _either):  # which may record a guard
                return symbolic(self, other)
            key, results = (symbolic, self.number, form_of(other), reflected), self.trace.results
            if key not in results:
                results[key] = symbolic(other, self) if reflected else symbolic(self, other)
            return results[key]
        if isinstance(other, (int, float, Symbolic, np.generic, np.ndarray)):
            return plain(other, int(self)) if reflected else plain(int(self), other)
        return NotImplemented

    return method, lambda self, other: method(self, other, True)


def _terms(size: int) -> _Terms:
    return size.terms if type(size) is Symbolic else {(): size} if size else {}


def _bounds(size: int) -> _Bounds:
    return size.bounds if type(size) is Symbolic else (size, size)


def _trace(*sizes: int) -> Trace:
    return next(size.trace for size in sizes if type(size) is Symbolic)


def _product_bounds(a: _Bounds, b: _Bounds) -> _Bounds:
    corners = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return max(min(corners), -LARGEST_PRODUCT), min(max(corners), LARGEST_PRODUCT)


def _add(a: int, b: int) -> int:
    terms = dict(_terms(a))
    for atoms, coefficient in _terms(b).items():
        if total := terms.pop(atoms, 0) + coefficient:
            terms[atoms] = total
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    return _trace(a, b).polynomial(terms, "add", (a, b), (a_low + b_low, a_high + b_high))


def _multiply(a: int, b: int) -> int:
    trace, bounds = _trace(a, b), _product_bounds(_bounds(a), _bounds(b))
    left, right = _terms(a), _terms(b)
    if min(len(left), len(right)) > 1 and len(left) * len(right) > _MOST_TERMS:
        return trace.atom("multiply", (a, b), bounds)
    terms: _Terms = {}
    for (left_atoms, x), (right_atoms, y) in itertools.product(left.items(), right.items()):
        atoms = tuple(sorted(left_atoms + right_atoms))
        if total := terms.pop(atoms, 0) + x * y:
            terms[atoms] = total
    return trace.polynomial(terms, "multiply", (a, b), bounds)


def _divide(a: int, b: int) -> int:
    if type(b) is not Symbolic:
        return _divide_by_number(a, b) if b > 0 else -a // -b if b else 1 // b
    if (quotient := _exact_quotient(_terms(a), b.terms)) is not None:
        return b.trace.from_terms(quotient)
    (low, high), (least, most) = _bounds(a), b.bounds
    if least < 0:
        return b.trace.atom("divide", (a, b), (-max(-low, high), max(-low, high)))
    corners = [x // y for x in (low, high) for y in (max(least, 1), max(most, 1))] + [0] * (least == 0)
    return b.trace.atom("divide", (a, b), (min(corners), max(corners)))


def _divide_by_number(a: Any, divisor: int) -> int:
    """In one form for each value, so that windows which give the same size are seen to."""
    trace, (low, high) = a.trace, a.bounds
    if low // divisor == high // divisor:
        return low // divisor
    whole = {atoms: x // divisor for atoms, x in a.terms.items() if not atoms or x % divisor == 0}
    rest = {atoms: x for atoms, x in a.terms.items() if atoms and x % divisor}
    if not rest:
        return _within(trace.from_terms(whole), low // divisor, high // divisor)
    if rest[max(rest)] < 0:
        return -((divisor - 1 - a) // divisor)
    common = math.gcd(divisor, *rest.values())
    top = trace.from_terms({atoms: x // common for atoms, x in rest.items()})
    offset, bottom = a.terms.get((), 0) % divisor // common, divisor // common
    if type(top) is Symbolic and top.operation == "divide" and type(inner := top.operands[1]) is not Symbolic:
        part = (top.operands[0] + offset * inner) // (inner * bottom)
    else:
        least, most = _bounds(top + offset)
        part = trace.atom("divide", (top + offset, bottom), (least // bottom, most // bottom))
    return _within(trace.from_terms(whole) + part, low // divisor, high // divisor)


def _exact_quotient(top: _Terms, bottom: _Terms) -> _Terms | None:
    """Long division of polynomials. None if it leaves a remainder."""

    def leading(terms: _Terms) -> tuple[int, ...]:
        return max(terms, key=lambda atoms: (len(atoms), atoms[::-1]))

    left, quotient, first = dict(top), {}, leading(bottom)
    while left:
        atoms = list(highest := leading(left))
        factor, remainder = divmod(left[highest], bottom[first])
        if remainder or any(atoms.count(atom) < first.count(atom) for atom in first):
            return None
        for atom in first:
            atoms.remove(atom)
        quotient[tuple(atoms)] = factor
        for others, coefficient in bottom.items():
            product = tuple(sorted((*atoms, *others)))
            if total := left.pop(product, 0) - factor * coefficient:
                left[product] = total
    return quotient


def _within(size: int, low: int, high: int) -> int:
    """Notes bounds that are always true of `size`, though its terms do not show them."""
    if type(size) is Symbolic:
        size.bounds = max(size.bounds[0], low), min(size.bounds[1], high)
    return size


def _remainder(a: int, b: int) -> int:
    remainder = a - a // b * b
    low, high = _bounds(b)
    return _within(remainder, 0, high - 1) if low > 0 else remainder


def _is_zero(size: int) -> int:
    low, high = _bounds(size)
    if type(size) is not Symbolic or not low <= 0 <= high:
        return low == 0 == high
    return size.trace.atom("is_zero", (size if size.terms[max(size.terms)] > 0 else -size,), (0, 1))


def _is_natural(size: int) -> int:
    low, high = _bounds(size)
    return low >= 0 if low >= 0 or high < 0 else _trace(size).atom("is_natural", (size,), (0, 1))


def _is_condition(size: int) -> bool:
    low, high = _bounds(size)
    return 0 <= low <= high <= 1


def _both(a: int, b: int) -> int:
    return _smaller(a, b) if _is_condition(a) and _is_condition(b) else int(a) & int(b)


def _either(a: int, b: int) -> int:
    return _larger(a, b) if _is_condition(a) and _is_condition(b) else int(a) | int(b)


def _extreme(operation: str, a: int, b: int) -> int:
    choose = OPERATIONS[operation]
    if type(a) is not Symbolic and type(b) is not Symbolic:
        return choose(a, b)
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    least, most = _bounds(a - b)
    if a_high <= b_low or most <= 0:
        return a if choose is min else b
    if b_high <= a_low or least >= 0:
        return b if choose is min else a
    return _trace(a, b).atom(operation, (a, b), (choose(a_low, b_low), choose(a_high, b_high)))


def _smaller(a: int, b: int) -> int:
    return _extreme("smaller", a, b)


def _larger(a: int, b: int) -> int:
    return _extreme("larger", a, b)


class Symbolic(_Integer):
    """An expression that acts as its value. A comparison gives one that is 0 or 1, and `&` and `|` join those."""

    if not TYPE_CHECKING:
        __slots__ = ("bounds", "number", "operands", "operation", "terms", "trace")

    trace: Trace
    number: int  # greater than those of its operands
    operation: str  # one of `OPERATIONS`, or with no operands, a symbol's name
    operands: tuple[int, ...]
    terms: _Terms
    bounds: _Bounds

    @property
    def name(self) -> str:
        return self.operation

    def __bool__(self) -> bool:
        low, high = self.bounds
        return low > 0 or high < 0 or self.trace.current.decide(self)

    def __index__(self) -> int:
        """It *pins* the size: the guard is that it keeps this value."""
        value = traced(self)
        bool(self == value)
        return value

    def __neg__(self) -> int:
        return _multiply(self, -1)

    def __abs__(self) -> int:
        return _larger(self, -self)

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __repr__(self) -> str:
        """Its value, since sizes are shown in messages about the arrays at hand."""
        return str(traced(self))

    __add__, __radd__ = _operator(_add, operator.add)
    __sub__, __rsub__ = _operator(lambda a, b: _add(a, -b), operator.sub)
    __mul__, __rmul__ = _operator(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _operator(_divide, operator.floordiv)
    __mod__, __rmod__ = _operator(_remainder, operator.mod)
    __and__, __rand__ = _operator(_both, operator.and_)
    __or__, __ror__ = _operator(_either, operator.or_)
    __xor__, __rxor__ = _operator(None, operator.xor)
    __truediv__, __rtruediv__ = _operator(None, operator.truediv)
    __pow__, __rpow__ = _operator(None, operator.pow)
    __ge__, __le__ = _operator(lambda a, b: _is_natural(a - b), operator.ge)
    __gt__, __lt__ = _operator(lambda a, b: _is_natural(a - b - 1), operator.gt)
    __eq__ = _operator(lambda a, b: _is_zero(a - b), operator.eq)[0]
    __ne__ = _operator(lambda a, b: 1 - _is_zero(a - b), operator.ne)[0]
    __hash__ = None  # type: ignore[assignment]  # a look-up would miss with no guard; use `form_of` for a key
    __array_ufunc__ = None  # so that NumPy's scalars leave their arithmetic to this class


# Arithmetic that records no guard


def smaller(*sizes: int) -> int:
    return reduce(_smaller, sizes) if Symbolic in map(type, sizes) else min(sizes)


def larger(*sizes: int) -> int:
    return reduce(_larger, sizes) if Symbolic in map(type, sizes) else max(sizes)


def where(condition: int, if_true: int, if_false: int) -> int:
    if type(condition) is not Symbolic or equal(if_true, if_false):
        return if_true if type(condition) is Symbolic or condition else if_false
    lows, highs = zip(_bounds(if_true), _bounds(if_false), strict=True)
    return condition.trace.atom("where", (condition, if_true, if_false), (min(lows), max(highs)))


_REBUILD: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "divide": lambda a, b: 0 if is_zero(b) else a // b,
    "smaller": smaller,
    "larger": larger,
    "is_zero": _is_zero,
    "is_natural": _is_natural,
    "where": where,
}


# Questions that record no guard. Where one says yes, that holds whatever the symbols' values.


def certainly(condition: int) -> bool:
    return type(condition) is not Symbolic and bool(condition)


def is_zero(size: int) -> bool:
    return type(size) is not Symbolic and size == 0


def is_one(size: int) -> bool:
    return type(size) is not Symbolic and size == 1


def equal(left: int, right: int) -> bool:
    return left is right or (type(left) is not Symbolic and type(right) is not Symbolic and left == right)


def form_of(size: int) -> int | tuple[int]:
    """A key that is the same for sizes of one trace that are `equal`."""
    return (size.number,) if type(size) is Symbolic else size


# Values for choices that are right either way


def traced(size: int) -> int:
    """The value in this trace, with no guard."""
    return size.trace.current.value(size) if type(size) is Symbolic else int(size)


def near(size: int) -> int:
    """The value in this trace. The guard is that the size stays within a few times of it."""
    value = traced(size)
    bool((size >= value // _NEAR) & (size <= value * _NEAR))
    return value
