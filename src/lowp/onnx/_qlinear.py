"""onnxruntime's operators on 8-bit codes, other than products. They run in NumPy.

Each takes its operands as (codes, scale, zero point), then the result's scale and zero point.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from lowp.onnx._codes import Coding
from lowp.onnx._floats import over_trailing_axes
from lowp.onnx._node import Node, Operator, with_omitted
from lowp.onnx._remember import remember_last
from lowp.onnx._windows import average_pool as float_average_pool


def _dequantized(operands: Sequence[Any]) -> list[np.ndarray]:
    triples = zip(operands[::3], operands[1::3], operands[2::3], strict=True)
    return [Coding.of(scale, zero_point, codes.dtype).dequantize(codes) for codes, scale, zero_point in triples]


def _split(inputs: Sequence[Any]) -> tuple[Sequence[Any], Coding]:
    """The operands, and the coding of the result, whose zero point may be left off."""
    end = (len(inputs) - 1) // 3 * 3
    scale, zero_point = with_omitted(inputs[end:], 2)
    return inputs[:end], Coding.of(scale, zero_point, inputs[0].dtype)


def _through_floats(function: Operator) -> Operator:
    def run(*inputs: Any) -> np.ndarray:
        operands, output = _split(inputs)
        return output.quantize(function(*_dequantized(operands)))

    return run


def _in_either_layout(node: Node, channels_first: Operator) -> Operator:
    if not node.attribute("channels_last"):
        return channels_first
    return lambda x, *codings: np.moveaxis(channels_first(np.moveaxis(x, -1, 1), *codings), 1, -1)


def add(_: Node) -> Operator:
    """Looks each pair of codes up in a table of all 65,536 sums."""
    sums = remember_last(_all_sums)

    def run(*inputs: Any) -> np.ndarray:
        (a, a_scale, a_zero_point, b, b_scale, b_zero_point), output = _split(inputs)
        table = sums(Coding.of(a_scale, a_zero_point, a.dtype), Coding.of(b_scale, b_zero_point, b.dtype), output)
        pairs = np.asarray(np.left_shift(a.view(np.uint8), 8, dtype=np.uint16) | b.view(np.uint8))
        # Going through memory in order keeps the channels-last layout of lowp's convolutions.
        order = np.argsort(pairs.strides, kind="stable")[::-1]
        return np.asarray(table.take(pairs.transpose(order))).transpose(np.argsort(order))

    return run


def _all_sums(a: Coding, b: Coding, output: Coding) -> np.ndarray:
    """The arithmetic of onnxruntime's AVX2 kernel, indexed by the bytes of the two codes."""
    every_byte = np.arange(256, dtype=np.uint8)
    a_ratio, b_ratio = a.scale / output.scale, b.scale / output.scale
    offset = np.float32(output.zero_point) - _fused(a.zero_point, a_ratio, b_ratio * np.float32(b.zero_point))
    sums = _fused(every_byte.view(a.dtype)[:, None], a_ratio, _fused(every_byte.view(b.dtype), b_ratio, offset))
    return output.saturate(np.rint(sums))


def _fused(codes: Any, factor: np.float32, addend: Any) -> np.ndarray:
    """A float32 multiply-add whose product is not rounded."""
    return (np.asarray(codes, np.float64) * np.float64(factor) + np.asarray(addend, np.float64)).astype(np.float32)


def global_average_pool(node: Node) -> Operator:
    def run(*inputs: Any) -> np.ndarray:
        (x, scale, zero_point), output = _split(inputs)
        coding, pixels = Coding.of(scale, zero_point, x.dtype), math.prod(x.shape[2:])
        sums = x.sum(tuple(range(2, x.ndim)), np.int64, keepdims=True) - pixels * coding.zero_point
        return output.round(sums.astype(np.float32) * (coding.scale / (output.scale * np.float32(pixels))))

    return _in_either_layout(node, run)


def average_pool(node: Node) -> Operator:
    return _in_either_layout(node, _through_floats(float_average_pool(node)))


def multiply(_: Node) -> Operator:
    return _through_floats(np.multiply)


def sigmoid(_: Node) -> Operator:
    return _through_floats(lambda x: 1 / (1 + np.exp(-x)))


def leaky_relu(node: Node) -> Operator:
    alpha = np.float32(node.attribute("alpha", 0.01))
    return _through_floats(lambda x: np.where(x < 0, x * alpha, x))


def softmax(node: Node) -> Operator:
    axis = node.attribute("axis", -1)
    if node.attribute("opset") < 13:
        return _through_floats(over_trailing_axes(partial(_softmax, axis=-1), axis))
    return _through_floats(partial(_softmax, axis=axis))


def _softmax(x: np.ndarray, axis: int) -> np.ndarray:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def where(_: Node) -> Operator:
    def run(condition: np.ndarray, *inputs: Any) -> np.ndarray:
        operands, output = _split(inputs)
        x, y = _dequantized(operands)
        return output.quantize(np.where(condition, x, y))

    return run


def concat(node: Node) -> Operator:
    """Here the result's scale and zero point come first."""
    axis = node.attribute("axis")
    join = _through_floats(lambda *parts: np.concatenate(parts, axis))
    return lambda scale, zero_point, *operands: join(*operands, scale, zero_point)
