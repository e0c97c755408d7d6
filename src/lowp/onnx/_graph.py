"""Loading a model, and what is known about its tensors before it runs."""

from __future__ import annotations

import os
import reprlib
from collections import defaultdict
from graphlib import TopologicalSorter

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from lowp.onnx._node import Node, standard_domain

ModelSource = str | os.PathLike | bytes | onnx.ModelProto


def load_model(source: ModelSource) -> onnx.ModelProto:
    """The model, with its own functions written out in place."""
    if not isinstance(source, ModelSource):
        raise TypeError(f"path_or_model must be a path, bytes or an onnx.ModelProto, not {reprlib.repr(source)}")
    described = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"
    try:
        if isinstance(source, onnx.ModelProto):
            model = source
        else:
            model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(os.fspath(source))
    except DecodeError as error:
        raise ValueError(f"path_or_model must be an ONNX model, but {described} is damaged or not one") from error
    if not model.graph.output:
        raise ValueError(f"path_or_model must be an ONNX model, but {described} holds no graph with an output")
    return onnx.inliner.inline_local_functions(model) if model.functions else model


class Graph:
    """A model's main graph. It shares nothing with the model, which the caller may go on to change."""

    def __init__(self, model: onnx.ModelProto) -> None:
        opsets = {standard_domain(opset.domain): opset.version for opset in model.opset_import}
        self.inputs = {
            value.name: onnx.TypeProto.FromString(value.type.SerializeToString()) for value in model.graph.input
        }
        self.outputs = [value.name for value in model.graph.output]
        self.constants = {tensor.name: _read(tensor.name, tensor) for tensor in model.graph.initializer}
        self.nodes: list[Node] = []
        for proto in model.graph.node:
            node = Node(proto, opsets)
            if node.kind == "Constant" and (tensor := node.attribute("value")) is not None:
                self.constants[node.outputs[0]] = _read(node.outputs[0], tensor)
            else:
                self.nodes.append(node)
        self.producers = {name: node for node in self.nodes for name in node.outputs}
        self._consumers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                self._check_defined(name, str(node))
                self._consumers[name].append(node)
        for name in self.outputs:
            self._check_defined(name, "the model's output")
        # ONNX wants nodes in order, but onnxruntime does not, so models exist that are not.
        sources = {node: [self.producers[n] for n in node.inputs if n in self.producers] for node in self.nodes}
        self.ordered_nodes = list(TopologicalSorter(sources).static_order())
        self._types = self._infer_types(opsets)

    def defines(self, name: str) -> bool:
        return name in self.producers or name in self.constants or name in self.inputs

    def only_consumer(self, name: str) -> Node | None:
        """The node that reads this tensor, if nothing else needs it."""
        consumers = self._consumers[name]
        return consumers[0] if len(consumers) == 1 and name not in self.outputs else None

    def element_type(self, name: str) -> int:
        """A TensorProto data type; UNDEFINED where unknown."""
        return self._types.get(name, onnx.TypeProto()).tensor_type.elem_type

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        """The tensor's shape, with None for whatever is unknown."""
        return declared_shape(self._types.get(name, onnx.TypeProto()))

    def _check_defined(self, name: str, reader: str) -> None:
        if name and not self.defines(name):
            raise ValueError(f"{reader} needs {name!r}, which no input, node or dense initializer of the model gives")

    def _infer_types(self, opsets: dict[str, int]) -> dict[str, onnx.TypeProto]:
        """ONNX's inference, on a copy without the weights: it is quick, and under protobuf's limit of 2 GB."""
        helper = onnx.helper
        given = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for name, value in self.constants.items()
        } | self.inputs
        nodes = [node.proto for node in self.ordered_nodes if node.proto.domain in opsets and not node.subgraphs]
        graph = helper.make_graph(nodes, "types", [helper.make_value_info(*item) for item in given.items()], [])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*item) for item in opsets.items()])
        return {value.name: value.type for value in onnx.shape_inference.infer_shapes(model).graph.value_info} | given


def declared_shape(declared: onnx.TypeProto) -> tuple[int | None, ...] | None:
    if not declared.tensor_type.HasField("shape"):
        return None
    # Some exporters write -1 for a free size.
    return tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in declared.tensor_type.shape.dim
    )


def _read(name: str, tensor: onnx.TensorProto) -> np.ndarray:
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ValueError(f"path_or_model keeps {name!r} in an external file that is not loaded; pass the model's path")
    return onnx.numpy_helper.to_array(tensor)
