"""An ONNX model's layers, each from its input codes to its output codes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lowp._check import Part
from lowp._operations import Operation
from lowp.onnx._graph import Graph, needed_by
from lowp.onnx._node import Node, standard_domain
from lowp.onnx._operations import varying_names
from lowp.onnx._reading import read_model
from lowp.onnx._translate.codes import DEQUANTIZERS, QUANTIZERS
from lowp.onnx._translate.products import QDQ_LAYERS

_ON_FLOATS = (*QDQ_LAYERS, "com.microsoft.FusedGemm")
_OLDEST_IR_WITH_PLAIN_INITIALIZERS = 4


def _codes_read(graph: Graph, node: Node, varying: Collection[str]) -> Iterator[str]:
    for name in (name for name in node.inputs if name in varying):
        source = graph.producers.get(name)
        if source is None or node.kind in DEQUANTIZERS:
            yield name
        else:
            yield from _codes_read(graph, source, varying)


def _codes_written(graph: Graph, layer: Node) -> str:
    """The layer's own output, if nothing quantizes just that."""
    name = layer.outputs[0]
    while graph.readers[name] == 1 and (reader := next((n for n in graph.nodes if n.input(0) == name), None)):
        name = reader.outputs[0]
        if reader.kind in QUANTIZERS:
            return name
        if reader.kind not in ("Relu", "Clip"):
            break
    return layer.outputs[0]


def _cut(model: onnx.ModelProto, graph: Graph, nodes: list[Node], feeds: Mapping[str, np.ndarray]) -> bytes:
    read = dict.fromkeys(name for node in nodes for name in node.inputs if name in graph.constants)
    part = helper.make_graph(
        [node.proto for node in nodes],
        "layer",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_empty_tensor_value_info(nodes[-1].outputs[0])],
        [numpy_helper.from_array(graph.constants[name], name) for name in read],
    )
    version = max(model.ir_version, _OLDEST_IR_WITH_PLAIN_INITIALIZERS)
    return helper.make_model(part, opset_imports=model.opset_import, ir_version=version).SerializeToString()


def _read(path: Path) -> tuple[onnx.ModelProto, Graph]:
    model, initializers = read_model(path)
    return model, Graph(model.graph, {standard_domain(o.domain): o.version for o in model.opset_import}, initializers)


def cutter(path: Path) -> Callable[[Operation, Mapping[str, np.ndarray]], bytes]:
    """Makes a model of any one operator, for such inputs."""
    model, graph = _read(path)

    def cut(operation: Operation, feeds: Mapping[str, np.ndarray]) -> bytes:
        return _cut(model, graph, needed_by(operation.outputs.values(), graph.ordered_nodes, feeds)[0], feeds)

    return cut


def parts(path: Path, names: Collection[str]) -> Iterator[Part]:
    """Those of the main graph's nodes that have these names."""
    model, graph = _read(path)
    varying = varying_names(graph)
    for layer in (node for node in graph.ordered_nodes if node.name in names):
        if layer.kind in _ON_FLOATS:
            codes, output = list(_codes_read(graph, layer, varying)), _codes_written(graph, layer)
        else:
            codes, output = [name for name in layer.inputs if name in varying], layer.outputs[0]
        nodes, read = needed_by([output], graph.ordered_nodes, codes)
        inputs = list(dict.fromkeys([*codes, *sorted(read & varying)]))
        yield Part(layer.name, layer.kind, inputs, partial(_cut, model, graph, nodes))
