"""The QDQ form: float nodes between DequantizeLinear and QuantizeLinear, run on the codes instead.

    codes - DequantizeLinear - Conv, Gemm or MatMul - [Relu or Clip] - QuantizeLinear - codes

A fused step only takes over as the producer of one tensor. The nodes that it bypasses stay in the session, and run
if one of their tensors is asked for. Scales and biases are read while running, as a feed may override them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import TensorProto

from lowp._spec.checks import check_scales
from lowp.onnx import _qlinear
from lowp.onnx._codes import Coding, output_dtype
from lowp.onnx._epilogue import Epilogue, plan_epilogue, sum_scale
from lowp.onnx._graph import Graph
from lowp.onnx._layers import layer_for
from lowp.onnx._node import Node, Operator, Step
from lowp.onnx._remember import remember_last
from lowp.onnx._windows import max_pool

LAYERS = ("Conv", "Gemm", "MatMul")
_EIGHT_BIT = (TensorProto.INT8, TensorProto.UINT8)
# Quantizers that multiply the two scales in float64 write a bias scale this close to the float32 product.
_SCALE_TOLERANCE = 2**-22


def fused_steps(graph: Graph) -> Iterator[Step]:
    for node in graph.nodes:
        if node.kind in LAYERS:
            yield from _layer_steps(graph, node)
        elif node.kind in _ON_CODES and len(node.outputs) == 1:
            yield from _steps_on_codes(graph, node)


def _is_conversion(graph: Graph, node: Node, op_type: str) -> bool:
    """Whether `node` converts between float32 and codes, with scales that are not in blocks."""
    return (
        node.kind in (op_type, f"com.microsoft.{op_type}")
        and graph.element_type(node.input(1)) == TensorProto.FLOAT
        and not node.attribute("block_size")
        and node.attribute("precision" if op_type == "QuantizeLinear" else "output_dtype", 0) in (0, TensorProto.FLOAT)
    )


def _is_per_tensor(graph: Graph, conversion: Node) -> bool:
    return graph.shape(conversion.input(1)) in ((), (1,))


def _dequantizer(graph: Graph, name: str, types: tuple[int, ...], channel_axis: int | None = None) -> Node | None:
    """The node that makes `name` from codes of one of `types`, with one scale or one per `channel_axis`."""
    node = graph.producers.get(name)
    if node is None or not _is_conversion(graph, node, "DequantizeLinear"):
        return None
    if graph.element_type(node.input(2) or node.input(0)) not in types:
        return None
    if _is_per_tensor(graph, node):
        return node
    rank = len(graph.shape(node.input(0)) or ())
    if channel_axis is None or not rank:
        return None
    return node if node.attribute("axis", 1) % rank == channel_axis % rank else None


def _quantizer(graph: Graph, name: str) -> Node | None:
    """The node that turns `name` into 8-bit codes with one scale, if nothing else needs `name`."""
    node = graph.only_consumer(name)
    if node is None or not _is_conversion(graph, node, "QuantizeLinear") or node.input(0) != name:
        return None
    code_type = graph.element_type(node.input(2) or node.outputs[0])
    return node if code_type in _EIGHT_BIT and _is_per_tensor(graph, node) else None


def _operand(dequantizer: Node) -> list[str]:
    """The names of the codes, the scale and the zero point."""
    return [dequantizer.input(index) for index in range(3)]


def _layer_steps(graph: Graph, node: Node) -> Iterator[Step]:
    """One step for the layer's float result and, where a QuantizeLinear follows, one for the codes."""
    rank = len(graph.shape(node.input(1)) or graph.shape(_codes_of(graph, node.input(1))) or ())
    if node.kind == "Conv" and rank not in (3, 4):
        return
    channel_axis = 0 if node.kind == "Conv" or node.attribute("transB") else -1
    x = _dequantizer(graph, node.input(0), _EIGHT_BIT)
    w = _dequantizer(graph, node.input(1), _EIGHT_BIT, channel_axis if rank > 1 else None)
    if x is None or w is None:
        return
    bias = _dequantizer(graph, node.input(2), (TensorProto.INT32,), -1)
    inputs = [*_operand(x), *_operand(w), *(_operand(bias) if bias else [node.input(2), "", ""])]
    yield Step(node, inputs, node.outputs, _FusedLayer(node))

    clip = graph.only_consumer(node.outputs[0])
    if clip is None or clip.kind not in ("Relu", "Clip") or clip.input(0) != node.outputs[0]:
        clip = None
    if y := _quantizer(graph, (clip or node).outputs[0]):
        bounds = [clip.input(1), clip.input(2)] if clip else ["", ""]
        yield Step(node, [*inputs, y.input(1), y.input(2), *bounds], y.outputs, _FusedLayer(node, clip, y))


