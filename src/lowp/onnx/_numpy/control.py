"""Operators with subgraphs. Each body is translated like a model, so its layers run natively too."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from lowp.onnx._node import Node

Body: TypeAlias = Callable[..., list[Any]]  # from a subgraph's own inputs to its outputs


def _if(_: Node, bodies: Mapping[str, Body], condition: np.ndarray) -> list[Any]:
    return bodies["then_branch" if condition.item() else "else_branch"]()


def _loop(node: Node, bodies: Mapping[str, Body], limit: Any, condition: Any = None, *state: Any) -> list[Any]:
    goes_on, collected = np.True_ if condition is None else condition, []
    for turn in itertools.count() if limit is None else range(limit.item()):
        if not goes_on.item():
            break
        goes_on, *results = bodies["body"](np.array(turn, np.int64), np.asarray(goes_on), *state)
        state = tuple(results[: len(state)])
        collected.append(results[len(state) :])
    return [*state, *_stacked(collected, node.subgraphs["body"].output[1 + len(state) :])]


def _scan(node: Node, bodies: Mapping[str, Body], *inputs: Any) -> list[Any]:
    carried = len(inputs) - node.attribute("num_scan_inputs")

    def options(side: str, arrays: Sequence[np.ndarray]) -> Any:
        axes, backwards = (
            node.attribute(f"scan_{side}_{name}") or [0] * len(arrays) for name in ("axes", "directions")
        )
        return zip(arrays, axes, (-1 if flag else 1 for flag in backwards), strict=True)

    state, collected = inputs[:carried], []
    scanned = [np.moveaxis(x, axis, 0)[::step] for x, axis, step in options("input", inputs[carried:])]
    for elements in zip(*scanned, strict=True):
        results = bodies["body"](*state, *map(np.asarray, elements))
        state = tuple(results[:carried])
        collected.append(results[carried:])
    stacks = _stacked(collected, node.subgraphs["body"].output[carried:])
    return [*state, *(np.moveaxis(y[::step], 0, axis) for y, axis, step in options("output", stacks))]


def _sequence_map(node: Node, bodies: Mapping[str, Body], *inputs: Any) -> list[Any]:
    sequences = [x if isinstance(x, list) else [x] * len(inputs[0]) for x in inputs]
    results = [bodies["body"](*elements) for elements in zip(*sequences, strict=True)]
    return [[row[index] for row in results] for index in range(len(node.outputs))]


def _stacked(turns: Sequence[Sequence[np.ndarray]], declared: Sequence[onnx.ValueInfoProto]) -> list[np.ndarray]:
    if turns:
        return [np.stack(column) for column in zip(*turns, strict=True)]
    types = [value.type.tensor_type for value in declared]
    dtypes = [onnx.helper.tensor_dtype_to_np_dtype(each.elem_type or onnx.TensorProto.FLOAT) for each in types]
    shapes = [(0, *(size.dim_value for size in each.shape.dim)) for each in types]
    return [np.empty(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


CONTROL: dict[str, Callable[..., list[Any]]] = {"If": _if, "Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}
