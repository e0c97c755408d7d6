"""Shapes, whose sizes may be symbolic, so that one graph serves them all. `_spec/symbols.py` says how."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from lowp._spec.symbols import Assumptions, Symbolic, Trace, equal, form_of, is_one, is_zero, traced

__all__ = ["Symbolic", "Trace", "equal", "is_one", "is_zero", "traced"]

Size: TypeAlias = int
Shape: TypeAlias = "tuple[Size, ...]"
Bindings: TypeAlias = Mapping[str, int]


def as_shape(sizes: Iterable[Any]) -> Shape:
    return tuple([size if type(size) is Symbolic else operator.index(size) for size in sizes])


def value_of(size: Size, bindings: Bindings) -> int:
    return Assumptions(size.trace, bindings).value(size) if type(size) is Symbolic else size


def resolve(shape: Iterable[Size], bindings: Bindings) -> tuple[int, ...]:
    return tuple([value_of(size, bindings) for size in shape])


def same(left: Sequence[Size], right: Sequence[Size]) -> bool:
    """Whether they are equal whatever the symbols' values."""
    return left is right or (len(left) == len(right) and all(map(equal, left, right)))


def form(shape: Iterable[Size]) -> tuple[Any, ...]:
    """A key that is equal for shapes that are the `same`."""
    return tuple(map(form_of, shape))


def is_fixed(shape: Iterable[Size]) -> bool:
    return Symbolic not in map(type, shape)


def count(shape: Iterable[Size]) -> Size:
    return math.prod(shape)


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


def bind(shapes: Iterable[Shape], found: Iterable[Sequence[int]]) -> dict[str, int] | None:
    """The symbols' values that make `shapes`, of integers and bare symbols, equal `found`, if any do."""
    values: dict[str, int] = {}
    for shape, lengths in zip(shapes, found, strict=True):
        if len(shape) != len(lengths):
            return None
        for size, length in zip(shape, lengths, strict=True):
            wanted = values.setdefault(size.name, length) if type(size) is Symbolic else size
            if wanted != length or (type(size) is Symbolic and not (type(length) is int and Trace.takes(length))):
                return None
    return values
