"""Keeping images channels-last from one convolution to the next.

Each convolution and pool is translated with a transpose to NHWC before it and one back to NCHW after it. The one
after moves down past elementwise work and data movement, until it meets and cancels the next one before.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from lowp._graph import build, ops, reference
from lowp._graph.sizes import same
from lowp._graph.tensor import Tensor, labelled
from lowp.onnx._translate.movement import channels_first, channels_last, transpose_once

_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)
Item = TypeVar("Item")


def with_channels_last(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The same values, with fewer transposes on the way."""
    new: dict[Tensor, Tensor] = {}
    tensors = reference.ordered(outputs)
    if not any(map(_is_from_nhwc, tensors)):
        return list(outputs)
    for tensor in tensors:
        inputs = tuple(new[source] for source in tensor.inputs)
        rebuilt = tensor if inputs == tensor.inputs else replace(tensor, inputs=inputs)
        if any(map(_is_from_nhwc, inputs)):
            with labelled(*tensor.label):
                rebuilt = _before_its_transposes(rebuilt)
        new[tensor] = rebuilt
    return [new[tensor] for tensor in outputs]


def _is_from_nhwc(x: Tensor) -> bool:
    return isinstance(x.op, ops.Transpose) and x.op.axes == _TO_NCHW


def _reordered(per_axis: Sequence[Item]) -> tuple[Item, ...]:
    return tuple(per_axis[axis] for axis in _TO_NHWC)


def _before_its_transposes(x: Tensor) -> Tensor:
    op, inputs = x.op, x.inputs
    if isinstance(op, ops.Transpose):
        return transpose_once(inputs[0], op.axes)
    if x.ndim != 4:
        return x
    match op:
        case ops.Map() if any(_is_from_nhwc(source) and same(source.shape, x.shape) for source in inputs):
            inputs = tuple(map(_broadcastable_in_nhwc, inputs))
        case ops.Concatenate():
            op, inputs = ops.Concatenate(_TO_NCHW[op.axis]), tuple(map(channels_last, inputs))
        case ops.Gather() if inputs[1].ndim == 1:
            op, inputs = ops.Gather(_TO_NCHW[op.axis]), (channels_last(inputs[0]), inputs[1])
        case ops.Pad():
            op, inputs = ops.Pad(_reordered(op.widths), op.value), (channels_last(inputs[0]),)
        case ops.Slice():
            op, inputs = ops.Slice(_reordered(op.starts), _reordered(op.steps)), (channels_last(inputs[0]),)
        case ops.Reduce() if 1 not in op.axes or len(op.axes) == 1:  # so that a sum keeps its order
            op, inputs = ops.Reduce(op.kind, tuple(_TO_NCHW[axis] for axis in op.axes)), (channels_last(inputs[0]),)
        case _:
            return x
    return channels_first(replace(x, op=op, inputs=inputs, shape=_reordered(x.shape)))


def _broadcastable_in_nhwc(x: Tensor) -> Tensor:
    return channels_last(build.reshape(x, (*[1] * (4 - x.ndim), *x.shape))) if x.ndim else x
