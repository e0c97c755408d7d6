"""Keeping images channels-last from one convolution to the next.

Each convolution and pool is translated with a transpose to NHWC before it and one back to NCHW after it. The one
after moves down past elementwise work and data movement, until it meets and cancels the next one before.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from lowp._graph import build, ops, reference
from lowp._graph.operators.float_convolution import FloatConvolution
from lowp._graph.sizes import same
from lowp._graph.tensor import Tensor, labelled
from lowp.onnx._translate.movement import channels_first, channels_last, transpose_once

# By rank. Sequences, which have three axes, are treated as images only if something convolves.
_TO_NCHW = {3: (0, 2, 1), 4: (0, 3, 1, 2)}
Item = TypeVar("Item")


def with_channels_last(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The same values, with fewer transposes on the way."""
    new: dict[Tensor, Tensor] = {}
    tensors = reference.ordered(outputs)
    convolves = any(isinstance(x.op, ops.Convolution | FloatConvolution) for x in tensors)
    if not convolves and not any(_is_from_nhwc(x) and x.ndim == 4 for x in tensors):
        return list(outputs)
    for tensor in tensors:
        inputs = tuple(new[source] for source in tensor.inputs)
        rebuilt = tensor if inputs == tensor.inputs else replace(tensor, inputs=inputs)
        if any(_is_from_nhwc(x) and (convolves or x.ndim == 4) for x in inputs):
            with labelled(*tensor.label):
                rebuilt = _before_its_transposes(rebuilt)
        new[tensor] = rebuilt
    return [new[tensor] for tensor in outputs]


def _is_from_nhwc(x: Tensor) -> bool:
    return isinstance(x.op, ops.Transpose) and x.op.axes == _TO_NCHW.get(x.ndim)


def _reordered(per_axis: Sequence[Item]) -> tuple[Item, ...]:
    return per_axis[0], *per_axis[2:], per_axis[1]


def _before_its_transposes(x: Tensor) -> Tensor:
    op, inputs = x.op, x.inputs
    if isinstance(op, ops.Transpose):
        return transpose_once(inputs[0], op.axes)
    if x.ndim not in _TO_NCHW:
        return x
    new_axes = _TO_NCHW[x.ndim]
    match op:
        case ops.Map() if any(_is_from_nhwc(source) and same(source.shape, x.shape) for source in inputs):
            inputs = tuple(_broadcastable_in_nhwc(source, x.ndim) for source in inputs)
        case ops.Concatenate():
            op, inputs = ops.Concatenate(new_axes[op.axis]), tuple(map(channels_last, inputs))
        case ops.Gather() if inputs[1].ndim == 1:
            op, inputs = ops.Gather(new_axes[op.axis]), (channels_last(inputs[0]), inputs[1])
        case ops.Pad():
            op, inputs = ops.Pad(_reordered(op.widths), op.value), (channels_last(inputs[0]),)
        case ops.Slice():
            op = ops.Slice(_reordered(op.starts), _reordered(op.steps))
            inputs = (channels_last(inputs[0]),)
        case ops.Reduce() if 1 not in op.axes or len(op.axes) == 1:  # so that a sum keeps its order
            op = ops.Reduce(op.kind, tuple(new_axes[axis] for axis in op.axes))
            inputs = (channels_last(inputs[0]),)
        case _:
            return x
    return channels_first(replace(x, op=op, inputs=inputs, shape=_reordered(x.shape)))


def _broadcastable_in_nhwc(x: Tensor, rank: int) -> Tensor:
    return channels_last(build.reshape(x, (*[1] * (rank - x.ndim), *x.shape))) if x.ndim else x
