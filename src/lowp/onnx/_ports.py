"""The scale and zero point of an input or output that holds codes. ONNX states them on the nodes beside it."""

from __future__ import annotations

import numpy as np

from lowp._graph.session import Port
from lowp.onnx._graph import Graph
from lowp.onnx._node import Node

# These pass on the codes of their first input.
_MOVES = {"DepthToSpace", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice", "SpaceToDepth", "Split"}
_MOVES |= {"Squeeze", "Transpose", "Unsqueeze"}
# The place of the result's scale among a node's inputs. Its zero point comes next.
_RESULT_SCALES = {
    "QLinearConcat": 0,
    "QuantizeLinear": 1,
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu"), 3),
    **dict.fromkeys(("QLinearReduceMean", "QLinearSigmoid", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul"), 6),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
}
# In these, the scale and zero point of each operand follow it.
_READERS = {"DequantizeLinear", *_RESULT_SCALES} - {"QuantizeLinear"}


def _kind(node: Node) -> str:
    """onnxruntime's own domain has some of these, with the same inputs."""
    return node.kind.removeprefix("com.microsoft.")


def _is_integer(port: Port) -> bool:
    return port.dtype is not None and "int" in port.dtype.name


def _coded(graph: Graph, port: Port, node: Node, place: int) -> Port:
    """With the scale that is the node's input `place`, if it and the zero point are constants."""
    scale, zero_point_name = graph.constants.get(node.input(place)), node.input(place + 1)
    if scale is None or scale.dtype.kind in "iu" or np.squeeze(scale).ndim > 1:
        return port
    zero_point = graph.constants.get(zero_point_name) if zero_point_name else np.zeros(scale.shape, int)
    return port if zero_point is None else port.coded(scale.astype(float), zero_point.astype(int))


def coded_input(graph: Graph, port: Port) -> Port:
    """It has a scale if all the nodes that give it one agree."""
    if not _is_integer(port):
        return port
    names, found = {port.name}, []
    for node in graph.ordered_nodes:
        if node.kind in _MOVES and node.input(0) in names:
            names.update(node.outputs if node.kind == "Split" else node.outputs[:1])
        elif _kind(node) in _READERS:
            found += [_coded(graph, port, node, place + 1) for place, name in enumerate(node.inputs) if name in names]
    return found[0] if found and all(other == found[0] for other in found) else port


def coded_output(graph: Graph, port: Port) -> Port:
    if not _is_integer(port):
        return port
    name = port.name
    while (node := graph.producers.get(name)) and node.kind in _MOVES:
        if node.kind == "MaxPool" and name != node.outputs[0]:  # its indices
            return port
        name = node.input(0)
    return _coded(graph, port, node, _RESULT_SCALES[_kind(node)]) if node and _kind(node) in _RESULT_SCALES else port
