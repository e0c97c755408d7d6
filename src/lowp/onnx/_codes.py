"""Between real values and 8-bit codes, with one scale for the whole tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx

from lowp._spec.checks import EIGHT_BIT, limits
from lowp.onnx._evaluator import standard_operator
from lowp.onnx._node import Node, Operator, with_omitted

# The first opset whose QuantizeLinear and DequantizeLinear cover all earlier forms, and onnxruntime's own
# 4-bit and 16-bit ones. The evaluator has no DequantizeLinear at all below 19.
_GENERAL_OPSET = 21
_PAST_EVERY_CODE = 2**16  # steps from any zero point, for codes of up to 16 bits


class Coding(NamedTuple):
    """`real = (code - zero_point) * scale`, for codes of `dtype` from `low` to `high`."""

    scale: np.float32
    zero_point: int
    dtype: np.dtype
    low: int
    high: int

    @classmethod
    def of(cls, scale: np.ndarray, zero_point: np.ndarray | None, default_dtype: Any = np.uint8) -> Coding:
        if zero_point is None:
            zero_point = np.zeros((), default_dtype)
        if scale.size != 1 or zero_point.size != 1:
            raise ValueError(
                f"an activation's scale and zero point must be scalars, not of shapes {scale.shape} and "
                f"{zero_point.shape}; quantize activations per tensor"
            )
        return cls(np.float32(scale.item()), zero_point.item(), zero_point.dtype, *limits(zero_point.dtype))

    def clipped(self, low: np.ndarray | None, high: np.ndarray | None) -> Coding:
        """The coding that gives the same codes as Clip(low, high) followed by this one."""
        most = self.high if high is None else self.quantize(high).item()
        least = self.low if low is None else self.quantize(low).item()
        return self._replace(low=min(least, most), high=most)

    def dequantize(self, codes: np.ndarray) -> np.ndarray:
        return np.subtract(codes, self.zero_point, dtype=np.float32) * self.scale

    def quantize(self, real: np.ndarray) -> np.ndarray:
        return self.round(real / self.scale)

    def round(self, steps: np.ndarray) -> np.ndarray:
        """The codes nearest to `steps`, which are real values already divided by the scale."""
        return self.saturate(np.rint(steps) + np.float32(self.zero_point))

    def saturate(self, codes: np.ndarray) -> np.ndarray:
        return np.asarray(np.clip(codes, self.low, self.high), self.dtype)


def dequantize_linear(node: Node) -> Operator:
    return standard_operator(node, _GENERAL_OPSET)


def quantize_linear(node: Node) -> Operator:
    axis, block_size = node.attribute("axis", 1), node.attribute("block_size", 0)
    precision = node.attribute("precision")
    default_dtype = output_dtype(node)
    general = without_precision = standard_operator(node, _GENERAL_OPSET)
    if precision:
        without_precision = standard_operator(
            node, _GENERAL_OPSET, axis=axis, block_size=block_size, output_dtype=node.attribute("output_dtype", 0)
        )

    def run(*inputs: Any) -> np.ndarray:
        x, scale, zero_point = with_omitted(inputs, 3)
        dtype = default_dtype if zero_point is None else zero_point.dtype
        if precision:
            x, scale = (values.astype(onnx.helper.tensor_dtype_to_np_dtype(precision)) for values in (x, scale))
        if x.dtype == scale.dtype == np.float32 and scale.size == 1 and dtype in EIGHT_BIT:
            return Coding.of(scale, zero_point, dtype).quantize(x)
        if "int" not in dtype.name:
            return general(*inputs)
        # The evaluator casts to int32 before it saturates, which spoils large values such as attention masks.
        steps = np.rint(x / _for_each_value(scale, x.shape, axis, block_size)).astype(np.float32)
        steps = np.asarray(np.clip(steps, -_PAST_EVERY_CODE, _PAST_EVERY_CODE))
        return without_precision(steps, np.ones_like(scale, np.float32), *inputs[2:])

    return run


def _for_each_value(scale: np.ndarray, shape: tuple[int, ...], axis: int, block_size: int) -> np.ndarray:
    """A per-tensor, per-axis or per-block scale, in a form that broadcasts to `shape`."""
    if scale.size == 1:
        return scale.reshape(())
    if block_size:
        return scale.take(np.arange(shape[axis]) // block_size, axis)
    return np.moveaxis(scale.reshape(-1, *[1] * (len(shape) - 1)), 0, axis)


def output_dtype(quantize: Node) -> np.dtype:
    """What a QuantizeLinear node gives when it has no zero point."""
    return onnx.helper.tensor_dtype_to_np_dtype(quantize.attribute("output_dtype") or onnx.TensorProto.UINT8)
