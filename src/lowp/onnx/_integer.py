"""The operators that multiply integers: ONNX's four, and onnxruntime's QGemm."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowp.onnx._codes import Coding
from lowp.onnx._epilogue import Epilogue, plan_epilogue, sum_scale
from lowp.onnx._layers import layer_for
from lowp.onnx._node import Node, Operator, with_omitted
from lowp.onnx._remember import remember_last


def integer_layer(node: Node) -> Operator:
    """MatMulInteger and ConvInteger."""
    layer = layer_for(node)

    def run(x: np.ndarray, w: np.ndarray, x_zero_point: Any = None, w_zero_point: Any = None) -> np.ndarray:
        return layer(x, x_zero_point, w, w_zero_point, Epilogue())

    return run


def qlinear_layer(node: Node) -> Operator:
    """QLinearMatMul and QLinearConv."""
    layer = layer_for(node)
    alpha = node.attribute("alpha", 1.0)

    @remember_last
    def epilogue(x_scale: Any, w_scale: Any, y_scale: Any, y_zero_point: Any, bias: Any = None) -> Epilogue:
        output = None if y_scale is None else Coding.of(y_scale, y_zero_point)
        return plan_epilogue(sum_scale(x_scale, w_scale, alpha), bias, output)

    def run(*inputs: Any) -> np.ndarray:
        x, x_scale, x_zero_point, w, w_scale, w_zero_point, *result = inputs
        return layer(x, x_zero_point, w, w_zero_point, epilogue(x_scale, w_scale, *result))

    return run


def qgemm(node: Node) -> Operator:
    """QLinearMatMul with Gemm's attributes, a bias that comes earlier, and float32 results if there is no y_scale."""
    product = qlinear_layer(node)

    def run(*inputs: Any) -> np.ndarray:
        bias, y_scale, y_zero_point = with_omitted(inputs[6:], 3)
        return product(*inputs[:6], y_scale, y_zero_point, bias)

    return run
