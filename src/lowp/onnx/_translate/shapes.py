"""Operators that read a shape, or make a tensor from one. Symbolic sizes stay symbolic."""

from __future__ import annotations

import numpy as np

from lowp._graph import build, functions
from lowp._graph.sizes import count
from lowp._graph.tensor import as_tensor, select
from lowp.onnx._node import Node
from lowp.onnx._tensors import to_array
from lowp.onnx._translate.table import translates
from lowp.onnx._translate.values import NoGraphForm, Value, from_sizes, sizes, tensor


@translates("Shape")
def shape(node: Node, x: Value) -> Value:
    return from_sizes(x.shape[node.attribute("start", 0) : node.attribute("end")])


@translates("Size")
def size(_: Node, x: Value) -> Value:
    return from_sizes(count(x.shape))


@translates("Constant")
def constant(node: Node) -> Value:
    ((name, value),) = node.attributes.items()
    if name == "value":
        return to_array(node.name, value)
    if not name.startswith(("value_int", "value_float")):
        raise NoGraphForm
    return np.array(value, np.int64 if "int" in name else np.float32)


@translates("ConstantOfShape")
def constant_of_shape(node: Node, shape: Value) -> Value:
    value = node.attribute("value")
    filler = np.zeros((), np.float32) if value is None else to_array(node.name, value).reshape(())
    return build.broadcast(as_tensor(filler) if filler.dtype == np.float16 else tensor(filler), sizes(shape))


@translates("Range")
def range_(_: Node, start: Value, limit: Value, delta: Value) -> Value:
    if start.dtype.kind != "i":
        raise NoGraphForm
    (first,), (end,), (step,) = sizes(start), sizes(limit), sizes(delta)
    if step == 0:
        raise ValueError("delta must not be 0")
    length = -((first - end) // step)
    steps = functions.arange(length if length >= 0 else 0, start.dtype)
    if first == 0 and step == 1:
        return steps
    return functions.size_as_tensor(first, start.dtype) + steps * int(step)


@translates("Trilu")
def trilu(node: Node, x: Value, k: Value | None = None) -> Value:
    rows, columns = (functions.arange(size, np.int64) for size in x.shape[-2:])
    diagonals = columns - build.reshape(rows, (*rows.shape, 1))
    limit = 0 if k is None else build.reshape(tensor(k), ())
    return select(diagonals >= limit if node.attribute("upper", 1) else diagonals <= limit, tensor(x), 0)
