"""Which code runs a node in NumPy. Kinds that are not listed go to the evaluator as they are."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

import lowp
from lowp._graph.primitives import DTYPES
from lowp.onnx._node import Node
from lowp.onnx._numpy import blocks, conversions, windows
from lowp.onnx._numpy.evaluator import Operator, evaluated, standard_operator
from lowp.onnx._translate import translate
from lowp.onnx._translate.blocks import MATMUL_N_BITS
from lowp.onnx._translate.codes import DEQUANTIZERS, QUANTIZERS
from lowp.onnx._translate.values import NoGraphForm, known


def _softmax_family(node: Node) -> Operator:
    """Before opset 13 they work on all axes from `axis` on, taken as one."""
    if node.opset >= 13:
        return evaluated(node)
    along_last, axis = standard_operator(node, 13, axis=-1), node.attribute("axis", 1)
    return lambda x: [along_last(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])))[0].reshape(x.shape)]


def _batch_normalization(node: Node) -> Operator:
    """From opset 9 to 13 the evaluator mixes the batch's own statistics into an inference."""
    if any(node.outputs[1:]):
        return evaluated(node)
    epsilon, training_mode = node.attribute("epsilon", 1e-5), node.attribute("training_mode", 0)
    return standard_operator(node, 15, epsilon=epsilon, training_mode=training_mode)


def _unsqueeze(node: Node) -> Operator:
    """Before opset 13 the evaluator inserts the axes one by one, which is right only if they ascend."""
    fixed_axes = node.attribute("axes")
    return lambda x, axes=fixed_axes: [np.expand_dims(x, np.ravel(axes).tolist())]


def _flatten(node: Node) -> Operator:
    """The evaluator's fails on an empty batch."""
    axis = node.attribute("axis", 1)
    return lambda x: [x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))]


def _matmul_integer(_: Node) -> Operator:
    def run(a: np.ndarray, b: np.ndarray, *zero_points: Any) -> list[np.ndarray]:
        given = zip(("a_zero_point", "b_zero_point"), zero_points, strict=False)
        return [lowp.matmul(a, b, **{name: value for name, value in given if value is not None})]

    return run


def _with_scalars(*positions: int) -> Callable[[Node], Operator]:
    """onnxruntime takes a vector of one element for these inputs, where the evaluator needs a scalar."""

    def operator(node: Node) -> Operator:
        general = evaluated(node)
        return lambda *inputs: general(*(x.reshape(()) if i in positions else x for i, x in enumerate(inputs)))

    return operator


def _through_float32(node: Node) -> Operator:
    """float16 takes the graph's definition, as the evaluator's is slow, or lacks old opsets."""
    general = cache(partial(evaluated, node))

    def run(x: np.ndarray, *inputs: Any) -> Sequence[Any]:
        if x.dtype == np.float16:
            with suppress(NoGraphForm):
                outputs = translate(node, [x.astype(np.float32), *inputs])
                return [known(outputs[node.outputs[0]]).astype(x.dtype)]
        return general()(x, *inputs)

    return run


def _qlinear_matmul(node: Node) -> Operator:
    """Its scales may be narrower than float32."""

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        widened = [x.astype(np.float32) if index in (1, 4, 6) else x for index, x in enumerate(inputs)]
        if any(x.dtype not in DTYPES for x in widened):  # 8-bit floats
            return list(evaluated(node)(*inputs))
        return [known(translate(node, widened)[node.outputs[0]])]

    return run


_CORRECTED: dict[str, Callable[[Node], Operator]] = {
    MATMUL_N_BITS: blocks.MatMulNBits,
    **dict.fromkeys(DEQUANTIZERS, conversions.dequantize_linear),
    **dict.fromkeys(QUANTIZERS, conversions.quantize_linear),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _softmax_family),
    **dict.fromkeys(("AveragePool", "Erf", "GlobalAveragePool", "Resize", "Upsample"), _through_float32),
    "BatchNormalization": _batch_normalization,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "CumSum": _with_scalars(1),
    "Flatten": _flatten,
    "MatMulInteger": _matmul_integer,
    "MaxPool": windows.max_pool,
    "OneHot": _with_scalars(1),
    "QLinearMatMul": _qlinear_matmul,
    "Range": _with_scalars(0, 1, 2),
    "Scatter": lambda node: standard_operator(node, 11, "ScatterElements"),
    "Unsqueeze": _unsqueeze,
}


def numpy_operator(node: Node) -> Operator:
    return _CORRECTED.get(node.kind, evaluated)(node)
