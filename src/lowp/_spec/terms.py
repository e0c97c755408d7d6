"""A product or convolution as rows of A times columns of B, read a bounded piece at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lowp._spec.window import Window, check_window

_PIECE = 2**18  # elements
_DEPTH_STEP = 2**10  # float64 holds a sum of this many products exactly


def steps(count: int, step: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + step, count)) for start in range(0, count, step))


class LayerTerms(NamedTuple):
    """A row is one of A's, or an output pixel. A column is one of B's, or an output channel."""

    x: np.ndarray  # (..., M, K), or NHWC
    x_zero_point: np.ndarray  # shaped as the rows
    b: np.ndarray  # (K, N)
    b_zero_point: np.ndarray  # (N,)
    bias: np.ndarray  # (N,)
    window: Window | None = None
    groups: int = 1

    @classmethod
    def of_product(cls, a: np.ndarray, arguments: Mapping[str, Any]) -> LayerTerms:
        """`arguments` are `prepare`'s, already checked against `a`."""
        rows, zero_point = np.atleast_2d(a), np.asarray(arguments["a_zero_point"])
        by_row = zero_point.reshape(()) if zero_point.size == 1 else zero_point
        by_row = np.broadcast_to(by_row[..., 0] if by_row.ndim > 1 else by_row, rows.shape[:-1])
        b = arguments["b"]
        b_zero_point, bias = (_by_column(arguments[name], b.shape[1]) for name in ("b_zero_point", "bias"))
        return cls(rows, by_row, b, b_zero_point, bias)

    @classmethod
    def of_convolution(cls, x: np.ndarray, arguments: Mapping[str, Any]) -> LayerTerms:
        """`arguments` are `prepare_conv2d`'s, already checked against `x`."""
        w = arguments["w"]
        window = check_window(w.shape, arguments["stride"], arguments["padding"], arguments["dilation"])
        pixels = len(x), *(window.outputs(axis, x.shape[1 + axis]) for axis in (0, 1))
        b = w.reshape(len(w), math.prod(w.shape[1:])).T
        b_zero_point, bias = (_by_column(arguments[name], len(w)) for name in ("w_zero_point", "bias"))
        by_row = np.broadcast_to(arguments["x_zero_point"], pixels)
        return cls(x, by_row, b, b_zero_point, bias, window, arguments["groups"])

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.x_zero_point.shape, self.b.shape[1]

    @property
    def channels(self) -> int:
        """How many of a column's terms come from one pixel."""
        return self.x.shape[-1] // self.groups

    def pieces(self, count: int | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rows, and columns of one group, that together cover the result once, or else its first `count` rows."""
        depth, width = min(len(self.b), _DEPTH_STEP), self.b.shape[1] // self.groups
        column_step = max(min(width, _PIECE // max(depth, 1)), 1)
        for rows in steps(self.x_zero_point.size if count is None else count, _PIECE // max(depth, column_step)):
            for group in range(self.groups):
                for columns in steps(width, column_step):
                    yield rows, group * width + columns

    def zero_points(self, rows: np.ndarray) -> np.ndarray:
        return self.x_zero_point.flat[rows].astype(np.int64)[:, None]

    def codes(self, rows: np.ndarray, ks: np.ndarray, column: Any, padding: int | None = None) -> np.ndarray:
        """What `column`'s group multiplies by `b[ks]`. Padded pixels hold `padding`, or else the zero point."""
        place = [index[:, None] for index in np.unravel_index(rows, self.x_zero_point.shape)]
        if (window := self.window) is None:
            return self.x[(*place, ks)].astype(np.int64)
        *taps, channels = np.unravel_index(ks, (*window.size, self.channels))
        is_inside = np.ones((len(rows), len(ks)), bool)
        for axis, size in enumerate(self.x.shape[1:3]):
            first = place[1 + axis] * window.stride[axis] - window.padding_for(axis, size)[0]
            pixels = first + taps[axis] * window.dilation[axis]
            is_inside &= (pixels >= 0) & (pixels < size)
            place[1 + axis] = pixels.clip(0, size - 1)
        group = column // (self.b.shape[1] // self.groups)
        inside = self.x[(*place, group * self.channels + channels)] if self.x.size else 0
        return np.where(is_inside, inside, self.zero_points(rows) if padding is None else padding).astype(np.int64)

    def centred(
        self, rows: np.ndarray, columns: np.ndarray, padding: int | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A piece's operands less their zero points, a stretch of the depth at a time."""
        for ks in steps(len(self.b), _DEPTH_STEP):
            a = self.codes(rows, ks, columns[0], padding) - self.zero_points(rows)
            yield a.astype(float), (self.b[np.ix_(ks, columns)] - self.b_zero_point[columns]).astype(float)

    def sums(self, rows: np.ndarray, columns: np.ndarray, padding: int | None = None) -> np.ndarray:
        """A piece's exact sums."""
        sums = np.tile(self.bias[columns], (len(rows), 1))
        for a, b in self.centred(rows, columns, padding):
            sums += (a @ b).astype(np.int64)
        return sums

    def products(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """What each step of the depth adds to these rows' sums, in order."""
        width = self.b.shape[1] // self.groups
        firsts = np.arange(self.groups) * width
        for ks in steps(len(self.b), max(_PIECE // (len(rows) * self.groups), 1)):
            a = self.codes(rows, ks.repeat(self.groups), np.tile(firsts, len(ks))) - self.zero_points(rows)
            a = a.reshape(len(rows), len(ks), self.groups, 1)
            b = (self.b[ks] - self.b_zero_point).reshape(len(ks), self.groups, width)
            for k in range(len(ks)):
                yield (a[:, k] * b[k]).reshape(len(rows), -1)


def _by_column(values: Any, n: int) -> np.ndarray:
    return np.broadcast_to(np.asarray(0 if values is None else values, np.int64).ravel(), n)
