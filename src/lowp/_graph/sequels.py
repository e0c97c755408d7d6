"""Joins a layer to its *sequel*: the loop right after it, if that maps its result element by element.

A residual add is one. It can then run on each block of the result as soon as the block is made.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lowp._graph import ops
from lowp._graph.fusion import OperatorStep
from lowp._graph.loops import FEW_COLUMNS, Loop
from lowp._graph.operators.dense import DenseProduct
from lowp._graph.operators.float_convolution import FloatConvolution
from lowp._graph.places import Buffer, Place, long_axes, merged, typical
from lowp._graph.sizes import Shape, is_one, same

_LAYERS = (ops.Product, ops.Convolution, DenseProduct, FloatConvolution)


class Joined(NamedTuple):
    layer: OperatorStep
    sequel: Loop
    axes: list[Shape]  # the result's columns and its rows. Each is its length, then each of the loop's operands' stride


def with_sequels(steps: Sequence[Loop | OperatorStep], results: Sequence[Place]) -> list[Loop | OperatorStep | Joined]:
    users = Counter(buffer for step in steps for buffer in _buffers(step))
    users.update(place.buffer for place in results)
    found: list[Loop | OperatorStep | Joined] = []
    for step in steps:
        before = found[-1] if found else None
        if isinstance(before, OperatorStep) and isinstance(step, Loop) and (axes := _as_matrix(before, step)):
            is_private = users[before.result.buffer] == 2  # the layer and the loop
            found[-1] = Joined(_in_place(before, step) if is_private else before, step, axes)
        else:
            found.append(step)
    return found


def _buffers(step: Loop | OperatorStep) -> set[Buffer]:
    places = step.operands if isinstance(step, Loop) else [*step.operands, step.result]
    return {place.buffer for place in places if place}


def _as_matrix(layer: OperatorStep, loop: Loop) -> list[Shape] | None:
    """The loop's axes as `Joined` has them, if it reads each element of the layer's result only for its own place."""
    result = layer.result
    if not isinstance(layer.tensor.op, _LAYERS) or loop.reduced is not None or not loop.stores:
        return None
    written = {place.buffer for _, place in loop.stores}
    if any(place and place.buffer in written for place in [*layer.operands, *loop.loads]):
        return None  # as when a model's state is replaced
    reads = [place for place in loop.loads if place.buffer is result.buffer]
    if not reads or not all(same(x.offsets, result.offsets) and same(x.strides, reads[0].strides) for x in reads):
        return None
    inner_first = [_axis_like(reads[0], result, axis) for axis in reversed(long_axes(result.shape))]
    if is_one(result.shape[-1]) or inner_first[::-1] != loop.order:
        return None
    columns, *others = (loop.walk(axis, loop.operands) for axis in reversed(loop.order or ()))
    rows = merged(others) or [(1, *[0] * len(loop.operands))]
    fills_vectors = typical(columns[0]) > FEW_COLUMNS
    return [columns, *rows] if len(rows) == 1 and fills_vectors else None


def _axis_like(read: Place, result: Place, axis: int) -> int | None:
    """The axis of `read` that moves as this one of `result` does."""
    walks = enumerate(zip(read.shape, read.strides, strict=True))
    wanted = result.shape[axis], result.strides[axis]
    return next((number for number, walk in walks if same(walk, wanted)), None)


def _in_place(layer: OperatorStep, loop: Loop) -> OperatorStep:
    """Has the layer write where the loop will, if the two results lie alike. Nothing else may read the layer's."""
    reading = [term for term in loop.terms if term.source and term.source.buffer is layer.result.buffer]
    (_, target), *other_stores = loop.stores
    source = reading[0].source
    assert source is not None
    if other_stores or target.dtype.itemsize != source.dtype.itemsize or not same(target.strides, source.strides):
        return layer
    for term in reading:
        term.source = source._replace(buffer=target.buffer, offsets=target.offsets)
    return layer._replace(result=layer.result._replace(buffer=target.buffer, offsets=target.offsets))
