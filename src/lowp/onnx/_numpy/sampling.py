"""GridSample. The evaluator's loops over pixels, and moves a cubic window that reaches past the border."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from lowp.onnx._node import Node
from lowp.onnx._numpy.evaluator import Operator

_CUBIC_SLOPE = -0.75  # of Keys' kernel, one pixel from its centre
_MODES, _PADDINGS = ("nearest", "linear", "cubic"), ("zeros", "border", "reflection")


class _Tap(NamedTuple):
    """One of the pixels that each point of the grid reads along an axis."""

    pixel: np.ndarray
    weight: np.ndarray


def _cubic(distance: np.ndarray) -> np.ndarray:
    near = ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance**2 + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * _CUBIC_SLOPE
    return np.where(distance <= 1, near, far)


def _taps(position: np.ndarray, mode: str) -> list[_Tap]:
    if mode == "nearest":
        return [_Tap(np.rint(position), np.ones_like(position))]
    below = np.floor(position)
    fraction = position - below
    if mode == "linear":
        return [_Tap(below, 1 - fraction), _Tap(below + 1, fraction)]
    return [_Tap(below + step, _cubic(abs(step - fraction))) for step in (-1, 0, 1, 2)]


def _reflected(position: np.ndarray, low: float, high: float) -> np.ndarray:
    span = high - low
    return high - abs((position - low) % (2 * span) - span) if span else np.zeros_like(position)


def grid_sample(node: Node) -> Operator:
    mode = node.attribute("mode", "linear").removeprefix("bi")
    padding = node.attribute("padding_mode", "zeros")
    if mode not in _MODES or padding not in _PADDINGS:
        raise ValueError(f"{node} must have a mode of {_MODES} and a padding_mode of {_PADDINGS}")
    margin = 0 if node.attribute("align_corners") else 0.5  # from the outer pixels' centres to -1 and 1

    def taps_inside(coordinate: np.ndarray, length: int) -> list[_Tap]:
        low, high = -margin, length - 1 + margin
        position = ((coordinate + 1) * (high - low) + 2 * low) / 2
        if padding == "reflection" and mode == "nearest":  # before rounding, which then decides the ties
            position = _reflected(position, low, high)
        taps = []
        for pixel, weight in _taps(position, mode):
            wanted = _reflected(pixel, low, high) if padding == "reflection" else pixel
            inside = np.clip(np.nan_to_num(wanted), 0, length - 1)
            kept = np.where(inside == pixel, weight, 0) if padding == "zeros" else weight
            taps.append(_Tap(inside.astype(np.intp), kept))
        return taps

    def run(x: np.ndarray, grid: np.ndarray) -> list[np.ndarray]:
        if grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), x.ndim - 2):
            raise ValueError(f"a grid of shape {grid.shape} does not fit an input of shape {x.shape}")
        coordinates = np.moveaxis(grid.astype(np.promote_types(grid.dtype, np.float32)), -1, 0)[::-1]
        images = np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 2))
        pixels = np.moveaxis(x, 1, -1)
        total = np.zeros((), np.promote_types(x.dtype, np.float32))
        for taps in itertools.product(*map(taps_inside, coordinates, x.shape[2:])):
            weight = np.expand_dims(math.prod(tap.weight for tap in taps), -1)
            total = total + np.where(weight == 0, 0, weight * pixels[images, *(tap.pixel for tap in taps)])
        return [np.moveaxis(total, -1, 1).astype(x.dtype)]

    return run
