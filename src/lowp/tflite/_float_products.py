"""Convolutions and matrix products of float activations, by weights that are codes or floats."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowp._graph import build, functions
from lowp._graph.operators.float_convolution import float_convolution, transposed_float_convolution
from lowp._graph.primitives import FLOAT32, INT8, INT16, INT32
from lowp._graph.tensor import Tensor
from lowp.tflite import _dynamic, _products
from lowp.tflite._floats import activate
from lowp.tflite._node import TfliteNode, Translator
from lowp.tflite._windows import geometry, image_shape, window_of

_MOST_ORDERED_TERMS = 64  # a guess: LiteRT adds longer sums in another order anyway


def _finish(node: TfliteNode, y: Tensor, bias_index: int, options: Any) -> Tensor:
    if node.optional(bias_index) is not None:
        y = y + build.reshape(node.input(bias_index, [FLOAT32]), [y.shape[-1]])
    return activate(y, options)


def _fully_connected(node: TfliteNode) -> Tensor:
    w, options = _products.weights(node, 2), _products.fully_connected_options(node)
    x = _products.rows_for(node.input(0), w, options)
    y = _dynamic.product(x, build.transpose(w, (1, 0)), is_asymmetric=options.AsymmetricQuantizeInputs())
    return _finish(node, y, 2, options)


def _batch_matmul(node: TfliteNode) -> Tensor:
    options = node.options("BatchMatMulOptions")
    a, b = _products.adjoined(node.input(0), node.input(1), options)
    return _dynamic.product(a, b, is_asymmetric=options.AsymmetricQuantizeInputs())


# Float weights


def _convolve_floats(node: TfliteNode, x: Tensor, w: np.ndarray, slide: dict[str, Any]) -> Tensor:
    """Where it matters, a short sum is rounded just as LiteRT's is, which is slower."""
    groups = image_shape(x)[3] // w.shape[3]
    is_depthwise = w.shape[3] == 1 and groups > 1
    is_ordered = groups == 1 and w[0].size <= _MOST_ORDERED_TERMS and _has_dynamic_range(node)
    return float_convolution(x, w, groups=max(groups, 1), is_fused=not (is_depthwise or is_ordered), **slide)


def _has_dynamic_range(node: TfliteNode) -> bool:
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


def _convolve_codes(node: TfliteNode, x: Tensor, w: Tensor, slide: dict[str, Any]) -> Tensor:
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


def _convolve(node: TfliteNode, w: Tensor, options: Any) -> Tensor:
    x = node.input(0)
    slide = geometry(window_of(options, w.shape[1:3], (options.DilationHFactor(), options.DilationWFactor())), x)
    if w.dtype == FLOAT32:
        assert w.value is not None
        return _finish(node, _convolve_floats(node, x, w.value, slide), 2, options)
    return _finish(node, _convolve_codes(node, x, _dynamic.signed(w), slide), 2, options)


def _convolution(node: TfliteNode) -> Tensor:
    return _convolve(node, _products.filters(node, 0), node.options("Conv2DOptions"))


def _depthwise(node: TfliteNode) -> Tensor:
    w = build.transpose(_products.filters(node, 3), (3, 1, 2, 0))
    return _convolve(node, w, node.options("DepthwiseConv2DOptions"))


def _transposed_convolution(node: TfliteNode) -> Tensor:
    x = node.input(2)
    w = _dynamic.signed(_products.filters(node, 0))
    options = node.options("TransposeConvOptions")
    slide = _products.transposed_geometry(node, x, w, options)
    if w.coding is None:
        assert w.value is not None
        return _finish(node, transposed_float_convolution(x, w.value, **slide), 3, options)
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
