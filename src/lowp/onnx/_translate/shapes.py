"""Operators that read a shape, or make a tensor from one. Symbolic sizes stay symbolic."""

from __future__ import annotations

import numpy as np

from lowp._graph import build, functions, ops
from lowp._graph.sizes import Size, count
from lowp._graph.tensor import as_tensor, select
from lowp.onnx._node import Node
from lowp.onnx._tensors import to_array
from lowp.onnx._translate.table import translates
from lowp.onnx._translate.values import NoGraphForm, Value, from_sizes, real, sizes, tensor

_EXACT_DIFFERENCES = 2**22  # floats up to here subtract and divide to the same count as integers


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


def _whole_number(x: Value) -> Size:
    """A float will do if it is a whole constant, or a size that was cast. Exporters write both for a float mask."""
    if x.dtype.kind == "i":
        (number,) = sizes(x)
        return number
    source = real(x)
    if source.value is not None and source.value.item().is_integer():
        number = int(source.value.item())
    elif isinstance(source.op, ops.Map) and source.op.primitive == "cast" and source.inputs[0].dtype.kind == "i":
        (number,) = sizes(source.inputs[0])
    else:
        raise NoGraphForm
    if not -_EXACT_DIFFERENCES <= number <= _EXACT_DIFFERENCES:
        raise NoGraphForm
    return number


@translates("Range")
def range_(_: Node, start: Value, limit: Value, delta: Value) -> Value:
    first, end, step = map(_whole_number, (start, limit, delta))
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
