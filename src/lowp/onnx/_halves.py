"""float16 nodes, computed in float32 by translators that know nothing of float16.

A result stays in float32 for the nodes that read it. It is rounded only where the file casts to float16, and where it
leaves native code: as an output, for a node in NumPy, or as a folded constant.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from lowp._graph.primitives import FLOAT16, FLOAT32
from lowp._graph.sizes import Shape
from lowp._graph.tensor import Tensor, constant, labelled
from lowp.onnx._node import Node
from lowp.onnx._translate.values import Light, Value, shared, tensor

_TYPED_BY_THEIR_SCALE = ("RMSNormalization", "SimplifiedLayerNormalization")


@dataclass(eq=False)
class Half(Light):
    """A float16 tensor whose value is still in float32."""

    wide: Value

    @property
    def shape(self) -> Shape:
        return self.wide.shape

    @property
    def dtype(self) -> np.dtype:
        return FLOAT16

    def build(self) -> Tensor:
        return tensor(self.wide).cast(FLOAT16)


def unwrapped(value: Any) -> Any:
    return value.wide if isinstance(value, Half) else value


def widened_inputs(node: Node, inputs: Sequence[Any]) -> list[Any]:
    """The inputs with float16 widened, as the node's translator takes them."""
    if node.kind == "CastLike":  # which reads only the dtype of its second
        return [_widened(inputs[0]), *inputs[1:]]
    if node.kind == "Gather" and isinstance(table := inputs[0], np.ndarray) and table.dtype == FLOAT16:
        return [constant(table), *inputs[1:]]  # only the chosen rows are widened
    with labelled(node.source):
        return list(map(_widened, inputs))


def _widened(value: Any) -> Any:
    if value is None or value.dtype != FLOAT16:
        return value
    if isinstance(value, Half):
        return value.wide
    return value.astype(FLOAT32) if isinstance(value, np.ndarray) else shared(_as_float32, value)


def _as_float32(x: Tensor) -> Tensor:
    return x.cast(FLOAT32)


def narrowed_outputs(node: Node, inputs: Sequence[Any], outputs: dict[str, Value]) -> dict[str, Value]:
    """With the dtypes that the node gives for `inputs`, which are those from before they were widened."""
    if not _gives_float16(node, inputs):
        return outputs
    return {name: _narrowed(node, value) for name, value in outputs.items()}


def _gives_float16(node: Node, inputs: Sequence[Any]) -> bool:
    if node.kind in ("Cast", "CastLike") or node.attribute("output_dtype") == onnx.TensorProto.FLOAT:
        return False
    typing = inputs[1:] if node.kind in _TYPED_BY_THEIR_SCALE else inputs
    floats = [value.dtype for value in typing if value is not None and value.dtype.kind == "f"]
    return floats[:1] == [FLOAT16]


def _narrowed(node: Node, value: Value) -> Value:
    if value.dtype != FLOAT32:
        return value
    if not isinstance(value, np.ndarray):
        return Half(value, label=(node.source,))
    with np.errstate(over="ignore", under="ignore"):
        return value.astype(FLOAT16)
