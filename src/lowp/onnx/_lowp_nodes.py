"""Which nodes multiply integers, told from the file alone: before any feed has given the tensors their shapes.

It names no layer and no operator that moves codes. It asks the predicates that each translator is registered with, and
gives them stand-ins for what a run would compute. A stand-in has a dtype and an encoding, but no real sizes.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import onnx

from lowp._graph.primitives import FLOAT16, FLOAT32
from lowp._graph.tensor import Tensor, constant, placeholder
from lowp._spec.checks import EIGHT_BIT
from lowp.onnx._graph import Graph
from lowp.onnx._halves import unwrapped
from lowp.onnx._node import Node
from lowp.onnx._translate.codes import (
    DEQUANTIZERS,
    QUANTIZERS,
    Dequantized,
    default_code_dtype,
    has_encoding,
    has_one_scale,
)
from lowp.onnx._translate.table import INTEGER_LAYERS, KEEPERS_OF_CODES, Predicate
from lowp.onnx._translate.values import Encoding

_COMPUTED = placeholder("computed", (), FLOAT32)  # stands in for all but constants and dequantized codes
_GUESSED_RANK = 3  # both a product and a convolution take weights of this rank


@cache
def _codes(dtype: np.dtype, rank: int) -> Tensor:
    return placeholder("codes", (1,) * rank, dtype)


def _stand_in(encoding: Encoding, rank: int = _GUESSED_RANK) -> Dequantized:
    return Dequantized(_codes(encoding.dtype, rank), encoding)


class LayerFinder:
    """`constants` hold all that depends on no feed, as translated."""

    def __init__(self, graph: Graph, constants: Mapping[str, Any]) -> None:
        self._graph = graph
        self._constants = {name: unwrapped(value) for name, value in constants.items()}
        self._values: dict[str, Any] = {**self._constants, "": None}  # with the stand-ins for dequantized codes
        self._terms: dict[tuple[str, np.dtype], Tensor] = {}
        for node in graph.ordered_nodes:
            if result := self._result(node):
                self._values.update(dict.fromkeys(filter(None, node.outputs), result))

    def runs_on_lowp(self, node: Node) -> bool:
        return self._holds(INTEGER_LAYERS.get(node.kind), node)

    def _holds(self, predicate: Predicate | None, node: Node) -> bool:
        return predicate is not None and predicate(node, *(self._values.get(name, _COMPUTED) for name in node.inputs))

    def _result(self, node: Node) -> Dequantized | None:
        """A stand-in for the node's outputs, if they are dequantized 8-bit codes that a run computes."""
        keeps_codes = KEEPERS_OF_CODES.get(node.kind)
        if not (keeps_codes or node.kind in DEQUANTIZERS) or not self._constants.keys().isdisjoint(node.outputs):
            return None
        if node.kind in DEQUANTIZERS:
            return self._dequantized(node)
        x: Any = self._values.get(node.input(0))
        return _stand_in(x.encoding) if has_one_scale(x) and self._holds(keeps_codes, node) else None

    def _dequantized(self, node: Node) -> Dequantized | None:
        codes, scale, zero_point = map(node.input, range(3))
        dtype = self._dtype(zero_point or codes)
        scale_dtype = self._dtype(scale)
        if dtype not in EIGHT_BIT or not has_encoding(node, FLOAT32 if scale_dtype == FLOAT16 else scale_dtype):
            return None
        encoding = Encoding(self._term(scale, FLOAT32), self._term(zero_point, dtype))
        rank = len(self._shape(codes) or ())
        if self._shape(scale) in ((), (1,)):
            return _stand_in(encoding, rank or _GUESSED_RANK)
        return _stand_in(encoding._replace(axis=node.attribute("axis", 1) % rank), rank) if rank else None

    def _term(self, name: str, dtype: np.dtype) -> Tensor:
        """A scale or a zero point. Each has one stand-in, so that nodes that share it are seen to agree."""
        if (name, dtype) not in self._terms:
            value: Any = self._constants.get(name) if name else np.zeros((), dtype)
            is_constant = isinstance(value, np.ndarray)
            self._terms[name, dtype] = (
                constant(np.squeeze(value), dtype) if is_constant else placeholder(name, (), dtype)
            )
        return self._terms[name, dtype]

    def _dtype(self, name: str) -> np.dtype:
        """The dtype of a tensor of codes or scales, found by following it back to where it is declared."""
        while True:
            declared = self._constants.get(name, self._graph.inputs.get(name))
            node = self._graph.producers.get(name)
            if declared is not None or node is None:
                return np.dtype(getattr(declared, "dtype", None))
            if node.kind == "DynamicQuantizeLinear":
                return np.dtype(np.float32 if name == node.outputs[1] else np.uint8)
            if node.kind in QUANTIZERS and not node.input(2):
                return default_code_dtype(node)
            if node.kind == "Cast":
                return onnx.helper.tensor_dtype_to_np_dtype(node.attribute("to"))
            name = node.input(2 if node.kind in QUANTIZERS else 0)

    def _shape(self, name: str) -> tuple[Any, ...] | None:
        """The shape of a tensor of codes or scales, if the file shows it."""
        declared = self._constants.get(name, self._graph.inputs.get(name))
        node = self._graph.producers.get(name)
        if declared is not None:
            return None if declared.shape is None else tuple(declared.shape)
        if node is not None and node.kind == "DynamicQuantizeLinear" and name != node.outputs[0]:
            return ()
        return self._shape(node.input(0)) if node is not None and node.kind in QUANTIZERS else None