def _codes_of(graph: Graph, name: str) -> str:
    """What the producer of `name` reads. ONNX infers no shapes through onnxruntime's own DequantizeLinear."""
    return graph.producers[name].input(0) if name in graph.producers else ""


class _FusedLayer:
    """Takes x, w and the bias as (codes, scale, zero point); then y's scale and zero point, and the clip's bounds."""

    def __init__(self, node: Node, clip: Node | None = None, quantizer: Node | None = None) -> None:
        self._layer = layer_for(node)
        self._alpha, self._beta = node.attribute("alpha", 1.0), np.float32(node.attribute("beta", 1.0))
        self._default_dtype = output_dtype(quantizer) if quantizer else None
        self._fixed_bounds = _fixed_bounds(clip) if clip else (None, None)
        self._epilogue = remember_last(self._plan)

    def __call__(self, *inputs: Any) -> list[np.ndarray]:
        x, x_scale, x_zero_point, w, w_scale, w_zero_point, *result = inputs
        return [self._layer(x, x_zero_point, w, w_zero_point, self._epilogue(x_scale, w_scale, *result))]

    def _plan(self, x_scale: Any, w_scale: Any, bias: Any, bias_scale: Any, bias_zero_point: Any, *y: Any) -> Epilogue:
        scale = sum_scale(x_scale, w_scale, self._alpha)
        if bias is not None:
            bias = self._plan_bias(scale, bias, bias_scale, 0 if bias_zero_point is None else bias_zero_point)
        if not y:
            return plan_epilogue(scale, bias, None)
        y_scale, y_zero_point, *bounds = y
        output = Coding.of(y_scale, y_zero_point, self._default_dtype)
        return plan_epilogue(scale, bias, output.clipped(*self._fixed_bounds).clipped(*bounds))

    def _plan_bias(self, scale: np.ndarray, bias: np.ndarray, bias_scale: Any, zero_point: Any) -> np.ndarray:
        """The bias as integers if it has the scale of the sums, and otherwise as real values."""
        if bias_scale is None:
            return np.asarray(self._beta * bias, np.float32)
        if not np.any(zero_point) and np.allclose(self._beta * bias_scale, scale, rtol=_SCALE_TOLERANCE, atol=0):
            return bias
        return np.asarray(self._beta * ((bias.astype(np.int64) - zero_point).astype(np.float32) * bias_scale))


def _fixed_bounds(clip: Node) -> tuple[Any, Any]:
    """The bounds that are not inputs: Relu's, and Clip's before opset 11."""
    low, high = (0.0, None) if clip.kind == "Relu" else (clip.attribute("min"), clip.attribute("max"))
    return None if low is None else np.float32(low), None if high is None else np.float32(high)


def _max_pool_on_codes(node: Node) -> Operator:
    pool = max_pool(node)

    def run(x: np.ndarray, scale: Any, zero_point: Any, y_scale: Any, y_zero_point: Any) -> np.ndarray:
        coding = Coding.of(check_scales("x_scale", scale), zero_point, x.dtype)
        output = Coding.of(y_scale, y_zero_point)
        return pool(x) if coding == output else output.quantize(coding.dequantize(pool(x)))

    return run


# onnxruntime runs these on codes too, and a convolution after them sees its bits only if they round alike.
_ON_CODES = {"Add": _qlinear.add, "GlobalAveragePool": _qlinear.global_average_pool, "MaxPool": _max_pool_on_codes}


def _steps_on_codes(graph: Graph, node: Node) -> Iterator[Step]:
    operands = [_dequantizer(graph, name, _EIGHT_BIT) for name in node.inputs]
    y = _quantizer(graph, node.outputs[0])
    if y and y.input(2) and all(operands):
        inputs = [name for operand in operands if operand for name in _operand(operand)]
        operator = _ON_CODES[node.kind](node)
        yield Step(node, [*inputs, y.input(1), y.input(2)], y.outputs, lambda *values: [operator(*values)])
