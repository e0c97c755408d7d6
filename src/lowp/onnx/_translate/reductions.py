"""Reductions, softmax and normalizations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from lowp._graph import build, functions
from lowp._graph.operators.running_sum import running_sum
from lowp._graph.primitives import FLOAT32, INT32, INT64, NUMBERS
from lowp._graph.sizes import count
from lowp._graph.tensor import Tensor, apply, fma
from lowp.onnx._node import Node
from lowp.onnx._translate.codes import split_inputs
from lowp.onnx._translate.movement import listed
from lowp.onnx._translate.table import translates
from lowp.onnx._translate.values import NoGraphForm, SizeArray, Value, from_sizes, integers, real, sizes, tensor

Reduction = Callable[[Tensor, Sequence[int]], Tensor]


def _sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.dtype not in (FLOAT32, INT32, INT64):
        raise NoGraphForm
    return build.reduce("sum", x, axes)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """That of nothing is 0, as in onnxruntime."""
    if count(x.shape[axis] for axis in axes) == 0:
        return _sum(x, axes)
    return functions.mean(x if x.dtype == FLOAT32 else x.cast(INT64), axes).cast(x.dtype)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: apply("sqrt", _sum(real(x) * x, axes)),
    "ReduceMax": partial(build.reduce, "max"),
    "ReduceMean": _mean,
    "ReduceMin": partial(build.reduce, "min"),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


def _chosen_axes(node: Node, x: Value, axes: Value | None) -> list[int]:
    default = () if node.attribute("noop_with_empty_axes") else range(x.ndim)
    return [build.check_axis(axis, x.ndim) for axis in listed(node, "axes", axes) or default]


@translates(*_REDUCTIONS)
def reduction(node: Node, x: Value, axes: Value | None = None) -> Value:
    if x.dtype not in NUMBERS:
        raise NoGraphForm
    chosen = _chosen_axes(node, x, axes)
    y = _REDUCTIONS[node.kind](tensor(x), chosen)
    return y if node.attribute("keepdims", 1) else functions.without_axes(y, chosen)


@translates("ReduceProd")
def product_of_sizes(node: Node, x: Value, axes: Value | None = None) -> Value:
    if not isinstance(x, SizeArray) or _chosen_axes(node, x, axes) != [0] or x.ndim != 1:
        raise NoGraphForm
    product = count(sizes(x))
    return from_sizes([product] if node.attribute("keepdims", 1) else product, x.dtype)


@translates("CumSum")
def cumulative_sum(node: Node, x: Value, axis: Value) -> Value:
    if x.dtype not in NUMBERS:
        raise NoGraphForm
    along = build.check_axis(integers(axis)[0], x.ndim)
    step = -1 if node.attribute("reverse") else 1
    sums = running_sum(build.slice_axis(tensor(x), along, None, None, step), along)
    if node.attribute("exclusive"):
        shifted = build.pad(sums, [(int(each == along), 0) for each in range(x.ndim)], 0)
        sums = build.slice_axis(shifted, along, 0, -1)
    return build.slice_axis(sums, along, None, None, step)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - build.reduce("max", x, [axis])
    return shifted - functions.log(build.reduce("sum", functions.exp(shifted), [axis]))


def _along(function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int, opset: int) -> Tensor:
    """Before opset 13, softmax works on all axes from `axis` on, taken as one."""
    axis = build.check_axis(axis, x.ndim)
    if opset >= 13:
        return function(x, axis)
    return build.reshape(function(build.reshape(x, (*x.shape[:axis], count(x.shape[axis:]))), axis), x.shape)


@translates("Softmax", "LogSoftmax")
def softmax(node: Node, x: Value) -> Value:
    function = functions.softmax if node.kind == "Softmax" else _log_softmax
    return _along(function, real(x), node.attribute("axis", 1 if node.opset < 13 else -1), node.opset)


@translates("com.microsoft.QLinearSoftmax")
def qlinear_softmax(node: Node, *inputs: Any) -> Value:
    (x,), output = split_inputs(inputs)
    return output.quantize(_along(functions.softmax, x.tensor, node.attribute("axis", -1), node.attribute("opset")))


def _trailing_axes(node: Node, x: Value) -> range:
    return range(build.check_axis(node.attribute("axis", -1), x.ndim), x.ndim)


@translates("LayerNormalization")
def layer_normalization(node: Node, x: Value, scale: Value | None = None, bias: Value | None = None) -> Value:
    gain, offset = (None if term is None else real(term) for term in (scale, bias))
    return functions.layer_norm(real(x), gain, offset, node.attribute("epsilon", 1e-5), _trailing_axes(node, x))


def rms_norm(x: Tensor, scale: Value, epsilon: float, axes: Sequence[int] = (-1,)) -> Tensor:
    return x * (1 / apply("sqrt", functions.mean(x * x, axes) + epsilon)) * real(scale)


@translates("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(node: Node, x: Value, scale: Value) -> Value:
    return rms_norm(real(x), scale, node.attribute("epsilon", 1e-5), _trailing_axes(node, x))


def _along_channels(x: Value, *vectors: Value) -> list[Tensor]:
    return [build.reshape(real(vector), (-1, *[1] * (x.ndim - 2))) for vector in vectors]


@translates("InstanceNormalization")
def instance_normalization(node: Node, x: Value, *terms: Value) -> Value:
    scale, bias = _along_channels(x, *terms)
    return functions.layer_norm(real(x), scale, bias, node.attribute("epsilon", 1e-5), range(2, x.ndim))


@translates("BatchNormalization")
def batch_normalization(node: Node, x: Value, *terms: Value) -> Value:
    if node.attribute("training_mode") or not node.attribute("spatial", 1):
        raise NoGraphForm
    scale, bias, mean, variance = _along_channels(x, *terms)
    return fma(real(x) - mean, scale / apply("sqrt", variance + node.attribute("epsilon", 1e-5)), bias)
