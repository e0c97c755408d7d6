"""Shapes and strides without data, and how a batch of matrices is walked."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lowp._spec.problem import Spec
from lowp._spec.symbols import certainly, equal, is_one, is_zero


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: np.dtype) -> Layout:
        strides, stride = [], dtype.itemsize
        for length in reversed(shape):
            strides.append(stride)
            stride *= length
        return cls(shape, tuple(reversed(strides)), dtype)

    @classmethod
    def of(cls, array: np.ndarray | Spec) -> Layout:
        if isinstance(array, Spec):
            return cls.contiguous(array.shape, array.dtype)
        return cls(array.shape, array.strides, array.dtype)

    @classmethod
    def of_result(cls, shape: tuple[int, ...], dtype: np.dtype, out: np.ndarray | None = None) -> Layout:
        return cls.contiguous(shape, dtype) if out is None else cls.of(out)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def transposed(self, first: int, second: int) -> Layout:
        shape, strides = list(self.shape), list(self.strides)
        for values in shape, strides:
            values[first], values[second] = values[second], values[first]
        return Layout(tuple(shape), tuple(strides), self.dtype)

    def with_axis(self, position: int) -> Layout:
        """The same, with a new axis of length 1 that has `position` axes after it."""
        shape = self.shape
        strides = self.strides
        split = len(self.shape) - position
        return Layout((*shape[:split], 1, *shape[split:]), (*strides[:split], 0, *strides[split:]), self.dtype)

    @property
    def column_stride(self) -> int:
        return self.dtype.itemsize if certainly(self.shape[-1] <= 1) else self.strides[-1]

    @property
    def row_strides(self) -> list[int]:
        """The strides of all axes but the last, with 0 wherever an axis can broadcast."""
        axes = zip(self.shape[:-1], self.strides, strict=False)
        return [0 if certainly(length <= 1) else stride for length, stride in axes]


class Walk(NamedTuple):
    """Some matrices of `m` rows each, and how each named array moves from row to row and along the batch."""

    m: int
    row_strides: Mapping[str, int]
    axes: Sequence[Mapping[str, int]]  # innermost first, each with its "length"

    @property
    def matrices(self) -> int:
        return math.prod(axis["length"] for axis in self.axes)


_FIXED_WITHIN_A_MATRIX = ("b", "b_zero", "first_column")


def walk(lengths: Sequence[int], strides: Mapping[str, Sequence[int]]) -> Walk:
    """Walks axes of these `lengths`, merging all that it can, so a batch with shared weights is one tall matrix.

    Each array's `strides` line up with the last of the axes.
    """
    if 0 in lengths:
        return Walk(0, dict.fromkeys(strides, 0), [])
    axes: list[dict[str, int]] = []
    for back, length in enumerate(reversed(lengths), 1):
        if is_one(length):
            continue
        moved = {name: moves[-back] if back <= len(moves) else 0 for name, moves in strides.items()}
        if axes and all(equal(move, axes[-1][name] * axes[-1]["length"]) for name, move in moved.items()):
            axes[-1]["length"] *= length
        else:
            axes.append({"length": length, **moved})
    if axes and all(is_zero(axes[0].get(name, 0)) for name in _FIXED_WITHIN_A_MATRIX):
        return Walk(axes[0]["length"], axes[0], axes[1:])
    return Walk(1, dict.fromkeys(strides, 0), axes)
