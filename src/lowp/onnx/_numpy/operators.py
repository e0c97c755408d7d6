"""Which code runs a node in NumPy. Kinds that are not listed go to the evaluator as they are."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import lowp
from lowp._graph.primitives import DTYPES
from lowp.onnx._node import Node
from lowp.onnx._numpy import conversions, movement, sampling, windows
from lowp.onnx._numpy.evaluator import Operator, evaluated, standard_operator
from lowp.onnx._translate.codes import DEQUANTIZERS, QUANTIZERS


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
    epsilon = node.attribute("epsilon", 1e-5)
    training_mode = node.attribute("training_mode", 0)
    return standard_operator(node, 15, epsilon=epsilon, training_mode=training_mode)


def _roi_align(node: Node) -> Operator:
    """The evaluator has only opset 16's, which by default moves every box by half a pixel."""
    if node.opset >= 16:
        return evaluated(node)
    return standard_operator(node, 16, **node.attributes, coordinate_transformation_mode="output_half_pixel")


def _stft(node: Node) -> Operator:
    """torch leaves off a real signal's last axis, and gives the sizes as vectors. onnxruntime takes both."""
    general = evaluated(node)

    def run(signal: np.ndarray, step: np.ndarray, window: Any = None, length: Any = None) -> Sequence[Any]:
        sizes = [size if size is None else size.reshape(()) for size in (step, length)]
        return general(signal[..., None] if signal.ndim == 2 else signal, sizes[0], window, sizes[1])

    return run


def _identity(_: Node) -> Operator:
    """An optional is its element, or None, as in onnxruntime. The evaluator wraps it, and never unwraps it."""
    return lambda element=None: [element]


def _top_k(node: Node) -> Operator:
    """The evaluator refuses k=0, which a detector asks for when it has found nothing."""
    general, axis = evaluated(node), node.attribute("axis", -1)

    def run(x: np.ndarray, *k: np.ndarray) -> Sequence[Any]:
        if not k or k[0].any():
            return general(x, *k)
        nothing = x.take(np.empty(0, np.intp), axis)
        return [nothing, np.empty(nothing.shape, np.int64)]

    return run


def _matmul_integer(_: Node) -> Operator:
    def run(a: np.ndarray, b: np.ndarray, *zero_points: Any) -> list[np.ndarray]:
        given = zip(("a_zero_point", "b_zero_point"), zero_points, strict=False)
        return [lowp.matmul(a, b, **{name: value for name, value in given if value is not None})]

    return run


def _with_scalars(node: Node, *positions: int) -> Operator:
    """onnxruntime takes a vector of one element for these inputs, where the evaluator needs a scalar."""
    general = evaluated(node)
    return lambda *inputs: general(*(x.reshape(()) if i in positions else x for i, x in enumerate(inputs)))


def _with_float32_sums(general: Operator) -> Operator:
    """The evaluator sums float16 in float16, which loses the later terms of a long sum."""

    def run(x: np.ndarray, *inputs: Any) -> Sequence[Any]:
        if x.dtype != np.float16:
            return general(x, *inputs)
        return [y.astype(x.dtype) for y in general(x.astype(np.float32), *inputs)]

    return run


def _qlinear_matmul(node: Node) -> Operator:
    """Its scales may be narrower than float32."""

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        widened = [x.astype(np.float32) if index in (1, 4, 6) else x for index, x in enumerate(inputs)]
        if any(x.dtype not in DTYPES for x in widened):  # 8-bit floats
            return list(evaluated(node)(*inputs))
        return movement.by_the_graph(node, widened)

    return run


_CORRECTED: dict[str, Callable[[Node], Operator]] = {
    **dict.fromkeys(DEQUANTIZERS, conversions.dequantize_linear),
    **dict.fromkeys(QUANTIZERS, conversions.quantize_linear),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _softmax_family),
    **dict.fromkeys(movement.MOVES, movement.moved),
    "BatchNormalization": _batch_normalization,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "CumSum": lambda node: _with_float32_sums(_with_scalars(node, 1)),
    "GridSample": sampling.grid_sample,
    "Identity": _identity,
    "MatMulInteger": _matmul_integer,
    "MaxPool": windows.max_pool,
    "NonZero": lambda _: lambda x: [np.array(np.atleast_1d(x).nonzero(), np.int64)],
    "OneHot": lambda node: _with_scalars(node, 1),
    "Optional": _identity,
    "Pad": movement.padded,
    "QLinearMatMul": _qlinear_matmul,
    "Range": lambda node: _with_scalars(node, 0, 1, 2),
    "ReduceLogSum": lambda node: _with_float32_sums(evaluated(node)),
    "RoiAlign": _roi_align,
    "Scatter": lambda node: standard_operator(node, 11, "ScatterElements"),
    "STFT": _stft,
    "TopK": _top_k,
}


def numpy_operator(node: Node) -> Operator:
    return _CORRECTED.get(node.kind, evaluated)(node)
