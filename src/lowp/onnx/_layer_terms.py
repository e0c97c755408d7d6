"""An ONNX product or convolution in lowp's terms, with onnxruntime's order of float32 operations for its scale."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lowp._graph.tensor import Coding
from lowp._operations import NoArithmetic, Values
from lowp._operations.arithmetic import Arithmetic, Spread
from lowp._spec.checks import EIGHT_BIT
from lowp._spec.stages import Accumulator, Dequantize, FloatScale
from lowp.onnx._graph import Graph
from lowp.onnx._node import Node
from lowp.onnx._translate.codes import DEQUANTIZERS, default_code_dtype, is_in_float32
from lowp.onnx._translate.products import is_scale_of_sums, weight_axis
from lowp.onnx._windows import kept_parts, plane, window_axes

_X, _W, _Y = ((role, f"{role}_scale", f"{role}_zero_point") for role in ("input", "weights", "output"))
_QDQ = ("input", "weights", "bias")
_WITHOUT_A_FORM = ("Attention", "MatMulBnb4", "DynamicQuantizeMatMul", "FusedGemm", "MatMulNBits", "QAttention")
ROLES: dict[str, tuple[str, ...]] = {  # of each operator's inputs
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul", "FusedMatMul", "FusedGemm"), _QDQ),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (_X[0], _W[0], _X[2], _W[2])),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), (*_X, *_W, *_Y[1:], "bias")),
    "QGemm": (*_X, *_W, "bias", *_Y[1:]),
    "MatMulIntegerToFloat": (_X[0], _W[0], _X[1], _W[1], _X[2], _W[2], "float_bias"),
    "DynamicQuantizeMatMul": (_X[0], *_W, "float_bias"),
    "Attention": (_X[0], _W[0], "float_bias", "mask", "past", "attention_bias"),
    "MatMulBnb4": (_X[0], _W[0], "scales"),
    "MatMulNBits": (_X[0], _W[0], "scales", "zero_points", "groups", "float_bias"),
    "QAttention": (_X[0], _W[0], "float_bias", _X[1], _W[1], "mask", _X[2], _W[2], "past"),
}
_Move = Callable[[np.ndarray], np.ndarray]


def _as_codes(coding: Coding, x: np.ndarray) -> np.ndarray:
    """`x` is codes already, or dequantized codes. The result has the dtype of the zero point."""
    if x.dtype.kind != "f":
        return x
    bounds = np.iinfo(coding.zero_point.dtype)
    return (np.rint(x / coding.scale) + coding.zero_point).clip(bounds.min, bounds.max).astype(bounds.dtype)


def _one(term: np.ndarray) -> np.ndarray:
    if term.size != 1:
        raise NoArithmetic
    return term.reshape(())


def _by_channel(term: np.ndarray, channels: int) -> np.ndarray:
    if term.size != 1 and (term.size, term.shape[-1]) != (channels, channels):
        raise NoArithmetic
    return term.reshape(()) if term.size == 1 else term.ravel()


def _dequantizer(graph: Graph, name: str) -> tuple[Node, str]:
    """The one behind a tensor, with its codes' name, or `name` itself if other nodes have moved the real values."""
    node = graph.producers.get(name)
    while node is not None and node.kind not in DEQUANTIZERS:
        node = graph.producers.get(node.input(0))
    if node is None or node.attribute("block_size"):
        raise NoArithmetic
    return node, node.input(0) if node.outputs[0] == name else name


def _coding(graph: Graph, node: Node, values: Values) -> Coding:
    """The scale and zero point of a quantizer or a dequantizer."""
    scale = values(node.input(1)).astype(np.float32)
    if node.input(2):
        return Coding(scale, values(node.input(2)))
    if node.kind not in DEQUANTIZERS:
        dtype: Any = default_code_dtype(node)
    elif source := graph.producers.get(node.input(0)):
        dtype = values(source.input(2)).dtype if "Quantize" in source.kind and source.input(2) else np.uint8
    else:
        dtype = (graph.inputs.get(node.input(0)) or values(node.input(0))).dtype
    return Coding(scale, np.zeros((), dtype))


