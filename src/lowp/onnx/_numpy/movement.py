"""Operators that only move elements, for dtypes that the graph lacks. It moves integers of the same width instead."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from lowp.onnx._node import Node
from lowp.onnx._numpy.evaluator import Operator, evaluated
from lowp.onnx._translate import translate
from lowp.onnx._translate.values import NoGraphForm, Scope, known

MOVES = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
)


def by_the_graph(node: Node, inputs: Sequence[Any]) -> list[Any]:
    """The node's outputs, from the NumPy definitions of its translation."""
    with Scope().entered():
        outputs = translate(node, inputs)
        return [known(outputs[name]) if name else None for name in node.outputs]


def _bits(x: np.ndarray) -> np.ndarray | None:
    has_bits = x.dtype.kind not in "OU" and x.itemsize in (1, 2, 4, 8)
    return x.view(f"i{x.itemsize}") if has_bits else None


def moved(node: Node) -> Operator:
    general = cache(partial(evaluated, node))

    def run(x: np.ndarray, *inputs: Any) -> Sequence[Any]:
        bits = _bits(x)
        try:
            if bits is not None:
                return [y if y is None else y.view(x.dtype) for y in by_the_graph(node, [bits, *inputs])]
            places = by_the_graph(node, [np.arange(x.size).reshape(x.shape), *inputs])
            return [at if at is None else x.ravel()[at.ravel()].reshape(at.shape) for at in places]
        except NoGraphForm:
            return general()(x, *inputs)

    return run


def padded(node: Node) -> Operator:
    def run(x: np.ndarray, pads: Any = None, value: Any = None, axes: Any = None) -> list[np.ndarray]:
        if value is None or not value.size:
            value = np.array("" if x.dtype.kind in "OU" else node.attribute("value", 0), x.dtype)
        if (bits := _bits(x)) is not None:
            return [by_the_graph(node, [bits, pads, _bits(value), axes])[0].view(x.dtype)]
        (places,) = by_the_graph(node, [np.arange(x.size).reshape(x.shape), pads, np.array(x.size), axes])
        return [np.append(x, value)[places]]

    return run
