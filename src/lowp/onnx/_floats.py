"""Standard operators that the evaluator gets wrong, or runs too slowly for a real model."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lowp.onnx._evaluator import standard_operator
from lowp.onnx._node import Node, Operator

_ERF_STEPS_PER_UNIT = 256
_ERF_LIMIT = 4  # from here on, erf is 1 in float32
_ERF_GRID = np.arange(_ERF_LIMIT * _ERF_STEPS_PER_UNIT + 1) / _ERF_STEPS_PER_UNIT
_ERF_VALUES = np.array([math.erf(x) for x in _ERF_GRID])
_ERF_SLOPES = 2 / math.sqrt(math.pi) * np.exp(-(_ERF_GRID**2))


def erf(node: Node) -> Operator:
    """A cubic Taylor step from the nearest grid point. The evaluator makes a Python call for each element."""
    general = standard_operator(node, 13)

    def run(x: np.ndarray) -> np.ndarray:
        if x.dtype != np.float32:
            return general(x)
        size = np.minimum(np.abs(x), np.float32(_ERF_LIMIT))
        nearest = np.rint(size * _ERF_STEPS_PER_UNIT)
        point, index = nearest / _ERF_STEPS_PER_UNIT, nearest.astype(np.intp)
        step = size - point
        rise = step * (1 - step * (point - step * (2 * point * point - 1) / 3))
        # NaN gives a wild index, which is clipped; the result is NaN through `rise`.
        value = _ERF_VALUES.take(index, mode="clip") + _ERF_SLOPES.take(index, mode="clip") * rise
        return np.asarray(np.copysign(value, x), np.float32)

    return run


def softmax_family(node: Node) -> Operator:
    """Softmax, LogSoftmax and Hardmax. Before opset 13 they work on all axes from `axis` on, taken as one."""
    if node.opsets[""] >= 13:
        return standard_operator(node, 13)
    return over_trailing_axes(standard_operator(node, 13, axis=-1), node.attribute("axis", 1))


def over_trailing_axes(along_last_axis: Operator, axis: int) -> Operator:
    return lambda x: along_last_axis(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)


def batch_normalization(node: Node) -> Operator:
    """From opset 9 to 13 the evaluator mixes the batch's own statistics into an inference."""
    epsilon, training_mode = node.attribute("epsilon", 1e-5), node.attribute("training_mode", 0)
    return standard_operator(node, 15, epsilon=epsilon, training_mode=training_mode)


def conv_transpose(node: Node) -> Operator:
    """One group at a time, as the evaluator gives a group the wrong weights and biases."""
    groups = node.attribute("group", 1)
    names = ("auto_pad", "dilations", "output_padding", "output_shape", "pads", "strides")
    one_group = standard_operator(node, 11, group=1, **{name: node.attribute(name) for name in names})

    def run(x: np.ndarray, *parameters: Any) -> np.ndarray:
        parts = ([None] * groups if p is None else np.split(p, groups) for p in parameters)
        return np.concatenate(list(map(one_group, np.split(x, groups, axis=1), *parts)), axis=1)

    return run


def unsqueeze(node: Node) -> Operator:
    """Before opset 13 the evaluator inserts the axes one by one, which is right only if they ascend."""
    fixed_axes = node.attribute("axes")
    return lambda x, axes=fixed_axes: np.expand_dims(x, np.ravel(axes).tolist())
