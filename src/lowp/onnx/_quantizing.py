"""Which weights a session's `bits` apply to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lowp.onnx._graph import Graph
from lowp.onnx._node import Node
from lowp.onnx._translate.rounded import Rounded

_OF_ONNXRUNTIME = ("Attention", "FusedGemm", "FusedMatMul")
PRODUCTS = ("Gemm", "MatMul", *(f"com.microsoft.{name}" for name in _OF_ONNXRUNTIME))  # by their second input


def rounded_weights(graph: Graph, constants: Mapping[str, Any], bits: int) -> dict[Node, Rounded]:
    """For each product by a constant float matrix. `constants` hold all that depends on no feed.

    As in `lowp.torch.convert`, a matrix that is also an embedding table stays in floats: rounding it saves no memory,
    and a language model's head loses the most accuracy.
    """
    tables = {_origin(graph, node.input(0)) for node in graph.nodes if node.kind == "Gather"}
    by_name: dict[tuple[str, bool], Rounded] = {}
    chosen = {}
    for node in graph.nodes:
        if node.kind not in PRODUCTS or _is_folded(graph, constants, node):
            continue
        name, is_transposed = node.input(1), bool(node.attribute("transB"))
        if _is_float_matrix(constants.get(name)) and _origin(graph, name) not in tables:
            chosen[node] = by_name.setdefault((name, is_transposed), Rounded(constants[name], is_transposed, bits))
    return chosen


def _is_folded(graph: Graph, constants: Mapping[str, Any], node: Node) -> bool:
    return node.input(0) in constants and node.input(0) not in graph.inputs


def _is_float_matrix(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.ndim != 2 or value.dtype not in (np.float16, np.float32):
        return False
    return bool(value.size and np.isfinite(value).all())


def _origin(graph: Graph, name: str) -> str:
    while (node := graph.producers.get(name)) and node.kind in ("Cast", "Identity", "Transpose"):
        name = node.input(0)
    return name
