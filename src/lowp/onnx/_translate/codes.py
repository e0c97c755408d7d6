"""Between real values and codes, and onnxruntime's elementwise operators on codes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from lowp._graph import build, functions
from lowp._graph.primitives import FLOAT32, INT16
from lowp._graph.sizes import Shape, broadcast_shapes, count
from lowp._graph.tensor import Tensor, fma, labelled
from lowp._spec.checks import EIGHT_BIT
from lowp.onnx._node import Node
from lowp.onnx._translate.blocks import blocked
from lowp.onnx._translate.table import TRANSLATORS, translates
from lowp.onnx._translate.values import Deferred, Encoding, Light, NoGraphForm, Value, known, real, shared, tensor

QUANTIZERS = ("QuantizeLinear", "com.microsoft.QuantizeLinear")
DEQUANTIZERS = ("DequantizeLinear", "com.microsoft.DequantizeLinear")


@dataclass(eq=False)
class Dequantized(Light):
    """The real values that codes stand for."""

    codes: Tensor
    encoding: Encoding

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    def build(self) -> Tensor:
        return functions.real_values(self.codes, self.encoding.scale, self.encoding.zero_point)

    def quantized(self, output: Encoding) -> Tensor:
        return self.codes if self.encoding.is_same(output) else super().quantized(output)


def has_one_scale(x: Value) -> bool:
    """Whether `x` comes from 8-bit codes that are quantized per tensor."""
    return isinstance(x, Dequantized) and x.encoding.axis is None and x.codes.dtype in EIGHT_BIT


def is_single(value: Value) -> bool:
    return bool(count(value.shape) == 1)


def per_tensor(scale: Value, zero_point: Value | None, default_dtype: Any = np.uint8) -> Encoding:
    if zero_point is None:
        zero_point = np.zeros((), default_dtype)
    if not (is_single(scale) and is_single(zero_point)):
        raise ValueError(
            f"an activation's scale and zero point must be scalars, not of shapes {scale.shape} and "
            f"{zero_point.shape}; quantize activations per tensor"
        )
    return Encoding(build.reshape(real(scale), ()), build.reshape(tensor(zero_point), ()))


def along_axis(scale: np.ndarray, zero_point: np.ndarray, axis: int, rank: int) -> Encoding:
    shape = (-1, *[1] * (rank - 1 - axis))
    zero_points = np.broadcast_to(zero_point.ravel(), scale.size)
    return Encoding(tensor(scale.reshape(shape)), tensor(zero_points.reshape(shape)), axis)


def has_encoding(node: Node, scale_dtype: np.dtype) -> bool:
    """Whether an `Encoding` says all that a quantizer or a dequantizer does."""
    return scale_dtype == FLOAT32 and is_in_float32(node) and not node.attribute("block_size")


def _encoding(node: Node, x: Value, scale: Value, zero_point: Value | None, dtype: np.dtype) -> Encoding:
    if not has_encoding(node, scale.dtype):
        raise NoGraphForm
    if is_single(scale):
        return per_tensor(scale, zero_point, dtype)
    axis = build.check_axis(node.attribute("axis", 1), x.ndim)
    if scale.shape != (x.shape[axis],):
        raise ValueError(f"the scale must have shape () or ({x.shape[axis]},) for axis {axis}, not {scale.shape}")
    zero_points = np.zeros((), dtype) if zero_point is None else known(zero_point)
    return along_axis(known(scale), zero_points, axis, x.ndim)


def default_code_dtype(quantizer: Node) -> np.dtype:
    """What a QuantizeLinear node gives when it has no zero point."""
    return onnx.helper.tensor_dtype_to_np_dtype(quantizer.attribute("output_dtype") or onnx.TensorProto.UINT8)


def is_in_float32(node: Node) -> bool:
    """Whether a conversion leaves its precision at the default."""
    return node.attribute("precision" if node.kind in QUANTIZERS else "output_dtype", 0) in (0, onnx.TensorProto.FLOAT)


def quantized(x: Value, output: Encoding) -> Tensor:
    return x.quantized(output) if isinstance(x, Deferred) else output.quantize(real(x))


@translates(*QUANTIZERS)
def quantize_linear(node: Node, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    dtype = default_code_dtype(node) if zero_point is None else zero_point.dtype
    if x.dtype != FLOAT32 or dtype not in (*EIGHT_BIT, INT16):
        raise NoGraphForm
    output = _encoding(node, x, scale, zero_point, dtype)
    if output.axis is not None or dtype not in EIGHT_BIT:
        return output.quantize(tensor(x))
    with labelled(*(x.label if isinstance(x, Deferred) else ()), node.source):
        return quantized(x, output)


@translates(*DEQUANTIZERS)
def dequantize_linear(node: Node, codes: Value, scale: Value, zero_point: Value | None = None) -> Value:
    if node.attribute("block_size") and is_in_float32(node):
        return blocked(node, codes, scale, zero_point)
    return Dequantized(tensor(codes), _encoding(node, codes, scale, zero_point, codes.dtype))


@translates("DynamicQuantizeLinear")
def dynamic_quantize_linear(_: Node, x: Value) -> tuple[Tensor, Tensor, Tensor]:
    return shared(functions.dynamic_quantize, real(x))


@dataclass(eq=False)
class SumOfCodes(Deferred):
    """onnxruntime adds on codes, and a convolution after it sees its bits only if both round alike."""

    a: Dequantized
    b: Dequantized

    @property
    def shape(self) -> Shape:
        return broadcast_shapes(self.a.shape, self.b.shape)

    def build(self) -> Tensor:
        return self.a.tensor + self.b.tensor

    def quantized(self, output: Encoding) -> Tensor:
        """The arithmetic of onnxruntime's AVX2 kernel."""
        a, b = self.a.encoding, self.b.encoding
        a_ratio, b_ratio = a.scale / output.scale, b.scale / output.scale
        zero_points = fma(a.zero_point.cast(FLOAT32), a_ratio, b_ratio * b.zero_point.cast(FLOAT32))
        offset = output.zero_point.cast(FLOAT32) - zero_points
        total = fma(self.a.codes.cast(FLOAT32), a_ratio, fma(self.b.codes.cast(FLOAT32), b_ratio, offset))
        return functions.round_to_codes(total, 0, output.dtype)


