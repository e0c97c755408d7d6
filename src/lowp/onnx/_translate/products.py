"""Products and convolutions, in QDQ, QOperator, dynamic and float forms."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lowp._graph import build, functions
from lowp._graph.finding_attention import product_or_attention
from lowp._graph.primitives import FLOAT32, INT32, INT64
from lowp._graph.simplifying import pad_in_window
from lowp._graph.sizes import Shape, broadcast_shapes
from lowp._graph.tensor import Tensor, constant, select
from lowp._spec.checks import EIGHT_BIT
from lowp._spec.stages import Accumulator
from lowp.onnx._node import Node
from lowp.onnx._translate.blocks import are_block_weights
from lowp.onnx._translate.codes import Dequantized, has_one_scale, is_single, per_tensor
from lowp.onnx._translate.float_convolutions import convolved
from lowp.onnx._translate.layers import Contraction, Scaled, Sums, split_scale
from lowp.onnx._translate.movement import as_images, channels_first, transposed
from lowp.onnx._translate.rounded import Rounded
from lowp.onnx._translate.table import TRANSLATORS, always, padded, translates
from lowp.onnx._translate.values import NoGraphForm, Value, known, real, shared, tensor
from lowp.onnx._windows import WindowAxis, kept_plane, plane, window_axes

# Quantizers that multiply the two scales in float64 write a bias scale this close to the float32 product.
_SCALE_TOLERANCE = 2**-22
_DEEPEST_IN_INT32 = 2**31 // 255**2
_MOST_PHASES = 64  # of a transposed convolution: each is a layer of its own


def _as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Shape]:
    """A vector becomes a matrix for the time being. Also gives the shape of the result."""
    rows = build.reshape(a, (1, *a.shape)) if a.ndim == 1 else a
    columns = build.reshape(b, (*b.shape, 1)) if b.ndim == 1 else b
    if min(a.ndim, b.ndim) == 0 or rows.shape[-1] != columns.shape[-2]:
        raise ValueError(f"a product needs shapes (..., M, K) and (..., K, N), not {a.shape} and {b.shape}")
    batch = broadcast_shapes(rows.shape[:-2], columns.shape[:-2])
    return rows, columns, (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))


def _along_rows(values: Tensor) -> Tensor:
    return build.reshape(values, (*values.shape, 1)) if values.ndim == 1 else values


def product_layer(a: Value, a_zero_point: Value | None, b: Value, b_zero_point: Value | None) -> Contraction:
    rows, columns, shape = _as_matrices(tensor(a), tensor(b))
    row_zeros = constant(0, a.dtype) if a_zero_point is None else tensor(a_zero_point)
    column_zeros = constant(0, b.dtype) if b_zero_point is None else tensor(b_zero_point)
    # A product takes one zero point for A, and constants by column for B. Any others become a correction to its sums.
    takes_a = is_single(row_zeros)
    takes_b = column_zeros.value is not None and all(size == 1 for size in column_zeros.shape[:-1])
    zero_points: dict[str, Any] = {
        "a_zero_point": build.reshape(row_zeros, ()) if takes_a else 0,
        "b_zero_point": known(column_zeros).ravel() if takes_b else 0,
    }
    correction = None
    if not takes_a:
        ones = build.broadcast(constant(1, np.int8), (1, rows.shape[-1]))
        totals = build.product(ones, columns, b_zero_point=zero_points["b_zero_point"], output=Accumulator(np.int64))
        correction = -_along_rows(row_zeros).cast(INT64) * totals
    if not takes_b:
        totals = build.reduce("sum", rows.cast(INT64) - _along_rows(row_zeros).cast(INT64), [-1])
        term = -column_zeros.cast(INT64) * totals
        correction = term if correction is None else correction + term
    multiply = partial(build.product, rows, columns, **zero_points)
    return Contraction(multiply, partial(build.reshape, shape=shape), shape, -1 if b.ndim > 1 else None, correction)


def _without_pad(x: Tensor, zero_point: Tensor, axes: list[WindowAxis]) -> tuple[Tensor, list[WindowAxis]]:
    """The schedule does this too, but it cannot see a Pad behind the transpose to channels last."""
    unpadded = pad_in_window(x, zero_point.value, range(2, x.ndim), [(axis.before, axis.after) for axis in axes])
    if unpadded is None:
        return x, axes
    pairs = zip(axes, unpadded.padding, strict=True)
    return unpadded.images, [axis._replace(before=before, after=after) for axis, (before, after) in pairs]


def _image_zero_point(x: Value, zero_point: Value | None) -> Tensor:
    return per_tensor(np.ones((), FLOAT32), zero_point, x.dtype).zero_point


def _filter_zero_points(zero_point: Value | None) -> np.ndarray | int:
    return 0 if zero_point is None else known(zero_point).ravel()


def _convolution_layer(
    node: Node, x: Value, x_zero_point: Value | None, w: Value, w_zero_point: Value | None
) -> Contraction:
    if w.ndim not in (3, 4):
        raise NotImplementedError(
            f"lowp convolves in one or two dimensions, but w has shape {w.shape}; "
            "use a copy of the model in QDQ form, where such a convolution runs in floats"
        )
    filters = known(w)
    axes = window_axes(node, x.shape[2:], filters.shape[2:])
    zero_point = _image_zero_point(x, x_zero_point)
    codes, axes = _without_pad(tensor(x), zero_point, axes)
    multiply = partial(
        build.convolution,
        as_images(codes),
        as_images(tensor(filters)),
        **plane(axes),
        groups=node.attribute("group", 1),
        x_zero_point=zero_point,
        w_zero_point=_filter_zero_points(w_zero_point),
    )
    return _image_layer(multiply, len(axes))


def _transposed_layer(
    node: Node, x: Value, x_zero_point: Value | None, w: Value, w_zero_point: Value | None
) -> Contraction:
    filters, sizes = known(w).swapaxes(0, 1), x.shape[2:]
    axes = window_axes(node, sizes, filters.shape[2:])
    multiply = partial(
        functions.transposed_convolution,
        as_images(tensor(x)),
        as_images(tensor(filters)),
        **kept_plane(node, axes, sizes),
        x_zero_point=_image_zero_point(x, x_zero_point),
        w_zero_point=_filter_zero_points(w_zero_point),
    )
    return _image_layer(multiply, len(axes))


def _image_layer(multiply: Callable[..., Tensor], rank: int) -> Contraction:
    batch, *pixels, channels = multiply().shape
    pixels = pixels[-rank:]

    def arrange(y: Tensor) -> Tensor:
        return channels_first(build.reshape(y, (batch, *pixels, channels)))

    return Contraction(multiply, arrange, (batch, channels, *pixels), -1 - rank)


def _layer(node: Node, x: Value, x_zero_point: Value | None, w: Value, w_zero_point: Value | None) -> Contraction:
    if node.kind == "ConvTranspose":
        return _transposed_layer(node, x, x_zero_point, w, w_zero_point)
    if "Conv" in node.kind:
        return _convolution_layer(node, x, x_zero_point, w, w_zero_point)
    return product_layer(_flipped(node, "A", x), x_zero_point, _flipped(node, "B", w), w_zero_point)


def _flipped(node: Node, operand: str, x: Value) -> Value:
    """An operand of Gemm, QGemm or FusedMatMul, as its attributes say to take it."""
    if x.ndim < 2:
        return x
    axes = list(range(x.ndim))
    if node.attribute(f"transBatch{operand}"):
        axes = [*axes[1:-1], 0, axes[-1]]
    if node.attribute(f"trans{operand}"):
        axes[-2:] = axes[-1], axes[-2]
    return transposed(x, axes)


def scaled(layer: Contraction, x_scale: Tensor, w_scale: Tensor, alpha: float = 1.0, **terms: Any) -> Scaled:
    """With onnxruntime's order of operations for the real value of one unit of a sum."""
    factor, scale = split_scale((x_scale if alpha == 1 else alpha * x_scale) * w_scale)
    return Scaled(layer, scale, factor, **terms)