def _qdq_terms(graph: Graph, node: Node, values: Values) -> dict[str, np.ndarray]:
    """A QDQ layer's terms by role, as a QOperator node would have them."""
    x = _coding(graph, _dequantizer(graph, node.input(0))[0], values)
    source, name = _dequantizer(graph, node.input(1))
    w = _coding(graph, source, values)
    stored = values(name)
    along = (-1, *[1] * (stored.ndim - 1 - (weight_axis(node, stored.ndim) or 0)))
    weights = _as_codes(Coding(w.scale.reshape(along), w.zero_point.reshape(along)), stored)
    terms = {
        "input_scale": x.scale,
        "input_zero_point": x.zero_point,
        "weights": weights,
        "weights_scale": w.scale,
        "weights_zero_point": w.zero_point,
    }
    if not node.input(2):
        return terms
    beta = np.float32(node.attribute("beta", 1.0))
    unit = np.float32(node.attribute("alpha", 1.0)) * x.scale * w.scale
    source = graph.producers.get(node.input(2), node)
    if source.kind in DEQUANTIZERS and (codes := values(source.input(0))).dtype == np.int32:
        bias = _coding(graph, source, values)
        if not bias.zero_point.any() and is_scale_of_sums(beta * bias.scale, unit):
            return terms | {"bias": codes}
    return terms | {"float_bias": beta * values(node.input(2))}


def _bounds(activation: Node, values: Values) -> np.ndarray:
    low = activation.attribute("min", 0 if activation.kind == "Relu" else -np.inf)
    high = activation.attribute("max", np.inf)
    if activation.input(1):
        low = _one(values(activation.input(1)))
    if activation.input(2):
        high = _one(values(activation.input(2)))
    return np.array([min(low, high), high], np.float32)


def _flipped(node: Node, operand: str, x: np.ndarray) -> np.ndarray:
    if x.ndim > 1 and node.attribute(f"transBatch{operand}"):
        x = np.moveaxis(x, 0, -2)
    return x.swapaxes(-1, -2) if x.ndim > 1 and node.attribute(f"trans{operand}") else x


def _as_images(x: np.ndarray) -> np.ndarray:
    """NCHW as NHWC, and NCW as an image one pixel high."""
    return np.moveaxis(x[:, :, None] if x.ndim == 3 else x, 1, -1)


def _spread(node: Node, taps: tuple[int, ...], zero_point: int, x: np.ndarray) -> np.ndarray:
    axes = window_axes(node, x.shape[2:], taps)
    kept = [slice(0, 1), *kept_parts(node, axes, x.shape[2:])]
    spans = [1, *(axis.span for axis in axes)]
    return Spread(zero_point, plane(axes)["stride"], spans[-2:], kept[-2:])(_as_images(x))


def _padded(node: Node, taps: tuple[int, ...], zero_point: int, x: np.ndarray) -> np.ndarray:
    padding = plane(window_axes(node, x.shape[2:], taps))["padding"]
    return np.pad(_as_images(x), [(0, 0), *padding, (0, 0)], constant_values=zero_point)


def _laid_out(node: Node, product: Arithmetic) -> Arithmetic:
    """`product` with its weights, its window and its tensors laid out as lowp has them."""
    w, zero_point = product.stored_weights, int(product.input_zero_point.flat[0])
    if "Conv" not in node.kind:
        if w.ndim < 2:
            return product._replace(weights=w[:, None], as_output=partial(np.expand_dims, axis=-1))
        return product._replace(weights=_flipped(node, "B", w), as_input=partial(_flipped, node, "A"))
    taps, auto_pad = w.shape[2:], node.attribute("auto_pad")
    window = plane(window_axes(node, [1] * len(taps), taps)) | {"groups": node.attribute("group", 1)}
    filters, as_input = _as_images(w), _as_images
    if node.kind == "ConvTranspose":
        filters = _as_images(w.swapaxes(0, 1))[:, ::-1, ::-1]
        as_input = partial(_spread, node, taps, zero_point)
        window |= {"stride": (1, 1), "padding": 0}
    elif auto_pad == "SAME_UPPER":
        window["padding"] = "same"
    elif auto_pad == "SAME_LOWER" and window["stride"] != (1, 1):  # its padding depends on the image's size
        window["padding"], as_input = 0, partial(_padded, node, taps, zero_point)
    return product._replace(
        weights=filters,
        window=window,
        as_input=as_input,
        as_output=_as_images,
        is_transposed=node.kind == "ConvTranspose",
    )


