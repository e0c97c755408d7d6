"""Convolutions and matrix products of float activations. The weights are codes, or floats where they are few."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from lowp._graph import build, functions
from lowp._graph.primitives import FLOAT32, INT8, INT16, INT32
from lowp._graph.tensor import Tensor, constant
from lowp._spec.window import Window
from lowp.tflite import _dynamic, _products
from lowp.tflite._file import check_shape
from lowp.tflite._floats import activate
from lowp.tflite._node import Node, Translator, Unsupported
from lowp.tflite._windows import geometry, image_shape, window_of

_MOST_ORDERED_TERMS = 64  # a guess: longer sums are slow to compile as maps
_MOST_DEPTHWISE_TAPS = 1024
_MOST_GROUPS = 256


def _finish(node: Node, y: Tensor, bias_index: int, options: Any) -> Tensor:
    if node.optional(bias_index) is not None:
        y = y + build.reshape(node.input(bias_index, [FLOAT32]), [y.shape[-1]])
    return activate(y, options)


def _fully_connected(node: Node) -> Tensor:
    w, options = _products.weights(node, 2), _products.fully_connected_options(node)
    x = _products.rows_for(node.input(0), w, options)
    y = _dynamic.product(x, build.transpose(w, (1, 0)), is_asymmetric=options.AsymmetricQuantizeInputs())
    return _finish(node, y, 2, options)


def _batch_matmul(node: Node) -> Tensor:
    options = node.options("BatchMatMulOptions")
    a, b = _products.adjoined(node.input(0), node.input(1), options)
    return _dynamic.product(a, b, is_asymmetric=options.AsymmetricQuantizeInputs())


# Float weights


def _taps(x: Tensor, window: Window, size: tuple[int, int]) -> Iterator[Tensor]:
    """For each tap in turn, the pixel under it in every window. `x` is padded, and `size` is the result's."""
    for tap in itertools.product(*map(range, window.size)):
        pixels = x
        for axis in (0, 1):
            start, stride = tap[axis] * window.dilation[axis], window.stride[axis]
            pixels = build.slice_axis(pixels, 1 + axis, start, start + (size[axis] - 1) * stride + 1, stride)
        yield pixels


def _windows_as_rows(x: Tensor, window: Window, size: tuple[int, int]) -> Tensor:
    """Each pixel of the result has its window's values, in the order of a filter's."""
    batch, _, width, channels = image_shape(x)
    if window.size == (1, 1):
        return next(_taps(x, window, size))
    check_shape("its matrix of windows", (batch, *size, *window.size, channels))
    rows, columns = (
        np.arange(size[axis])[:, None] * window.stride[axis] + np.arange(window.size[axis]) * window.dilation[axis]
        for axis in (0, 1)
    )
    pixels = rows[:, None, :, None] * width + columns[:, None, :]
    windows = functions.take(build.reshape(x, (batch, -1, channels)), pixels, 1)
    return build.reshape(windows, (batch, *size, -1))


def _sum_in_order(terms: Iterator[Tensor]) -> Tensor:
    return sum(terms, next(terms))


def _convolve_floats(
    x: Tensor, w: Tensor, *, padding: Any, dilation: Any, stride: Any = (1, 1), in_order: bool = False, **_: Any
) -> Tensor:
    """With `in_order`, a short sum is rounded just as LiteRT's is, which is slower than a matrix product."""
    assert w.value is not None
    filters, (count, height, width, depth) = w.value, w.value.shape
    window = Window((height, width), stride, dilation, padding)
    batch, rows, columns, channels = image_shape(x)
    size = window.outputs(0, rows), window.outputs(1, columns)
    groups = channels // depth
    if not groups or channels % depth or count % groups or min(size) < 1:
        raise ValueError(f"weights of shape {filters.shape} do not fit images of shape {x.shape}")
    padded = build.pad(x, [(0, 0), *padding, (0, 0)], 0)
    if depth == 1 and groups > 1 and height * width <= _MOST_DEPTHWISE_TAPS:
        by_tap = np.ascontiguousarray(filters.reshape(groups, -1, height * width).transpose(2, 0, 1))
        taps = (build.reshape(pixels, (*pixels.shape, 1)) for pixels in _taps(padded, window, size))
        y = _sum_in_order(pixels * weights for pixels, weights in zip(taps, by_tap, strict=True))
    elif in_order and groups == 1 and height * width * depth <= _MOST_ORDERED_TERMS:
        by_value = np.ascontiguousarray(filters.reshape(count, -1).T)
        values = (build.slice_axis(pixels, 3, i, i + 1) for pixels in _taps(padded, window, size) for i in range(depth))
        y = _sum_in_order(value * weights for value, weights in zip(values, by_value, strict=True))
    elif groups <= _MOST_GROUPS:
        parts = []
        for group, own in enumerate(np.split(filters, groups)):
            windows = _windows_as_rows(build.slice_axis(padded, 3, group * depth, (group + 1) * depth), window, size)
            parts.append(_float_product(build.reshape(windows, (-1, own[0].size)), own.reshape(len(own), -1)))
        y = build.concatenate(parts, 1)
    else:
        raise Unsupported(f"on floats, in over {_MOST_GROUPS} groups")
    return build.reshape(y, (batch, *size, count))


