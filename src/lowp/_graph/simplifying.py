"""Rewrites of one convolution or pool into an equal one that is nearer to what its native operator does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lowp._graph import ops, reference
from lowp._graph.operators.float_convolution import FloatConvolution
from lowp._graph.primitives import FLOAT32, INT8, INT16, INT32, INT64, UINT8
from lowp._graph.sizes import Size, is_zero, same
from lowp._graph.tensor import Tensor, constant, labelled, select
from lowp._spec.stages import Accumulator, Dequantize

_Windowed = ops.Convolution | FloatConvolution | ops.Pool
_PIXEL_AXES = (1, 2)  # of NHWC images


def simplified(tensor: Tensor) -> Tensor:
    """The tensor after the first rewrite that applies to it, or else `tensor` itself."""
    op = tensor.op
    if not isinstance(op, _Windowed):
        return tensor
    unpadded = _without_pad(tensor, op)
    if unpadded is not tensor or isinstance(op, FloatConvolution):
        return unpadded
    if isinstance(op, ops.Pool):
        return _without_widening(tensor, op)
    with labelled(*tensor.label):
        return _without_late_terms(tensor, op)


def uncoded(x: Tensor) -> Tensor:
    """The tensor before any reshapes that change only its coding."""
    while isinstance(x.op, ops.Reshape) and same(x.shape, x.inputs[0].shape):
        x = x.inputs[0]
    return x


class Unpadded(NamedTuple):
    images: Tensor
    padding: list[tuple[Size, Size]]  # the window's, before and after each pixel axis


def pad_in_window(
    x: Tensor, filler: Any, pixel_axes: Sequence[int], padding: Sequence[tuple[Size, Size]]
) -> Unpadded | None:
    """Moves a Pad that gives `x` into the `padding` of a window that reads `x`, if that is the same.

    `filler` is the value that the window's padding stands for, or None if there is no such constant.
    """
    pad = x.op
    if not isinstance(pad, ops.Pad) or filler is None or pad.value != filler:
        return None
    if not all(is_zero(width) for axis in range(x.ndim) if axis not in pixel_axes for width in pad.widths[axis]):
        return None
    pairs = zip(padding, (pad.widths[axis] for axis in pixel_axes), strict=True)
    return Unpadded(x.inputs[0], [(own[0] + more[0], own[1] + more[1]) for own, more in pairs])


def _filler(tensor: Tensor, op: _Windowed) -> Any:
    """The value that adds nothing to the operator's result, or None if no constant does."""
    if isinstance(op, ops.Convolution):
        return tensor.inputs[2].value  # the zero point
    if isinstance(op, ops.Pool):
        dtype = tensor.inputs[0].dtype
        return None if dtype == FLOAT32 else reference.neutral(op.kind, dtype)
    return 0


def _without_pad(tensor: Tensor, op: _Windowed) -> Tensor:
    if op.window.padding is None:
        return tensor
    padded = uncoded(tensor.inputs[0])
    unpadded = pad_in_window(padded, _filler(tensor, op), _PIXEL_AXES, op.window.padding)
    if unpadded is None:
        return tensor
    down, across = unpadded.padding
    widened = replace(op, window=op.window._replace(padding=(down, across)))
    label = tuple(dict.fromkeys(padded.label + tensor.label))
    return replace(tensor, op=widened, inputs=(unpadded.images, *tensor.inputs[1:]), label=label)


def _without_widening(tensor: Tensor, op: ops.Pool) -> Tensor:
    """A native pool widens the codes that it sums, so it needs no cast before it."""
    x = uncoded(tensor.inputs[0])
    is_cast = isinstance(x.op, ops.Map) and x.op.primitive == "cast"
    widens = is_cast and x.dtype in (INT32, INT64) and x.inputs[0].dtype in (INT8, UINT8, INT16)
    return replace(tensor, inputs=x.inputs) if widens and op.kind == "sum" else tensor


def _without_late_terms(tensor: Tensor, op: ops.Convolution) -> Tensor:
    """Takes a zero point or a factor that comes with the run out of a convolution, and applies it around that.

    Filters are packed with their zero point and stage. Only one group, with a late zero point, has another algorithm.
    """
    x, w, zero_point, *factor = tensor.inputs
    if zero_point.value is None:
        if x.dtype == INT16:
            raise NotImplementedError("a convolution of int16 needs a constant zero point; quantize it statically")
        if op.groups == 1:
            return tensor
        x = x.cast(INT16) - zero_point.cast(INT16)
        zero_point = constant(0, zero_point.dtype)
    if not factor:
        return tensor if x is tensor.inputs[0] else replace(tensor, inputs=(x, w, zero_point))
    sums = replace(tensor, op=replace(op, output=Accumulator(np.int64)), inputs=(x, w, zero_point), dtype=INT64)
    assert isinstance(op.output, Dequantize)
    return _dequantized(sums, factor[0], op.output)


def _dequantized(sums: Tensor, factor: Tensor, stage: Dequantize) -> Tensor:
    """The stage, as Maps."""
    y = sums.cast(FLOAT32) * (factor * stage.scale)
    if stage.float_bias is not None:
        y = y + stage.float_bias
    low, high = stage._real_limits
    return select(y < low, low, select(y > high, high, y))