def _after(first: _Move, second: _Move, x: np.ndarray) -> np.ndarray:
    return second(first(x))


def _with_stage(product: Arithmetic, scale: np.ndarray, y: Coding, bounds: np.ndarray | None) -> Arithmetic:
    y = Coding(_one(y.scale), _one(y.zero_point))
    ratio = scale / y.scale
    if not (np.isfinite(ratio) & (ratio >= 0)).all():
        raise NoArithmetic
    clamp = None if bounds is None else _as_codes(y, bounds).tolist()
    stage = FloatScale(ratio, zero_point=y.zero_point.item(), dtype=y.zero_point.dtype, clamp=clamp)
    return product._replace(stage=stage, scale=np.asarray(ratio, np.float64))


def arithmetic(graph: Graph, node: Node, tail: list[Node], values: Values) -> Arithmetic:
    """`tail` is empty, or ends in the node that quantizes the result."""
    own_roles = ROLES[node.proto.op_type]
    if node.proto.op_type in _WITHOUT_A_FORM:
        raise NoArithmetic
    if own_roles == _QDQ:
        terms = _qdq_terms(graph, node, values)
    else:
        terms = {role: values(name) for role, name in zip(own_roles[1:], node.inputs[1:], strict=False) if name}
    stored, x_zero_point = terms["weights"], terms.get("input_zero_point", np.zeros((), int))
    if stored.dtype not in EIGHT_BIT:
        raise NoArithmetic
    x_zero_point = _one(x_zero_point) if x_zero_point.size == 1 else x_zero_point
    product = _laid_out(node, Arithmetic(node.outputs[0], stored, stored, x_zero_point, 0, None, Accumulator(), None))
    by_channel = partial(_by_channel, channels=product.channels)
    product = product._replace(weights_zero_point=by_channel(terms.get("weights_zero_point", np.zeros((), int))))
    if "bias" in terms:
        product = product._replace(bias=np.broadcast_to(by_channel(terms["bias"]), product.channels))
    if "input_scale" not in terms:
        return product
    x_scale = _one(terms["input_scale"])
    if own_roles == _QDQ:
        as_codes = partial(_as_codes, Coding(x_scale, x_zero_point))
        product = product._replace(as_input=partial(_after, as_codes, product.as_input))
    scale = np.asarray(np.float32(node.attribute("alpha", 1.0)) * x_scale * by_channel(terms["weights_scale"]))
    if "output_scale" in terms:
        if "output_zero_point" not in terms:
            raise NoArithmetic
        return _with_stage(product, scale, Coding(terms["output_scale"], terms["output_zero_point"]), None)
    if own_roles == _QDQ and tail and "float_bias" not in terms and is_in_float32(tail[-1]):
        y = _coding(graph, tail[-1], values)
        if y.scale.size == 1 and y.zero_point.dtype in EIGHT_BIT:
            bounds = _bounds(tail[0], values) if len(tail) > 1 else None
            return _with_stage(product._replace(output=tail[-1].outputs[0]), scale, y, bounds)
    if not (np.isfinite(scale) & (scale >= 0)).all():
        raise NoArithmetic
    float_bias = by_channel(terms["float_bias"]) if "float_bias" in terms else None
    return product._replace(stage=Dequantize(scale, float_bias=float_bias))
