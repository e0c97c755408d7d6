"""Whether a node that runs in NumPy is small enough to fold, which must be known before it runs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx

from lowp._graph.tensor import allows_constant
from lowp.onnx._node import Node
from lowp.onnx._tensors import numpy_dtype
from lowp.onnx._translate.values import MOST_NUMBERS


def is_small_enough(node: Node, inputs: list[Any]) -> bool:
    """An output whose size onnx cannot infer counts as small."""
    arrays = {name: x for name, x in zip(node.inputs, inputs, strict=False) if isinstance(x, np.ndarray)}
    given = sum(array.size for array in arrays.values())
    return all(
        allows_constant(math.prod(axis.dim_value for axis in y.shape.dim), numpy_dtype(y.elem_type, str(node)), given)
        for y in _inferred_outputs(node, arrays)
        if y.elem_type
    )


def _inferred_outputs(node: Node, arrays: dict[str, np.ndarray]) -> list[onnx.TypeProto.Tensor]:
    helper = onnx.helper
    try:
        schema = onnx.defs.get_schema(node.proto.op_type, node.opset, node.proto.domain)
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        }
        values = {name: onnx.numpy_helper.from_array(x) for name, x in arrays.items() if x.size <= MOST_NUMBERS}
        inferred = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, values)
    except Exception:  # it has many kinds, and running the node gives a better message
        return []
    return [each.tensor_type for each in inferred.values()]
