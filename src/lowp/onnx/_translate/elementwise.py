"""Arithmetic, comparisons and activations."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx

from lowp._graph import build, functions, ops
from lowp._graph.primitives import BOOL, FLOAT32, INT32, INT64, PRIMITIVES, STORED
from lowp._graph.tensor import Tensor, apply, clip, constant, fma, maximum, minimum, select
from lowp.onnx._node import Node
from lowp.onnx._translate.codes import SumOfCodes, has_one_scale, is_single
from lowp.onnx._translate.float_convolutions import Convolved
from lowp.onnx._translate.layers import Scaled, Sums
from lowp.onnx._translate.rounded import Linear
from lowp.onnx._translate.table import translates
from lowp.onnx._translate.values import (
    NoGraphForm,
    SizeArray,
    Value,
    are_sizes,
    are_within,
    entries,
    from_sizes,
    known,
    real,
    tensor,
)


def _toward_zero(a: Any, b: Any) -> Any:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


# Each has a primitive, and the same on sizes.
_BINARY: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "Add": ("add", operator.add),
    "Sub": ("subtract", operator.sub),
    "Mul": ("multiply", operator.mul),
    "Div": ("divide", _toward_zero),
    "Equal": ("equal", operator.eq),
    "Less": ("less", operator.lt),
    "LessOrEqual": ("less_equal", operator.le),
    "And": ("and", operator.and_),
    "Or": ("or", operator.or_),
    "Xor": ("xor", operator.xor),
}
_LARGEST_SIZES = {"Add": 2**60, "Sub": 2**60, "Mul": 2**28}  # formulas cannot wrap, so larger ones go in tensors
_MIRRORED = {"Greater": "Less", "GreaterOrEqual": "LessOrEqual"}
_OF_FLOATS: dict[str, Callable[[Tensor], Tensor]] = {
    "Atan": functions.atan,
    "Ceil": lambda x: -apply("floor", -x),
    "Cos": functions.cos,
    "Erf": functions.erf,
    "Exp": functions.exp,
    "Floor": partial(apply, "floor"),
    "HardSwish": lambda x: x * clip(fma(x, 1 / 6, 0.5), 0, 1),
    "IsNaN": lambda x: apply("not_equal", x, x),
    "Log": functions.log,
    "Mish": lambda x: x * functions.tanh(functions.softplus(x)),
    "Reciprocal": lambda x: 1 / x,
    "Round": partial(apply, "round"),
    "Sigmoid": functions.sigmoid,
    "Sin": functions.sin,
    "Softplus": functions.softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sqrt": partial(apply, "sqrt"),
    "Tanh": functions.tanh,
    "com.microsoft.Gelu": functions.gelu,
}
_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    -1: lambda x: 1 / x,
    0.5: partial(apply, "sqrt"),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def _on_sizes(function: Callable[..., Any], dtype: np.dtype, *operands: Value) -> Value:
    return from_sizes(np.frompyfunc(function, len(operands), 1)(*map(entries, operands)), dtype)


def _binary(kind: str, a: Value, b: Value) -> Value:
    primitive, on_sizes = _BINARY[kind]
    if are_sizes(a, b) and (kind not in _LARGEST_SIZES or are_within(_LARGEST_SIZES[kind], a, b)):
        return _on_sizes(on_sizes, BOOL if PRIMITIVES[primitive].compares else a.dtype, a, b)
    if kind == "Div" and isinstance(a, Tensor) and isinstance(a.op, ops.MatMul) and isinstance(b, np.ndarray):
        return a * (1 / tensor(b))  # as onnxruntime scales attention's scores, at a fraction of the cost
    return apply(primitive, tensor(a), tensor(b))


@translates(*_BINARY, *_MIRRORED)
def binary(node: Node, a: Value, b: Value) -> Value:
    if node.attribute("axis") is not None:  # the broadcasting of opset 6
        raise NoGraphForm
    kind = node.proto.op_type.removeprefix("QLinear")
    if kind in _MIRRORED:
        return _binary(_MIRRORED[kind], b, a)
    return _absorbed(kind, a, b) or _absorbed(kind, b, a) or _binary(kind, a, b)


def _absorbed(kind: str, x: Any, other: Any) -> Linear | Scaled | SumOfCodes | None:
    if kind == "Mul" and isinstance(x, Sums):
        return x.times(other)
    if kind == "Add" and isinstance(x, Linear | Scaled):
        return x.plus(other)
    return SumOfCodes(x, other) if kind == "Add" and has_one_scale(x) and has_one_scale(other) else None


@translates("Mod")
def mod(node: Node, a: Value, b: Value) -> Value:
    if node.attribute("fmod") or not are_sizes(a, b):
        raise NoGraphForm
    return _on_sizes(operator.mod, a.dtype, a, b)


@translates("Max", "Min")
def extreme(node: Node, *operands: Value) -> Value:
    if len(operands) > 1 and are_sizes(*operands):
        return _on_sizes(max if node.kind == "Max" else min, operands[0].dtype, *operands)
    choose = maximum if node.kind == "Max" else minimum

    def keeping_nan(a: Tensor, b: Tensor) -> Tensor:
        return select(apply("not_equal", a, a), a, choose(a, b)) if a.dtype == FLOAT32 else choose(a, b)

    return reduce(keeping_nan, map(tensor, operands))


@translates("Sum", "Mean")
def total(node: Node, *operands: Value) -> Value:
    result = reduce(operator.add, map(real, operands))
    return result if node.kind == "Sum" else result / len(operands)


@translates(*_OF_FLOATS)
def of_floats(node: Node, x: Value) -> Value:
    return _OF_FLOATS[node.kind.removeprefix("com.microsoft.QLinear")](real(x))


@translates("Abs", "Neg", "Not")
def unary(node: Node, x: Value) -> Value:
    function: Any = {"Abs": abs, "Neg": operator.neg, "Not": operator.invert}[node.kind]
    if not isinstance(x, SizeArray):
        return function(tensor(x))
    return _on_sizes(partial(operator.eq, 0) if node.kind == "Not" else function, x.dtype, x)


@translates("Pow")
def power(_: Node, x: Value, exponent: Value) -> Value:
    if not isinstance(exponent, np.ndarray) or exponent.size != 1 or exponent.ndim > x.ndim:
        raise NoGraphForm
    if exponent.item() not in _POWERS:
        raise NoGraphForm
    return _POWERS[exponent.item()](real(x))


@translates("Where")
def where(_: Node, condition: Value, a: Value, b: Value) -> Value:
    if are_sizes(condition, a, b):
        return from_sizes(np.where(known(condition), entries(a), entries(b)), a.dtype)
    return select(tensor(condition), tensor(a), tensor(b))


def _casts_to_float32(node: Node, _x: Value, like: Value | None = None, *_: Any) -> bool:
    """A cast to the dtype that its input has gives that input. At load, only a constant shows its dtype."""
    if like is None:
        return node.attribute("to") == onnx.TensorProto.FLOAT
    return isinstance(like, np.ndarray) and like.dtype == FLOAT32


@translates("Cast", "CastLike", keeps_codes=_casts_to_float32)
def cast(node: Node, x: Value, like: Value | None = None) -> Value:
    if like is None and not isinstance(node.attribute("to"), int):
        raise NoGraphForm
    dtype = onnx.helper.tensor_dtype_to_np_dtype(node.attribute("to")) if like is None else like.dtype
    if dtype not in STORED:
        raise NoGraphForm
    if dtype == x.dtype:
        return x
    if isinstance(x, Sums) and dtype == FLOAT32:
        return replace(x, is_cast=True)
    if isinstance(x, SizeArray) and dtype in (INT32, INT64):
        return from_sizes(x.entries, dtype)
    return tensor(x).cast(dtype)


@translates("Relu")
def relu(node: Node, x: Value) -> Value:
    return clip_(node, x, np.zeros((), x.dtype))


@translates("Clip")
def clip_(node: Node, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if node.kind == "Clip" and node.opset < 11:
        fixed = node.attribute("min"), node.attribute("max")
        low, high = (None if bound is None else np.array(bound, x.dtype) for bound in fixed)
    if not all(bound is None or is_single(bound) for bound in (low, high)):
        raise NoGraphForm
    if isinstance(x, Scaled | Convolved):
        least = -np.inf if low is None else known(low).item()
        if clipped := x.clipped(least, np.inf if high is None else known(high).item()):
            return clipped
    y = tensor(x)
    if low is not None:
        y = maximum(build.reshape(tensor(low), ()), y)
    return y if high is None else minimum(build.reshape(tensor(high), ()), y)


@translates("LeakyRelu", "PRelu")
def leaky_relu(node: Node, x: Value, slope: Value | None = None) -> Value:
    if slope is not None and node.opset < 7:  # its slopes run along channels
        raise NoGraphForm
    y = real(x)
    return select(y < 0, y * (constant(node.attribute("alpha", 0.01), FLOAT32) if slope is None else real(slope)), y)


@translates("Elu")
def elu(node: Node, x: Value) -> Value:
    y = real(x)
    return select(y < 0, node.attribute("alpha", 1.0) * (functions.exp(y) - 1), y)


@translates("HardSigmoid")
def hard_sigmoid(node: Node, x: Value) -> Value:
    return clip(fma(real(x), node.attribute("alpha", 0.2), node.attribute("beta", 0.5)), 0, 1)


@translates("Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(node: Node, x: Value, bias: Value | None = None) -> Value:
    is_approximate = node.kind == "com.microsoft.FastGelu" or node.attribute("approximate") == "tanh"
    return (functions.gelu_tanh if is_approximate else functions.gelu)(biased(x, bias))


@translates("com.microsoft.QuickGelu")
def quick_gelu(node: Node, x: Value) -> Value:
    y = real(x)
    return y * functions.sigmoid(node.attribute("alpha", 1.702) * y)


def biased(x: Value, bias: Value | None) -> Tensor:
    """`x + bias`, in the stage of the layer that gives `x` if it can be."""
    if bias is None:
        return real(x)
    absorbed = _absorbed("Add", x, bias)
    return absorbed.tensor if absorbed else real(x) + real(bias)
