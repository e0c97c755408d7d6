"""GELU and layer normalization where an exporter wrote them out, as the graph's own forms need fewer divisions.

A match only takes over as the producer of one tensor. The nodes that it bypasses run if theirs are asked for.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lowp.onnx._graph import Graph
from lowp.onnx._node import Node

# A tuple is a node and its inputs, a number is a constant, and a string is any tensor, the same each time.
_GATES = [
    ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1.0),
    ("Add", ("Erf", ("Mul", "x", math.sqrt(0.5))), 1.0),
]
_GELUS = [
    pattern
    for gate in _GATES
    for pattern in [
        ("Mul", ("Mul", "x", gate), 0.5),
        ("Mul", ("Mul", "x", 0.5), gate),
        ("Mul", "x", ("Mul", gate, 0.5)),
    ]
]
_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_NORMAL = ("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, 2.0)), "epsilon")))
_LAYER_NORM = ("Add", ("Mul", _NORMAL, "scale"), "bias")
_FLOATS = (np.float16, np.float32)
_COMMUTATIVE = ("Add", "Mul")


def simplified(graph: Graph, node: Node) -> Node:
    """A node that gives the same result as `node` from further back, or else `node`."""
    if node.kind == "Mul":
        for pattern in _GELUS:
            if (found := _match(graph, pattern, node.outputs[0], {})) is not None:
                return node.rewritten("Gelu", [found["x"]])
    if node.kind == "Add" and (found := _match(graph, _LAYER_NORM, node.outputs[0], {})) is not None:
        epsilon, scale, bias = (_constant(graph, found[name]) for name in ("epsilon", "scale", "bias"))
        if epsilon is not None and epsilon.ndim == 0 and all(v is not None and v.ndim == 1 for v in (scale, bias)):
            inputs = [found["x"], found["scale"], found["bias"]]
            return node.rewritten("LayerNormalization", inputs, epsilon=epsilon.item())
    return node


def _constant(graph: Graph, name: str) -> np.ndarray | None:
    """The named constant, if it is float16 or float32 and no feed can override it."""
    value = graph.constants.get(name)
    return value if value is not None and value.dtype in _FLOATS and name not in graph.inputs else None


def _match(graph: Graph, pattern: Any, name: str, found: dict[str, str]) -> dict[str, str] | None:
    if isinstance(pattern, str):
        return found | {pattern: name} if found.get(pattern, name) == name else None
    if isinstance(pattern, float):
        value = _constant(graph, name)
        if value is None or value.ndim:
            return None
        return found if value == value.dtype.type(pattern) or math.isclose(value, pattern, rel_tol=1e-7) else None
    kind, node = pattern[0], graph.producers.get(name)
    if node is None or node.kind != kind or (kind == "ReduceMean" and not _keeps_last_axis(graph, node)):
        return None
    for inputs in (node.inputs, node.inputs[::-1]) if kind in _COMMUTATIVE else (node.inputs,):
        attempt: Any = found
        for part, source in zip(pattern[1:], inputs, strict=False):
            if (attempt := _match(graph, part, source, attempt)) is None:
                break
        else:
            return attempt
    return None


def _keeps_last_axis(graph: Graph, mean: Node) -> bool:
    axes = graph.constants.get(mean.input(1), mean.attribute("axes", []))
    return np.ravel(axes).tolist() == [-1] and mean.attribute("keepdims", 1) and mean.input(1) not in graph.inputs
