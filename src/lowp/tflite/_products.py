"""Convolutions and matrix products. docs/arithmetic.md says which stage each of LiteRT's kernels has."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tflite

from lowp._graph import build, functions
from lowp._graph.primitives import FLOAT32, INT8, INT16, INT32, INT64, UINT8
from lowp._graph.tensor import Coding, Tensor, clip, constant, select
from lowp._spec.checks import check_dtype, limits
from lowp._spec.stages import Accumulator, FixedPoint, FloatScale
from lowp.tflite._file import check_shape
from lowp.tflite._fixed_point import Multiplier, shift_right, times
from lowp.tflite._node import CODES, TfliteNode, Translator, Unsupported, coding_of, fused_activation, scale_of
from lowp.tflite._windows import geometry, image_shape, window_of

_MAX_TRANSPOSED_STRIDE = 32  # each phase of the stride is a convolution of its own
_FAR_OUT = 2**6  # a scale that only a dead layer has. Below it, a scaled sum fits 32 bits if the sum fits 26


def weights(node: TfliteNode, rank: int, axis: int = 0) -> Tensor:
    """Input 1, with any scales per channel along `axis`. They may be floats only if the result is."""
    w = node.input(1, (INT8, UINT8, FLOAT32) if node.dtype == FLOAT32 else (INT8, UINT8))
    if w.ndim != rank or 0 in w.shape:
        raise ValueError(f"its weights must have {rank} axes and not be empty, but have the shape {w.shape}")
    if w.coding is None and w.dtype != FLOAT32:
        raise Unsupported("on weights without a scale")
    if w.coding and w.coding.axis not in (None, axis):
        raise ValueError(f"its weights' scales must run along axis {axis}, not {w.coding.axis}")
    return w


def filters(node: TfliteNode, axis: int) -> Tensor:
    if node.input(1).value is None:
        raise Unsupported("whose weights are not constant")
    return weights(node, 4, axis)


def _bias(node: TfliteNode, index: int) -> np.ndarray | None:
    if node.optional(index) is None:
        return None
    bias = node.constant(index, "bias")
    check_dtype("its bias", bias.dtype, [INT32, INT64])
    return bias.ravel()


def _real_scale(node: TfliteNode, x: Tensor, w: Tensor) -> np.ndarray:
    assert w.coding is not None
    return scale_of(x) * np.asarray(w.coding.scale, np.float64) / node.scale


def _codes(node: TfliteNode, activation: str) -> dict[str, Any]:
    """A stage's keywords."""
    return {"zero_point": node.coding.zero_point, "dtype": node.dtype, "clamp": node.code_range(activation)}


def _has_wide_sums(x: Tensor, bias: np.ndarray | None) -> bool:
    return x.dtype == INT16 and (bias is None or bias.dtype == INT64)


def in_fixed_point(product: Callable[..., Tensor], scale: Any, *, coding: Coding, **codes: Any) -> Tensor:
    """A stage saturates where LiteRT's 32-bit arithmetic wraps, so a scale that may cause that is applied apart."""
    stage = FixedPoint.from_scale(scale, **codes)
    if np.max(scale) < _FAR_OUT:
        return product(output=stage, coding=coding)
    fractions, exponents = np.array([Multiplier.of(real) for real in np.ravel(scale)], np.int32).T
    steps = shift_right(times(product() << np.maximum(exponents, 0), fractions), np.maximum(-exponents, 0))
    return clip(steps + stage.zero_point, *(stage.clamp or limits(stage.dtype))).cast(stage.dtype)


def _convolution_codes(
    node: TfliteNode, convolve: Callable[..., Tensor], x: Tensor, w: Tensor, bias: np.ndarray | None, options: Any
) -> Tensor:
    assert w.coding is not None
    w_zero_point = w.coding.zero_point if w.dtype == UINT8 else 0
    convolve = partial(convolve, x_zero_point=coding_of(x).zero_point, w_zero_point=w_zero_point, bias=bias)
    scale, activation = _real_scale(node, x, w), fused_activation(options)
    if not _has_wide_sums(x, bias):
        return in_fixed_point(convolve, scale, coding=node.coding, **_codes(node, activation))
    return convolve(output=FixedPoint.from_scale(scale, rounding="q15", **_codes(node, activation)), coding=node.coding)


