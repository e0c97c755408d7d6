"""Where tensors lie in memory, with sizes that are still symbolic. Nothing here records a guard."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowp import _store
from lowp._graph.sizes import Shape, Size, Symbolic, count, equal, is_one, is_zero, traced

_TYPICAL_SYMBOL = 64
_LEAST_SHARED_BYTES = 2**16


def typical(size: Size) -> int:
    """A size's value when every symbol is 64. Choices of speed use it, so that no graph is tuned to its first run."""
    return size.trace.where_all_are(_TYPICAL_SYMBOL).value(size) if type(size) is Symbolic else size


def long_axes(shape: Shape) -> list[int]:
    """The axes whose size is not known to be 1."""
    return [axis for axis, size in enumerate(shape) if not is_one(size)]


@dataclass(eq=False)
class Buffer:
    """A temporary, unless it has `values`, or the model makes it an input or a result."""

    nbytes: Size
    values: np.ndarray | None = None


class Place(NamedTuple):
    """A strided view of a buffer."""

    buffer: Buffer
    shape: Shape
    strides: Shape  # in bytes
    dtype: np.dtype
    offsets: Shape = ()  # their sum is where the first element is

    @classmethod
    def new(cls, shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None) -> Place:
        """`order` has the axes from outermost to innermost. It may leave out those of size 1."""
        return cls(Buffer(count(shape) * dtype.itemsize), shape, _dense(shape, dtype.itemsize, order), dtype)

    @classmethod
    def of(cls, values: np.ndarray) -> Place:
        """A constant's place, in C order. Axes that it only repeats along take no memory."""
        distinct = values[(*(slice(None) if stride else slice(1) for stride in values.strides), ...)]
        if not distinct.flags.c_contiguous:
            is_large = distinct.nbytes >= _LEAST_SHARED_BYTES
            distinct = _store.shared(distinct.copy, "in C order", distinct) if is_large else distinct.copy()
        dense = np.broadcast_to(distinct, values.shape)
        return cls(Buffer(distinct.nbytes, distinct), dense.shape, dense.strides, dense.dtype)

    @property
    def order(self) -> list[int]:
        """Its axes from outermost to innermost. Those that do not move come first."""
        moves = [0 if is_one(size) else abs(typical(step)) for size, step in zip(self.shape, self.strides, strict=True)]
        return sorted(range(len(moves)), key=lambda axis: -(moves[axis] or math.inf))

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in C order."""
        dense = _dense(self.shape, self.dtype.itemsize)
        fills = not self.offsets and equal(self.buffer.nbytes, count(self.shape) * self.dtype.itemsize)
        return fills and all(equal(self.strides[axis], dense[axis]) for axis in long_axes(self.shape))

    def is_contiguous_along(self, axis: int) -> bool:
        return is_one(self.shape[axis]) or equal(self.strides[axis], self.dtype.itemsize)

    def transposed(self, axes: Sequence[int]) -> Place:
        return self._replace(shape=tuple(self.shape[i] for i in axes), strides=tuple(self.strides[i] for i in axes))

    def sliced(self, starts: Shape, shape: Shape, steps: Iterable[int] | None = None) -> Place:
        moves = [start * stride for start, stride in zip(starts, self.strides, strict=True) if not is_zero(start)]
        strides = self.strides if steps is None else tuple(x * y for x, y in zip(self.strides, steps, strict=True))
        return self._replace(shape=shape, strides=strides, offsets=(*self.offsets, *moves))

    def broadcast(self, shape: Shape) -> Place:
        """An axis gets a stride of 0 if its two sizes differed in the trace. The graph's guards keep that true."""
        new_axes = len(shape) - len(self.shape)
        axes = zip(self.shape, shape[new_axes:], self.strides, strict=True)
        strides = [0 if is_one(old) or traced(old) != traced(new) else stride for old, new, stride in axes]
        return self._replace(shape=shape, strides=(*[0] * new_axes, *strides))

    def reshaped(self, shape: Shape) -> Place | None:
        """The same elements in another shape, or None if that needs a copy."""
        # A run is some axes that one stride can walk. The new axes must divide each run exactly.
        runs = merged([(self.shape[axis], self.strides[axis]) for axis in reversed(long_axes(self.shape))])
        if len(runs) <= 1 or any(map(is_zero, self.shape)):
            return self._replace(shape=shape, strides=_dense(shape, runs[0][1] if runs else self.dtype.itemsize))
        strides: list[Size] = []
        covered: Size = 1
        for size in reversed(shape):
            strides.append(runs[0][1] * covered if runs else 0)
            covered = covered * size
            if runs and equal(covered, runs[0][0]):
                runs, covered = runs[1:], 1
        return None if runs or not is_one(covered) else self._replace(shape=shape, strides=tuple(reversed(strides)))


def _dense(shape: Shape, innermost: Size, order: Sequence[int] | None = None) -> Shape:
    strides = [innermost] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = innermost
        innermost = innermost * (1 if is_zero(shape[axis]) else shape[axis])
    return tuple(strides)


def merged(axes: Iterable[Shape]) -> list[Shape]:
    """Axes, innermost first and each a length and some strides, joined wherever all of the strides allow."""
    result: list[Shape] = []
    for length, *strides in axes:
        inner = result[-1] if result else None
        if inner and all(equal(stride, inner[0] * step) for stride, step in zip(strides, inner[1:], strict=True)):
            result[-1] = (inner[0] * length, *inner[1:])
        else:
            result.append((length, *strides))
    return result