def _optional(value: Value | None) -> Tensor | None:
    return None if value is None else tensor(value)


@translates("MatMulInteger", "ConvInteger", multiplies_integers=always)
def integer_layer(node: Node, x: Value, w: Value, x_zero_point: Any = None, w_zero_point: Any = None) -> Value:
    layer = _layer(node, x, x_zero_point, w, w_zero_point)
    if layer.correction is not None and x.shape[-1] > _DEEPEST_IN_INT32:
        raise NoGraphForm  # the graph could not tell that a corrected sum overflows
    return Sums(layer)


@translates("QLinearMatMul", "QLinearConv", multiplies_integers=always)
def qlinear_layer(node: Node, *inputs: Any) -> Value:
    x, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point = inputs[:8]
    (bias,) = padded(inputs[8:], 1)
    layer = _layer(node, x, x_zero_point, w, w_zero_point)
    alpha = node.attribute("alpha", 1.0)
    y = scaled(layer, _along_rows(real(x_scale)), real(w_scale), alpha, bias=_optional(bias))
    return y.tensor if y_scale is None else y.quantized(per_tensor(y_scale, y_zero_point))


@translates("com.microsoft.QGemm", multiplies_integers=always)
def qgemm(node: Node, *inputs: Any) -> Value:
    """QLinearMatMul with Gemm's attributes, a bias that comes earlier, and float32 results without y_zero_point."""
    bias, y_scale, y_zero_point = padded(inputs[6:], 3)
    if y_zero_point is None and y_scale is not None:
        return tensor(qlinear_layer(node, *inputs[:6], None, None, bias)) / build.reshape(real(y_scale), ())
    return qlinear_layer(node, *inputs[:6], y_scale, y_zero_point, bias)