def _float_product(rows: Tensor, filters: np.ndarray) -> Tensor:
    return build.matmul(rows, constant(np.ascontiguousarray(filters.T)))


def _has_dynamic_range(node: Node) -> bool:
    """In such a model a float's last bit can change a code, and that one change spreads through all later layers."""
    tensors = node.file.tensors
    products = (operator for operator in node.file.operators if operator.kind in TRANSLATORS and operator.inputs[1:])
    return any(tensors[operator.inputs[1]].coding for operator in products)


# Weights that are codes


def _padded_with(x: Tensor, value: Tensor, padding: tuple[tuple[int, int], ...]) -> Tensor:
    """`value` is known only in the run."""
    for axis, widths in zip((2, 1), reversed(padding), strict=True):
        before, after = (build.broadcast(value, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in widths)
        x = build.concatenate([part for part in (before, x, after) if part.shape[axis]], axis)
    return x


def _convolve_codes(node: Node, x: Tensor, w: Tensor, slide: dict[str, Any]) -> Tensor:
    assert w.coding is not None
    assert w.value is not None
    scales, groups = w.coding.scale, image_shape(x)[3] // int(w.shape[3])
    is_depthwise = node.kind == "DEPTHWISE_CONV_2D"
    # LiteRT has two kernels. Only the one for scales that differ uses a zero point.
    is_asymmetric = bool(is_depthwise or groups > 1 or np.ptp(scales))
    images = _dynamic.quantize_images(x, is_asymmetric=is_asymmetric)
    codes = images.codes
    if images.zero_point is not None:
        codes = _padded_with(codes, images.zero_point.cast(INT8), slide["padding"])
        slide = {**slide, "padding": 0}
    sums = images.centred_sums(build.convolution(codes, w, groups=groups, **slide), w.value.sum((1, 2, 3), INT32))
    if is_asymmetric and not is_depthwise:
        return sums * scales * images.scale
    return sums * (images.scale * scales)


def _convolve(node: Node, w: Tensor, options: Any) -> Tensor:
    x = node.input(0)
    slide = geometry(window_of(options, w.shape[1:3], (options.DilationHFactor(), options.DilationWFactor())), x)
    if w.dtype == FLOAT32:
        return _finish(node, _convolve_floats(x, w, in_order=_has_dynamic_range(node), **slide), 2, options)
    return _finish(node, _convolve_codes(node, x, _dynamic.signed(w), slide), 2, options)


def _convolution(node: Node) -> Tensor:
    return _convolve(node, _products.filters(node, 0), node.options("Conv2DOptions"))


def _depthwise(node: Node) -> Tensor:
    w = build.transpose(_products.filters(node, 3), (3, 1, 2, 0))
    return _convolve(node, w, node.options("DepthwiseConv2DOptions"))


def _transposed_convolution(node: Node) -> Tensor:
    x, w, options = node.input(2), _dynamic.signed(_products.filters(node, 0)), node.options("TransposeConvOptions")
    slide = _products.transposed_geometry(node, x, w, options)
    if w.coding is None:
        return _finish(node, functions.transposed_convolution(x, w, convolve=_convolve_floats, **slide), 3, options)
    codes, scale, zero_point = _dynamic.quantize_images(x, is_asymmetric=True)
    assert zero_point is not None
    sums = functions.transposed_convolution(codes.cast(INT16) - zero_point.cast(INT16), w, **slide)
    return _finish(node, sums.cast(FLOAT32) * w.coding.scale * scale, 3, options)


TRANSLATORS: dict[str, Translator] = {
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise,
    "FULLY_CONNECTED": _fully_connected,
    "TRANSPOSE_CONV": _transposed_convolution,
}
