"""Operators that choose values by their indices, or that give indices."""

from __future__ import annotations

import math

import numpy as np

from lowp._graph import build, functions, reference
from lowp._graph.primitives import FLOAT32, INT8, INT16, INT32, INT64, NUMBERS
from lowp._graph.tensor import Tensor, apply, constant, select
from lowp.tflite._file import check_shape
from lowp.tflite._node import TfliteNode, Translator, Unsupported

MAX_CHOICES = 1024  # each is a pass over the values
_MAX_LENGTH = 2**24  # of a table of positions
_INDICES = INT16, INT32, INT64


def positions(length: int) -> Tensor:
    if not 0 < length <= _MAX_LENGTH:
        raise ValueError(f"its axis must have 1 to {_MAX_LENGTH} elements, not {length}")
    return functions.arange(length, INT32)


def first_true(is_wanted: Tensor, axis: int) -> Tensor:
    """The axis stays, with size 1. Where none is true, it is the last position."""
    length = int(is_wanted.shape[axis])
    along = build.reshape(positions(length), (length, *[1] * (is_wanted.ndim - 1 - axis % is_wanted.ndim)))
    return build.reduce("min", select(is_wanted, along, length - 1), [axis])


def largest(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` largest values along the last axis, and their positions. Of equal ones, the first comes first."""
    is_left = constant(np.ones(1, bool))
    values = []
    places = []
    for _ in range(count):
        values.append(build.reduce("max", select(is_left, x, reference.neutral("max", x.dtype)), [-1]))
        places.append(first_true(is_left & apply("equal", x, values[-1]), -1))
        is_left = is_left & apply("not_equal", positions(int(x.shape[-1])), places[-1])
    return build.concatenate(values, -1), build.concatenate(places, -1)


def _top_k(node: TfliteNode) -> list[Tensor]:
    x = node.input(0, NUMBERS)
    (count,) = node.integers(1, "count")
    if not 0 < count <= min(int(x.shape[-1]), MAX_CHOICES):
        raise Unsupported(f"for {count} of {x.shape[-1]} values")
    values, places = largest(x, count)
    return [values, places.cast(node.outputs[1].dtype)]


def _gather(node: TfliteNode) -> Tensor:
    x = node.input(0)
    indices = node.input(1, _INDICES)
    options = node.options("GatherOptions")
    axis, shared = build.check_axis(options.Axis(), x.ndim), options.BatchDims()
    shared += indices.ndim if shared < 0 else 0
    if not shared:
        return build.gather(x, indices, axis)
    if not 0 < shared <= axis or x.shape[:shared] != indices.shape[:shared]:
        raise ValueError(f"the shapes {x.shape} and {indices.shape} do not share {shared} axes before axis {axis}")
    # The rows of all batches are laid end to end, and each index moves to those of its own batch.
    length = int(x.shape[axis])
    outer = x.shape[:axis]
    own = indices.shape[shared:]
    starts = build.reshape(positions(math.prod(map(int, outer))).cast(INT64) * length, (*outer, *[1] * len(own)))
    indices = build.reshape(indices, (*outer[:shared], *[1] * (axis - shared), *own)).cast(INT64)
    rows = select((indices >= 0) & (indices < length), starts + indices, -1)
    return build.gather(build.reshape(x, (-1, *x.shape[axis + 1 :])), rows)


def _gather_nd(node: TfliteNode) -> Tensor:
    x, indices = node.input(0), node.input(1, _INDICES)
    depth = int(indices.shape[-1])
    if not 0 < depth <= x.ndim:
        raise ValueError(f"its indices must have 1 to {x.ndim} parts, not {depth}")
    rows = math.prod(map(int, x.shape[:depth]))
    row, is_valid = constant(0, INT64), constant(True)
    for axis in range(depth):
        index = build.slice_axis(indices, -1, axis, axis + 1).cast(INT64)
        length = int(x.shape[axis])
        row, is_valid = row * length + index, is_valid & (index >= 0) & (index < length)
    chosen = build.reshape(select(is_valid, row, -1), indices.shape[:-1])
    return build.gather(build.reshape(x, (rows, *x.shape[depth:])), chosen)


def _embedding_lookup(node: TfliteNode) -> Tensor:
    indices, table = node.input(0), node.input(1)
    if table.dtype == node.dtype:
        return build.gather(table, indices)
    if node.dtype != FLOAT32 or table.dtype.itemsize > 1 or table.coding is None or table.coding.axis not in (None, 0):
        raise Unsupported(f"from {table.dtype} to {node.dtype}")
    rows = build.gather(table, indices).cast(INT8).cast(FLOAT32)
    scale = constant(table.coding.scale)
    if table.coding.axis is not None:
        scale = build.gather(build.reshape(scale, (-1, *[1] * (table.ndim - 1))), indices)
    return rows * scale


def _one_hot(node: TfliteNode) -> Tensor:
    indices = node.input(0, _INDICES)
    (depth,) = node.integers(1, "depth")
    axis = build.check_axis(node.options("OneHotOptions").Axis(), indices.ndim + 1)
    spaced = build.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    along = build.reshape(positions(depth), (depth, *[1] * (indices.ndim - axis))).cast(indices.dtype)
    return select(apply("equal", spaced, along), node.input(2), node.input(3))


def _range(node: TfliteNode) -> Tensor:
    start, stop, step = (node.constant(i, role).item() for i, role in enumerate(["start", "limit", "step"]))
    length = math.ceil((stop - start) / step)
    check_shape("its output", [length])
    if length > _MAX_LENGTH:
        raise Unsupported(f"of over {_MAX_LENGTH} values")
    return constant(np.cumsum([start, *[step] * length], dtype=node.dtype)[:-1])  # each sum is rounded


def _update_slice(node: TfliteNode) -> Tensor:
    def replaced(x: Tensor, axis: int) -> Tensor:
        if axis == x.ndim:
            return update
        start = min(max(starts[axis], 0), x.shape[axis] - update.shape[axis])
        stop = start + update.shape[axis]
        inner = replaced(build.slice_axis(x, axis, start, stop), axis + 1)
        parts = build.slice_axis(x, axis, 0, start), inner, build.slice_axis(x, axis, stop, None)
        return build.concatenate([part for part in parts if part is inner or part.shape[axis]], axis)

    whole = node.input(0)
    update = node.input(1)
    starts = node.integers(2, "start")
    if len(starts) != whole.ndim or any(own > size for own, size in zip(update.shape, whole.shape, strict=True)):
        raise ValueError(f"it cannot put a shape of {update.shape} at {starts} in one of {whole.shape}")
    return replaced(whole, 0)


TRANSLATORS: dict[str, Translator] = {
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "EMBEDDING_LOOKUP": _embedding_lookup,
    "GATHER": _gather,
    "GATHER_ND": _gather_nd,
    "ONE_HOT": _one_hot,
    "RANGE": _range,
    "TOPK_V2": _top_k,
}
