"""Which nodes multiply integers, told from the file alone: before any feed has given the tensors their shapes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from lowp._spec.checks import EIGHT_BIT
from lowp.onnx._graph import Graph
from lowp.onnx._halves import unwrapped
from lowp.onnx._node import Node
from lowp.onnx._translate.bitsandbytes import MATMUL_BNB4, runs_in_blocks
from lowp.onnx._translate.blocks import are_block_weights
from lowp.onnx._translate.codes import DEQUANTIZERS, QUANTIZERS, default_code_dtype, has_one_scale, is_in_float32
from lowp.onnx._translate.products import QDQ_LAYERS, are_weights, has_integer_form, weight_axis

_OF_ONNXRUNTIME = (
    "DynamicQuantizeLSTM",
    "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "QAttention",
    "QGemm",
)
_INTEGER_LAYERS = (
    *("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"),
    *(f"com.microsoft.{name}" for name in _OF_ONNXRUNTIME),
)
_MOVES = (
    *("DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GlobalMaxPool", "Identity", "MaxPool", "Reshape"),
    *("Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)


class LayerFinder:
    """`constants` hold all that depends on no feed, as translated."""

    def __init__(self, graph: Graph, constants: Mapping[str, Any]) -> None:
        self._graph = graph
        self._constants = {name: unwrapped(value) for name, value in constants.items()}
        self._with_one_scale: set[str] = set()
        for node in graph.ordered_nodes:
            if self._gives_one_scale(node):
                self._with_one_scale.update(node.outputs)

    def runs_on_lowp(self, node: Node) -> bool:
        if node.kind == MATMUL_BNB4:
            return runs_in_blocks(node)
        if node.kind not in (*QDQ_LAYERS, "com.microsoft.FusedConv", "com.microsoft.FusedGemm"):
            return node.kind in _INTEGER_LAYERS
        if are_block_weights(node, self._constants.get(node.input(1))):
            return True
        return self._has_one_scale(node.input(0)) and self._are_weights(node, node.input(1))

    def _has_one_scale(self, name: str) -> bool:
        return has_one_scale(self._constants[name]) if name in self._constants else name in self._with_one_scale

    def _gives_one_scale(self, node: Node) -> bool:
        if node.kind == "Concat":
            sources = [self._graph.producers.get(part) for part in node.inputs]
            if not all(map(self._has_one_scale, node.inputs)):
                return False
            encodings = {self._encoding(source) if source else None for source in sources}
            return len(encodings) == 1
        if self._keeps_codes(node):
            return self._has_one_scale(node.input(0))
        return self._dequantizes_8_bits(node) and self._shape(node.input(1)) in ((), (1,))

    def _are_weights(self, layer: Node, name: str) -> bool:
        if name in self._constants:
            return are_weights(layer, self._constants[name])
        node = self._graph.producers.get(name)
        if node is None:
            return False
        rank = len(self._shape(node.input(0)) or ())
        if not has_integer_form(layer, rank or 2 + len(layer.attribute("kernel_shape", [0]))):
            return False
        if self._has_one_scale(name):
            return True
        is_per_channel = rank > 1 and node.attribute("axis", 1) % rank == weight_axis(layer, rank)
        return is_per_channel and self._dequantizes_8_bits(node)

    def _keeps_codes(self, node: Node) -> bool:
        if node.kind in ("Resize", "Upsample"):
            return node.attribute("mode", "nearest") == "nearest"
        if node.kind == "Pad":
            filler = self._constants.get(node.input(2), 1) if node.input(2) else node.attribute("value", 0)
            return node.attribute("mode", "constant") != "constant" or not np.any(filler)
        return node.kind in _MOVES

    def _encoding(self, dequantizer: Node) -> tuple[Any, ...]:
        terms = [self._constants.get(name, name) for name in dequantizer.inputs[1:]]
        return tuple((term.dtype, term.tobytes()) if isinstance(term, np.ndarray) else term for term in terms)

    def _dequantizes_8_bits(self, node: Node) -> bool:
        if node.kind not in DEQUANTIZERS or node.attribute("block_size") or not is_in_float32(node):
            return False
        has_float_scale = self._dtype(node.input(1)) in (np.float16, np.float32)
        return has_float_scale and self._dtype(node.input(2) or node.input(0)) in EIGHT_BIT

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
        declared = self._constants.get(name, self._graph.inputs.get(name))
        node = self._graph.producers.get(name)
        if declared is not None:
            return None if declared.shape is None else tuple(declared.shape)
        if node is not None and node.kind == "DynamicQuantizeLinear" and name != node.outputs[0]:
            return ()
        return self._shape(node.input(0)) if node is not None and node.kind in QUANTIZERS else None