@translates("com.microsoft.MatMulIntegerToFloat", multiplies_integers=always)
def matmul_integer_to_float(_: Node, a: Value, b: Value, a_scale: Value, b_scale: Value, *optional: Any) -> Scaled:
    a_zero_point, b_zero_point, bias = padded(optional, 3)
    layer = product_layer(a, a_zero_point, b, b_zero_point)
    return scaled(layer, real(a_scale), real(b_scale), float_bias=_optional(bias), requantizes=False)


@translates("com.microsoft.DynamicQuantizeMatMul", multiplies_integers=always)
def dynamic_quantize_matmul(node: Node, a: Value, b: Value, b_scale: Value, *optional: Any) -> Value:
    codes, scale, zero_point = shared(functions.dynamic_quantize, real(a))
    return matmul_integer_to_float(node, codes, b, scale, b_scale, zero_point, *optional)


def weight_axis(node: Node, rank: int) -> int | None:
    """The axis along which a QDQ layer's weights may have many scales."""
    if "Conv" in node.kind or rank < 2:
        return int(node.kind == "ConvTranspose") if rank > 1 else None
    return rank - 2 if node.attribute("transB") else rank - 1


def _has_integer_form(node: Node, rank: int) -> bool:
    """Whether lowp has an integer layer for this QDQ node, with weights of this rank."""
    if "Conv" not in node.kind:
        return not node.attribute("transBatchB")
    phases = math.prod(node.attribute("strides") or [])
    if node.kind == "ConvTranspose" and (node.attribute("group", 1) > 1 or phases > _MOST_PHASES):
        return False
    return rank in (3, 4) and len(node.attribute("kernel_shape", [])) <= 2


def _are_qdq_operands(node: Node, x: Value, w: Value) -> bool:
    """Whether a float layer can multiply the codes behind `x` by those behind `w`."""
    if not has_one_scale(x) or not isinstance(w, Dequantized) or w.codes.dtype not in EIGHT_BIT:
        return False
    return w.encoding.axis in (None, weight_axis(node, w.ndim)) and _has_integer_form(node, w.ndim)