def operands(triples: tuple[Any, ...]) -> list[Dequantized]:
    """From the codes, scale and zero point of each in turn."""
    grouped = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    return [Dequantized(tensor(x), per_tensor(scale, zero_point, x.dtype)) for x, scale, zero_point in grouped]


def split_inputs(inputs: tuple[Any, ...]) -> tuple[list[Dequantized], Encoding]:
    """The operands of a QLinear operator, and the encoding of its result, whose zero point may be left off."""
    end = (len(inputs) - 1) // 3 * 3
    scale, zero_point, *_ = *inputs[end:], None
    return operands(inputs[:end]), per_tensor(scale, zero_point, inputs[0].dtype)


def _float_form(node: Node, *inputs: Value) -> Value:
    return TRANSLATORS[node.proto.op_type.removeprefix("QLinear")](node, *inputs)


@translates(*(f"com.microsoft.QLinear{name}" for name in ("Add", "LeakyRelu", "Mul", "Sigmoid")))
def qlinear(node: Node, *inputs: Any) -> Value:
    reals, output = split_inputs(inputs)
    return quantized(_float_form(node, *reals), output)


@translates("com.microsoft.QLinearWhere")
def qlinear_where(node: Node, condition: Value, *inputs: Any) -> Value:
    reals, output = split_inputs(inputs)
    return quantized(_float_form(node, condition, *reals), output)


@translates("com.microsoft.QLinearConcat")
def qlinear_concat(node: Node, scale: Value, zero_point: Value, *inputs: Any) -> Value:
    return quantized(_float_form(node, *operands(inputs)), per_tensor(scale, zero_point))
