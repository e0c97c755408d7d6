"""Operators with an index for each element or slice. Each becomes one along the rows of a matrix."""

from __future__ import annotations

from collections.abc import Sequence

from lowp._graph import build, functions
from lowp._graph.operators.scatter import scatter
from lowp._graph.primitives import INT64
from lowp._graph.sizes import Shape, Size, count
from lowp._graph.tensor import Tensor, constant, select
from lowp.onnx._node import Node
from lowp.onnx._translate.movement import gathered, reshaped
from lowp.onnx._translate.table import always, translates
from lowp.onnx._translate.values import NoGraphForm, Value, tensor


def _flat_places(coordinates: Sequence[Tensor], sizes: Shape) -> Tensor:
    """In C order, or -1 if a coordinate is out of range. A negative one counts from the end."""
    places, is_inside = constant(0, INT64), constant(True)
    for coordinate, size in zip(coordinates, sizes, strict=True):
        length = functions.size_as_tensor(size, INT64)
        index = select(coordinate < 0, coordinate + length, coordinate)
        places = places * length + index
        is_inside = is_inside & (index >= 0) & (index < length)
    return select(is_inside, places, -1)


def _along(shape: Sequence[Size], axis: int) -> Tensor:
    """Each element's own coordinate."""
    return build.reshape(functions.arange(shape[axis], INT64), (shape[axis], *[1] * (len(shape) - 1 - axis)))


def _element_places(node: Node, x: Value, indices: Value) -> Tensor:
    axis = build.check_axis(node.attribute("axis", 0), x.ndim)
    if indices.ndim != x.ndim:
        raise ValueError(f"indices must have {x.ndim} axes, as the data has, not the shape {indices.shape}")
    own = tensor(indices).cast(INT64)
    return _flat_places([own if each == axis else _along(own.shape, each) for each in range(x.ndim)], x.shape)


def _slice_places(x: Value, indices: Value, batch_axes: int = 0) -> tuple[Tensor, int]:
    """With how many axes of `x` they run through."""
    if not batch_axes < indices.ndim or not 0 < indices.shape[-1] <= x.ndim - batch_axes:
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    shape = indices.shape[:-1]
    depth = int(indices.shape[-1])
    wide = tensor(indices).cast(INT64)
    coordinates = [_along(shape, axis) for axis in range(batch_axes)]
    coordinates += [build.reshape(build.slice_axis(wide, -1, axis, axis + 1), shape) for axis in range(depth)]
    return _flat_places(coordinates, x.shape[: len(coordinates)]), len(coordinates)


def _scattered(node: Node, x: Value, updates: Value, places: Tensor, axes: int) -> Tensor:
    if node.attribute("reduction", "none") != "none":
        raise NoGraphForm
    width, length = count(x.shape[axes:]), count(places.shape)
    rows = build.reshape(tensor(x), (count(x.shape[:axes]), width))
    new_rows = build.reshape(tensor(updates), (length, width))
    return build.reshape(scatter(rows, build.reshape(places, [length]), new_rows), x.shape)


@translates("GatherElements", keeps_codes=always)
def gather_elements(node: Node, x: Value, indices: Value) -> Value:
    return gathered(reshaped(x, [count(x.shape)]), _element_places(node, x, indices))


@translates("GatherND", keeps_codes=always)
def gather_nd(node: Node, x: Value, indices: Value) -> Value:
    places, axes = _slice_places(x, indices, node.attribute("batch_dims", 0))
    return gathered(reshaped(x, (count(x.shape[:axes]), *x.shape[axes:])), places)


@translates("Scatter", "ScatterElements")
def scatter_elements(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    return _scattered(node, x, updates, _element_places(node, x, indices), x.ndim)


@translates("ScatterND")
def scatter_nd(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    return _scattered(node, x, updates, *_slice_places(x, indices))
