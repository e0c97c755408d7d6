"""Pools, which run with channels last, and on codes where they can."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from lowp._graph import build, functions
from lowp._graph.primitives import FLOAT32, INT32, INT64
from lowp._graph.sizes import Shape, count
from lowp._graph.tensor import Tensor, constant
from lowp._spec.symbols import larger
from lowp.onnx._node import Node
from lowp.onnx._translate.codes import Dequantized, has_one_scale, quantized, split_inputs
from lowp.onnx._translate.movement import channels_first, channels_last
from lowp.onnx._translate.table import translates
from lowp.onnx._translate.values import Deferred, Encoding, Value, real, tensor
from lowp.onnx._windows import WindowAxis, plane, window_axes, with_ceil_mode

_MOST_PIXELS_IN_INT32 = 2**31 // 256


def _pool(kind: Literal["sum", "max"], x: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """Of a tensor with channels last. Other than two axes go one at a time."""
    if len(axes) == 2:
        return build.pool(kind, x, [axis.taps for axis in axes], **plane(axes))
    for index, axis in enumerate(axes, 1):
        outer, inner = x.shape[:index], x.shape[index + 1 :]
        lines = build.reshape(x, (count(outer), 1, x.shape[index], count(inner)))
        pooled = build.pool(kind, lines, (1, axis.taps), **plane([axis]))
        x = build.reshape(pooled, (*outer, pooled.shape[2], *inner))
    return x


def _geometry(node: Node, x: Value) -> tuple[list[int], list[WindowAxis], list[WindowAxis]]:
    """The spatial sizes, the node's axes, and those padded for its ceil mode."""
    sizes, kernel = list(x.shape[2:]), node.attribute("kernel_shape")
    axes = window_axes(node, sizes, kernel)
    reaching = [with_ceil_mode(node, axis, size) for axis, size in zip(axes, sizes, strict=True)]
    if any(axis.before + size + axis.after < axis.span for axis, size in zip(reaching, sizes, strict=True)):
        raise ValueError(f"kernel_shape {kernel} does not fit sizes of {sizes}; feed a larger input")
    return sizes, axes, reaching


def _pools_codes(node: Node, x: Any, *_: Any) -> bool:
    """Whether the larger of two codes behind `x` stands for the larger value. Only NumPy gives a pool's indices."""
    if not has_one_scale(x) or any(node.outputs[1:]):
        return False
    scale = x.encoding.scale.value
    return scale is not None and bool(scale > 0)


@translates("MaxPool", "GlobalMaxPool", keeps_codes=_pools_codes)
def max_pool(node: Node, x: Any) -> Value:
    if _pools_codes(node, x):
        return replace(x, codes=max_pool(node, x.codes))
    images = channels_last(tensor(x))
    if node.kind == "GlobalMaxPool":
        return channels_first(build.reduce("max", images, range(1, x.ndim - 1)))
    return channels_first(_pool("max", images, _geometry(node, x)[2]))


@translates("AveragePool")
def average_pool(node: Node, x: Value) -> Value:
    images = channels_last(real(x))
    sizes, axes, reaching = _geometry(node, x)
    ones, counted = build.broadcast(constant(1, FLOAT32), (1, *sizes, 1)), reaching
    if node.attribute("count_include_pad"):
        ones = build.pad(ones, [(0, 0), *((axis.before, axis.after) for axis in axes), (0, 0)], 1)
        counted = [
            axis._replace(before=0, after=larger(wide.after - axis.after, 0))
            for axis, wide in zip(axes, reaching, strict=True)
        ]
    return channels_first(_pool("sum", images, reaching) / _pool("sum", ones, counted))


def _global_mean(x: Tensor) -> Tensor:
    return channels_first(functions.mean(channels_last(x), range(1, x.ndim - 1)))


@dataclass(eq=False)
class MeanOfCodes(Deferred):
    """The mean of each image's channels, which onnxruntime takes from the exact sum of their codes."""

    x: Dequantized

    @property
    def shape(self) -> Shape:
        return (*self.x.shape[:2], *[1] * (self.x.ndim - 2))

    def build(self) -> Tensor:
        return _global_mean(self.x.tensor)

    def quantized(self, output: Encoding) -> Tensor:
        x, pixels = self.x, count(self.x.shape[2:])
        wide = INT32 if pixels < _MOST_PIXELS_IN_INT32 else INT64
        codes = channels_last(x.codes).cast(wide)
        zeros = functions.size_as_tensor(pixels, wide) * x.encoding.zero_point.cast(wide)
        sums = build.reduce("sum", codes, range(1, x.ndim - 1)) - zeros
        ratio = x.encoding.scale / (output.scale * functions.size_as_tensor(pixels, FLOAT32))
        return channels_first(output.round(sums.cast(FLOAT32) * ratio))


@translates("GlobalAveragePool")
def global_average_pool(_: Node, x: Any) -> Value:
    return MeanOfCodes(x) if has_one_scale(x) else _global_mean(real(x))


@translates("com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool")
def qlinear_pool(node: Node, *inputs: Any) -> Value:
    (x,), output = split_inputs(inputs)
    pool = global_average_pool if "Global" in node.kind else average_pool
    if not node.attribute("channels_last"):
        return quantized(pool(node, x), output)
    return channels_last(quantized(pool(node, replace(x, codes=channels_first(x.codes))), output))