def _convolve(node: TfliteNode, x: Tensor, w: Tensor, options: Any) -> Tensor:
    window = window_of(options, w.shape[1:3], (options.DilationHFactor(), options.DilationWFactor()))
    convolve = partial(build.convolution, x, w, groups=image_shape(x)[3] // int(w.shape[3]), **geometry(window, x))
    return _convolution_codes(node, convolve, x, w, _bias(node, 2), options)


def _convolution(node: TfliteNode) -> Tensor:
    return _convolve(node, node.input(0, CODES), filters(node, 0), node.options("Conv2DOptions"))


def _depthwise(node: TfliteNode) -> Tensor:
    x, w = node.input(0, CODES), filters(node, 3)
    return _convolve(node, x, build.transpose(w, (3, 1, 2, 0)), node.options("DepthwiseConv2DOptions"))


def transposed_geometry(node: TfliteNode, x: Tensor, w: Tensor, options: Any) -> dict[str, Any]:
    """The keywords of `functions.transposed_convolution`."""
    _, height, width, channels = shape = node.integers(0, "output shape")
    check_shape("its output", shape)
    if (shape[0], channels) != (image_shape(x)[0], w.shape[0]):
        raise ValueError(f"its output shape {shape} does not fit the input's {x.shape} and the weights' {w.shape}")
    window = window_of(options, w.shape[1:3])
    if max(window.stride) > _MAX_TRANSPOSED_STRIDE:
        raise Unsupported(f"with a stride over {_MAX_TRANSPOSED_STRIDE}")
    before = window.padding_for(0, height)[0], window.padding_for(1, width)[0]
    return {"size": (height, width), "stride": window.stride, "before": before}


def _transposed_convolution(node: TfliteNode) -> Tensor:
    x = node.input(2, CODES)
    w = filters(node, 0)
    options = node.options("TransposeConvOptions")
    spread = partial(functions.transposed_convolution, x, w, **transposed_geometry(node, x, w, options))
    return _convolution_codes(node, spread, x, w, _bias(node, 3), options)


def fully_connected_options(node: TfliteNode) -> Any:
    options = node.options("FullyConnectedOptions")
    if options.WeightsFormat() != tflite.FullyConnectedOptionsWeightsFormat.DEFAULT:
        raise Unsupported("with shuffled weights")
    return options


def rows_for(x: Tensor, w: Tensor, options: Any) -> Tensor:
    """A FULLY_CONNECTED layer's input."""
    return x if options.KeepNumDims() and x.ndim > 1 else build.reshape(x, (-1, w.shape[1]))


def _fully_connected(node: TfliteNode) -> Tensor:
    x = node.input(0, CODES)
    w = weights(node, 2)
    options = fully_connected_options(node)
    assert w.coding is not None
    scale, activation = _real_scale(node, x, w), fused_activation(options)
    product = partial(
        build.product,
        rows_for(x, w, options),
        build.transpose(w, (1, 0)),
        a_zero_point=coding_of(x).zero_point,
        b_zero_point=w.coding.zero_point if w.coding.axis is None else 0,
        bias=_bias(node, 2),
    )
    y = product(output=FloatScale(scale, rounding="away", **_codes(node, activation)), coding=node.coding)
    if scale.max() < _FAR_OUT:
        return y
    # On x86, a float past int32's range becomes the least int32.
    fits = abs(product(output=Accumulator(INT64))) < np.ceil((2**31 - 0.5) / np.maximum(scale, 2**-17))
    return select(fits, y, node.to_codes(constant(-(2**31), INT32), activation))


def adjoined(a: Tensor, b: Tensor, options: Any) -> tuple[Tensor, Tensor]:
    """A BATCH_MATMUL's operands, as they are multiplied."""

    def swapped(x: Tensor) -> Tensor:
        return build.transpose(x, (*range(x.ndim - 2), -1, -2))

    return swapped(a) if options.AdjX() else a, swapped(b) if options.AdjY() else b


def _batch_matmul(node: TfliteNode) -> Tensor:
    a = node.input(0, (INT8, INT16))
    b = node.input(1, (INT8, INT16))
    options = node.options("BatchMatMulOptions")
    if b.dtype not in (a.dtype, INT8) or node.dtype != a.dtype:
        raise Unsupported(f"from {a.dtype} and {b.dtype} to {node.dtype}")
    scale = scale_of(a) * scale_of(b) / node.scale
    a, b = adjoined(a, b, options)
    if a.dtype == INT16:
        if coding_of(a).zero_point or coding_of(b).zero_point:
            raise Unsupported("on int16 with a zero point")
        return node.to_codes(_rescale_wide(_sixteen_bit_product(a, b), Multiplier.of(scale)))
    zero_points = {"a_zero_point": coding_of(a).zero_point, "b_zero_point": coding_of(b).zero_point}
    return in_fixed_point(
        partial(build.product, a, b, **zero_points), scale, coding=node.coding, **_codes(node, "NONE")
    )


def _sixteen_bit_product(a: Tensor, b: Tensor) -> Tensor:
    """The exact sums. A product's right operand has 8 bits, so each byte of `b` takes one."""
    if b.dtype == INT8:
        return build.product(a, b, output=Accumulator(INT64))
    high, low = (b >> 8).cast(INT8), b.cast(UINT8)
    return (build.product(a, high, output=Accumulator(INT64)) << 8) + build.product(a, low, output=Accumulator(INT64))


def _rescale_wide(sums: Tensor, multiplier: Multiplier) -> Tensor:
    """`FixedPoint`'s "q15", on int64."""
    shift = 15 - multiplier.exponent
    if shift < 1:
        raise ValueError(f"its scales give a multiplier of about 2**{multiplier.exponent}, which must be under 2**14")
    return ((sums * multiplier.short_fraction + (1 << shift - 1)) >> shift).cast(INT32)


TRANSLATORS: dict[str, Translator] = {
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise,
    "FULLY_CONNECTED": _fully_connected,
    "TRANSPOSE_CONV": _transposed_convolution,
}
