"""Resizing images, as gathers of rows and columns."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lowp._graph import functions
from lowp._graph.primitives import FLOAT32, INT8, INT32, INT64, UINT8
from lowp._graph.tensor import Tensor
from lowp.tflite._fixed_point import round_away, shift_right
from lowp.tflite._node import CODES, TfliteNode, Translator
from lowp.tflite._windows import image_shape

_MAX_SIDE = 2**16
_ONE = 2**10  # a pixel, in the integer kernel's positions


class _ResizedAxis(NamedTuple):
    number: int
    source: int
    target: int
    align_corners: bool
    half_pixel: bool

    @property
    def ratio(self) -> tuple[int, int]:
        aligned = self.align_corners and self.target > 1
        return (self.source - 1, self.target - 1) if aligned else (self.source, self.target)

    @property
    def scaled_centres(self) -> np.ndarray:
        source, target = map(np.float32, self.ratio)
        return (np.arange(self.target, dtype=np.float32) + np.float32(self.half_pixel / 2)) * (source / target)

    def take(self, x: Tensor, indices: np.ndarray) -> Tensor:
        return functions.take(x, np.clip(indices, 0, self.source - 1), self.number)

    def along(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *[1] * (3 - self.number))


def _axes(node: TfliteNode, options: Any) -> tuple[_ResizedAxis, _ResizedAxis]:
    _, height, width, _ = image_shape(node.input(0))
    size = node.integers(1, "size")
    if len(size) != 2 or not all(1 <= side <= _MAX_SIDE for side in (height, width, *size)):
        raise ValueError(f"it resizes {[height, width]} to {size}, but each must be two sides of 1 to {_MAX_SIDE}")
    flags = options.AlignCorners(), options.HalfPixelCenters()
    return _ResizedAxis(1, height, size[0], *flags), _ResizedAxis(2, width, size[1], *flags)


def _nearest(node: TfliteNode) -> Tensor:
    y = node.input(0)
    for axis in reversed(_axes(node, node.options("ResizeNearestNeighborOptions"))):
        y = axis.take(y, round_away(axis.scaled_centres) if axis.align_corners else np.floor(axis.scaled_centres))
    return y


def _blend_integers(x: Tensor, axis: _ResizedAxis, dtype: np.dtype) -> Tensor:
    """`_ONE` times the interpolation along `axis`."""
    source, target = axis.ratio
    step = (_ONE * source + target // 2) // target
    positions = np.arange(axis.target) * step + (step // 2 - _ONE // 2 if axis.half_pixel else 0)
    below, fraction = np.divmod(np.maximum(positions, 0), _ONE)
    low, high = axis.take(x, below).cast(dtype), axis.take(x, below + 1).cast(dtype)
    return low * axis.along(_ONE - fraction) + high * axis.along(fraction)


def _neighbours(axis: _ResizedAxis) -> list[tuple[np.ndarray, np.ndarray]]:
    """The pixels before and after each position, with their float32 weights."""
    positions = axis.scaled_centres - np.float32(axis.half_pixel / 2)
    below = np.maximum(np.floor(positions), 0)
    fraction = axis.along(positions - below)
    return [(below, 1 - fraction), (np.ceil(positions), fraction)]


def _blend_floats(x: Tensor, rows: _ResizedAxis, columns: _ResizedAxis) -> Tensor:
    corners = [
        rows.take(columns.take(x, column), row).cast(FLOAT32) * row_weight * column_weight
        for column, column_weight in _neighbours(columns)
        for row, row_weight in _neighbours(rows)
    ]
    return sum(corners[1:], corners[0])


def bilinear_floats(node: TfliteNode) -> Tensor:
    return _blend_floats(node.input(0), *_axes(node, node.options("ResizeBilinearOptions")))


def _bilinear(node: TfliteNode) -> Tensor:
    x = node.input(0, CODES)
    rows, columns = _axes(node, node.options("ResizeBilinearOptions"))
    if x.dtype == UINT8:
        return (_blend_floats(x, rows, columns) + 0.5).cast(UINT8)
    wide = _blend_integers(x, columns, INT32)
    if x.dtype == INT8:
        return shift_right(_blend_integers(wide, rows, INT32), 20).cast(INT8)
    sums = _blend_integers(wide, rows, INT64)
    return ((sums + 2**19 + (sums >> 63)) >> 20).cast(x.dtype)  # ties away from zero


TRANSLATORS: dict[str, Translator] = {"RESIZE_BILINEAR": _bilinear, "RESIZE_NEAREST_NEIGHBOR": _nearest}
