"""The float32 forms of operators that also run on codes. Dynamic-range models have them between their products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import tflite

from lowp._graph import build, functions
from lowp._graph.primitives import FLOAT32
from lowp._graph.tensor import Tensor, apply, clip, maximum, select
from lowp.tflite import _reductions, _resize
from lowp.tflite._node import RANGES, TfliteNode, Translator, fused_activation
from lowp.tflite._windows import geometry

_Function: TypeAlias = Callable[[Tensor], Tensor]
_LEAST_NORM = 1e-6  # of L2_NORMALIZATION
_MOST_WHOLE_POWER = 8  # up to which a constant power is multiplied out


def activate(y: Tensor, options: Any) -> Tensor:
    """An operator's fused activation."""
    if options.FusedActivationFunction() == tflite.ActivationFunctionType.TANH:
        return functions.tanh(y)
    activation = fused_activation(options)
    low, high = RANGES[activation]
    return y if activation == "NONE" else maximum(low, y) if high == np.inf else clip(y, low, high)


def _of_input(function: _Function, node: TfliteNode) -> Tensor:
    return function(node.input(0))


def _leaky_relu(node: TfliteNode) -> Tensor:
    x = node.input(0)
    return select(x > 0, x, x * node.options("LeakyReluOptions").Alpha())


def _prelu(node: TfliteNode) -> Tensor:
    x = node.input(0)
    return select(x >= 0, x, x * node.input(1, [FLOAT32]))


def _gelu(node: TfliteNode) -> Tensor:
    return (functions.gelu_tanh if node.options("GeluOptions").Approximate() else functions.gelu)(node.input(0))


def _softmax(node: TfliteNode) -> Tensor:
    x, beta = node.input(0), node.options("SoftmaxOptions").Beta()
    return functions.softmax(x if beta == 1 else x * beta)


def _log_softmax(x: Tensor) -> Tensor:
    below_largest = x - build.reduce("max", x, [-1])
    return below_largest - functions.log(build.reduce("sum", functions.exp(below_largest), [-1]))


def _l2_normalization(x: Tensor) -> Tensor:
    return x / maximum(apply("sqrt", build.reduce("sum", x * x, [-1])), _LEAST_NORM)


def _power(node: TfliteNode) -> Tensor:
    base, power = node.input(0), node.input(1, [FLOAT32])
    if power.value is not None and power.value.size == 1 and power.value.item() in range(1, _MOST_WHOLE_POWER + 1):
        result = base * np.ones_like(power.value)  # for its axes
        for _ in range(int(power.value.item()) - 1):
            result = result * base
        return result
    is_trivial = apply("equal", power, 0) | apply("equal", abs(base), 1)
    size = select(is_trivial, 1, functions.exp(power * functions.log(abs(base))))
    is_whole, is_even = (apply("equal", x, apply("floor", x)) for x in (power, power * 0.5))
    return select(base < 0, select(is_whole, select(is_even, size, -size), np.nan), size)


def _pool(node: TfliteNode) -> Tensor:
    x, options = node.input(0), node.options("Pool2DOptions")
    window = _reductions.pool_window(x, options)
    if node.kind == "MAX_POOL_2D":
        return activate(build.pool("max", x, window.size, **geometry(window, x)), options)
    sums = build.pool("sum", x, window.size, **geometry(window, x))
    return activate(sums / _reductions.taps_inside(window, x).cast(FLOAT32), options)


def _sum_or_mean(node: TfliteNode) -> Tensor:
    x, axes = node.input(0), _reductions.axes_of(node)
    sizes = [int(x.shape[axis]) for axis in axes]
    # A pool adds in LiteRT's order.
    is_global_pool = x.ndim == 4 and axes == [1, 2] and all(sizes)
    sums = build.pool("sum", x, sizes) if is_global_pool else build.reduce("sum", x, axes)
    return _reductions.finish(node, sums / np.prod(sizes) if node.kind == "MEAN" else sums)


_FUNCTIONS: dict[str, _Function] = {
    "CEIL": lambda x: -apply("floor", -x),
    "DEQUANTIZE": lambda x: x,  # of float16 weights, which are read as float32
    "ELU": lambda x: select(x < 0, functions.exp(x) - 1, x),
    "EXP": functions.exp,
    "FLOOR": partial(apply, "floor"),
    "HARD_SWISH": lambda x: x * clip(x + 3, 0, 6) / 6,
    "L2_NORMALIZATION": _l2_normalization,
    "LOG": functions.log,
    "LOG_SOFTMAX": _log_softmax,
    "LOGISTIC": functions.sigmoid,
    "ROUND": partial(apply, "round"),
    "RSQRT": lambda x: 1 / apply("sqrt", x),
    "SIGN": lambda x: (x > 0).cast(FLOAT32) - (x < 0).cast(FLOAT32),
    "SQUARE": lambda x: x * x,
    "TANH": functions.tanh,
}
TRANSLATORS: dict[str, Translator] = {
    **{kind: partial(_of_input, function) for kind, function in _FUNCTIONS.items()},
    "AVERAGE_POOL_2D": _pool,
    "GELU": _gelu,
    "LEAKY_RELU": _leaky_relu,
    "MAX_POOL_2D": _pool,
    "MEAN": _sum_or_mean,
    "POW": _power,
    "PRELU": _prelu,
    "RESIZE_BILINEAR": _resize.bilinear_floats,
    "SOFTMAX": _softmax,
    "SUM": _sum_or_mean,
}