def _multiplies_integers(node: Node, x: Any = None, w: Any = None, *_: Any) -> bool:
    return _are_qdq_operands(node, x, w) or are_block_weights(node, w)


def is_scale_of_sums(bias_scale: np.ndarray, unit: np.ndarray) -> bool:
    """Whether a bias's codes can be added to sums, one step of which is worth `unit`."""
    return bool((np.abs(bias_scale - unit) <= _SCALE_TOLERANCE * np.abs(unit)).all())


def _qdq_layer(node: Node, x: Dequantized, w: Dequantized, bias: Value | None) -> Scaled:
    w_scale, w_zero_point = (build.reshape(term, [-1]) for term in w.encoding[:2])
    layer = _layer(node, x.codes, x.encoding.zero_point, w.codes, w_zero_point)
    y = scaled(layer, x.encoding.scale, w_scale, node.attribute("alpha", 1.0))
    beta = np.float32(node.attribute("beta", 1.0))
    if isinstance(bias, Dequantized) and bias.codes.dtype == INT32 and not known(bias.encoding.zero_point).any():
        unit = np.float32(node.attribute("alpha", 1.0)) * known(x.encoding.scale) * known(w_scale)
        if is_scale_of_sums(beta * known(bias.encoding.scale), unit):
            y.bias = bias.codes
            return y
    if bias is not None:
        y.float_bias = beta * real(bias)
    return y


QDQ_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "com.microsoft.FusedMatMul")


@translates(*QDQ_LAYERS, multiplies_integers=_multiplies_integers)
def float_layer(node: Node, x: Any, w: Any, bias: Value | None = None) -> Value:
    if _are_qdq_operands(node, x, w):
        return _qdq_layer(node, x, w, bias)
    if "Conv" in node.kind:
        return convolved(node, x, w, bias)
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    if isinstance(w, Rounded):
        linear = w.product(real(_flipped(node, "A", x)))
        if alpha == beta == 1 and (whole := linear if bias is None else linear.plus(bias)):
            return whole
        y = linear.tensor
    elif are_block_weights(node, w):
        y = build.block_product(real(_flipped(node, "A", x)), w.arrays())
    else:
        rows, columns, shape = _as_matrices(real(_flipped(node, "A", x)), real(_flipped(node, "B", w)))
        y = build.reshape(product_or_attention(rows, columns, partial(shared, select)), shape)
    if alpha != 1:
        y = alpha * y
    return y if bias is None or beta == 0 else y + beta * real(bias)


@translates("com.microsoft.FusedGemm", multiplies_integers=_multiplies_integers)
def fused_gemm(node: Node, *inputs: Any) -> Value:
    options = {name: node.attribute(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    activation = node.rewritten(node.attribute("activation"), [], **options)
    if activation.kind not in TRANSLATORS:
        raise NoGraphForm
    return TRANSLATORS[activation.kind](activation, float_layer(node, *inputs))


_ACTIVATION_PARAMETERS = {"HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",)}


@translates("com.microsoft.FusedConv", multiplies_integers=_multiplies_integers)
def fused_conv(node: Node, x: Value, w: Value, bias: Value | None = None, addend: Value | None = None) -> Value:
    y = float_layer(node, x, w, bias)
    y = y if addend is None else real(y) + real(addend)
    kind = node.attribute("activation") or "Identity"
    parameters = node.attribute("activation_params", [])
    if kind not in TRANSLATORS:
        raise NoGraphForm
    if kind == "Clip":
        return TRANSLATORS[kind](node, y, *(np.array(bound, FLOAT32) for bound in parameters))
    options = dict(zip(_ACTIVATION_PARAMETERS.get(kind, ()), parameters, strict=False))
    return TRANSLATORS[kind](node.rewritten(kind, [], **options), y)
