"""Shapes and strides without data, and how a batch of matrices is walked."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lowp._spec.problem import Spec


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

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> tuple[int, int]:
        """The first byte that it covers and the one past its last, from its data pointer."""
        if 0 in self.shape:
            return 0, 0
        first, end = 0, self.dtype.itemsize
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                first += (length - 1) * stride
            else:
                end += (length - 1) * stride
        return first, end

    def with_axis(self, position: int) -> Layout:
        """The same, with a new axis of length 1 that has `position` axes after it."""
        shape, strides, split = self.shape, self.strides, len(self.shape) - position
        return Layout((*shape[:split], 1, *shape[split:]), (*strides[:split], 0, *strides[split:]), self.dtype)

    @property
    def column_stride(self) -> int:
        return self.strides[-1] if self.shape[-1] > 1 else self.dtype.itemsize

    @property
    def row_strides(self) -> list[int]:
        """The strides of all axes but the last, with 0 wherever an axis can broadcast."""
        return [stride if length > 1 else 0 for length, stride in zip(self.shape[:-1], self.strides, strict=False)]


class Walk(NamedTuple):
    """Some matrices of `m` rows each, and how each named array moves from row to row and along the batch."""

    m: int
    row_steps: Mapping[str, int]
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
        if length == 1:
            continue
        steps = {name: moves[-back] if back <= len(moves) else 0 for name, moves in strides.items()}
        if axes and all(step == axes[-1][name] * axes[-1]["length"] for name, step in steps.items()):
            axes[-1]["length"] *= length
        else:
            axes.append({"length": length, **steps})
    if axes and not any(axes[0].get(name) for name in _FIXED_WITHIN_A_MATRIX):
        return Walk(axes[0]["length"], axes[0], axes[1:])
    return Walk(1, dict.fromkeys(strides, 0), axes)
