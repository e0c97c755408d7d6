"""QuantizeLinear and DequantizeLinear for the dtypes and blocked scales that lowp's graph lacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from lowp.onnx._node import Node
from lowp.onnx._numpy.evaluator import Operator, standard_operator
from lowp.onnx._translate.codes import default_code_dtype

# The first opset whose QuantizeLinear and DequantizeLinear cover all earlier forms, and onnxruntime's own
# 4-bit and 16-bit ones. The evaluator has no DequantizeLinear at all below 19.
_GENERAL_OPSET = 21
_PAST_EVERY_CODE = 2**16  # steps from any zero point, for codes of up to 16 bits


def dequantize_linear(node: Node) -> Operator:
    return standard_operator(node, _GENERAL_OPSET)


def quantize_linear(node: Node) -> Operator:
    axis, block_size = node.attribute("axis", 1), node.attribute("block_size", 0)
    precision = node.attribute("precision")
    general = without_precision = standard_operator(node, _GENERAL_OPSET)
    if precision:
        without_precision = standard_operator(
            node, _GENERAL_OPSET, axis=axis, block_size=block_size, output_dtype=node.attribute("output_dtype", 0)
        )

    def run(x: np.ndarray, scale: np.ndarray, zero_point: np.ndarray | None = None) -> Sequence[Any]:
        dtype = default_code_dtype(node) if zero_point is None else zero_point.dtype
        if "int" not in dtype.name:
            return general(x, scale, zero_point)
        if precision:
            x, scale = (values.astype(onnx.helper.tensor_dtype_to_np_dtype(precision)) for values in (x, scale))
        # The evaluator casts to int32 before it saturates, which spoils large values such as attention masks.
        steps = np.rint(x / _for_each_value(scale, x.shape, axis, block_size)).astype(np.float32)
        steps = np.asarray(np.clip(steps, -_PAST_EVERY_CODE, _PAST_EVERY_CODE))
        return without_precision(steps, np.ones_like(scale, np.float32), zero_point)

    return run


def _for_each_value(scale: np.ndarray, shape: tuple[int, ...], axis: int, block_size: int) -> np.ndarray:
    """A per-tensor, per-axis or per-block scale, in a form that broadcasts to `shape`."""
    if scale.size == 1:
        return scale.reshape(())
    if block_size:
        return scale.take(np.arange(shape[axis]) // block_size, axis)
    return np.moveaxis(scale.reshape(-1, *[1] * (len(shape) - 1)), 0, axis)
