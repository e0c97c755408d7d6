"""Pools, and reductions over axes."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Literal

import numpy as np

from lowp._graph import build, functions
from lowp._graph.primitives import BOOL, FLOAT32, INT8, INT32, INT64, NUMBERS, UINT8
from lowp._graph.tensor import Tensor, apply, clip, constant, maximum, select
from lowp._spec.checks import limits
from lowp._spec.window import Window
from lowp.tflite._fixed_point import Multiplier, inverse_sqrt, rescale, shift_right, times
from lowp.tflite._indexing import first_true
from lowp.tflite._node import CODES, TfliteNode, Translator, centred, fused_activation, scale_of
from lowp.tflite._windows import geometry, image_shape, window_of

_MAX_POOL_OVERHANG = 256  # pixels past twice the image, beyond which a window only wastes time


def pool_window(x: Tensor, options: Any) -> Window:
    window = window_of(options, (options.FilterHeight(), options.FilterWidth()))
    if any(taps > 2 * size + _MAX_POOL_OVERHANG for taps, size in zip(window.size, image_shape(x)[1:3], strict=True)):
        raise ValueError(f"its window of {window.size} is far larger than its input, of shape {x.shape}")
    return window


def _activate(node: TfliteNode, y: Tensor, options: Any) -> Tensor:
    activation = fused_activation(options)
    return y if activation == "NONE" else clip(y, *node.code_range(activation))


def _max_pool(node: TfliteNode) -> Tensor:
    x, options = node.input(0, CODES), node.options("Pool2DOptions")
    window = pool_window(x, options)
    return _activate(node, build.pool("max", x, window.size, **geometry(window, x)), options)


def _taps_along(window: Window, axis: int, length: int) -> np.ndarray:
    """For each output along `axis`, or once if they agree, how many taps miss the padding."""
    padding = window.padding_for(axis, length)
    if not any(padding):
        return np.array([window.size[axis]])
    starts = np.arange(window.outputs(axis, length)) * window.stride[axis] - padding[0]
    return np.minimum(starts + window.size[axis], length) - np.maximum(starts, 0)


def taps_inside(window: Window, x: Tensor) -> Tensor:
    """How many pixels each window has. It broadcasts against a pool's result."""
    _, height, width, _ = image_shape(x)
    rows = constant(_taps_along(window, 0, height)[:, None, None], INT32)
    return rows * constant(_taps_along(window, 1, width)[:, None], INT32)


def _average_pool(node: TfliteNode) -> Tensor:
    x, options = node.input(0, CODES), node.options("Pool2DOptions")
    window = pool_window(x, options)
    sums = build.pool("sum", x.cast(INT32), window.size, **geometry(window, x))
    counts = taps_inside(window, x)
    nudged = sums + select(sums < 0, -(counts >> 1), counts >> 1)
    # CPUs divide vectors only of floats, whose quotient truncates to the same integer while the sum is exact.
    exact = math.prod(window.size) * (limits(x.dtype)[1] + 2) < 2**24
    means = (nudged.cast(FLOAT32) / counts.cast(FLOAT32)).cast(INT32) if exact else nudged / counts
    return _activate(node, means.cast(x.dtype), options)


def axes_of(node: TfliteNode) -> list[int]:
    return sorted({build.check_axis(axis, node.input(0).ndim) for axis in node.integers(1, "list of axes")})


def finish(node: TfliteNode, y: Tensor) -> Tensor:
    return y if node.options("ReducerOptions").KeepDims() else functions.without_axes(y, axes_of(node))


def _extreme(kind: Literal["max", "min"], node: TfliteNode) -> Tensor:
    return finish(node, build.reduce(kind, node.input(0, NUMBERS), axes_of(node)))


def _any_or_all(kind: Literal["max", "min"], node: TfliteNode) -> Tensor:
    return finish(node, build.reduce(kind, node.input(0, [BOOL]).cast(UINT8), axes_of(node)).cast(BOOL))


def _divided(multiplier: Multiplier, count: int) -> Multiplier:
    shift = min(count.bit_length() - 1, 31 + multiplier.exponent)
    return Multiplier((multiplier.fraction << shift) // count, multiplier.exponent - shift)


def _sum_or_mean(node: TfliteNode) -> Tensor:
    x = node.input(0, CODES if node.kind == "MEAN" else (*CODES, INT32, INT64))
    axes = axes_of(node)
    if x.dtype not in CODES:
        return finish(node, build.reduce("sum", x, axes))
    multiplier = Multiplier.of(scale_of(x) / node.scale)
    if node.kind == "MEAN":
        multiplier = _divided(multiplier, max(math.prod(int(x.shape[axis]) for axis in axes), 1))
    return finish(node, node.to_codes(rescale(build.reduce("sum", centred(x), axes), multiplier)))


def _product_of_sizes(node: TfliteNode) -> Tensor:
    """Converters use REDUCE_PROD on shapes, which are constants here."""
    node.input(0, (INT32, INT64))  # refuses other types
    sizes = node.constant(0, "input")
    return finish(node, constant(sizes.prod(tuple(axes_of(node)), sizes.dtype, keepdims=True)))


def _arg_extreme(kind: Literal["max", "min"], node: TfliteNode) -> Tensor:
    x = node.input(0, NUMBERS)
    (axis,) = axes_of(node)
    places = first_true(apply("equal", x, build.reduce(kind, x, [axis])), axis)
    return functions.without_axes(places, [axis]).cast(node.dtype)


def _l2_normalization(node: TfliteNode) -> Tensor:
    steps = centred(node.input(0, (INT8, UINT8)))
    fraction, shift = inverse_sqrt(build.reduce("sum", steps * steps, [-1]))
    # The output's scale is 2**-7.
    if node.dtype == UINT8:
        return node.to_codes(shift_right(times(steps << 7, fraction), shift))
    exponent = 7 - shift
    return node.to_codes(shift_right(times(steps << maximum(exponent, 0), fraction), maximum(-exponent, 0)))


TRANSLATORS: dict[str, Translator] = {
    "ARG_MAX": partial(_arg_extreme, "max"),
    "ARG_MIN": partial(_arg_extreme, "min"),
    "AVERAGE_POOL_2D": _average_pool,
    "L2_NORMALIZATION": _l2_normalization,
    "MAX_POOL_2D": _max_pool,
    "MEAN": _sum_or_mean,
    "REDUCE_ALL": partial(_any_or_all, "min"),
    "REDUCE_ANY": partial(_any_or_all, "max"),
    "REDUCE_MAX": partial(_extreme, "max"),
    "REDUCE_MIN": partial(_extreme, "min"),
    "REDUCE_PROD": _product_of_sizes,
    "SUM": _sum_or_mean,
}
