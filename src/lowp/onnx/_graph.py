"""One graph of a model, the main one or a node's: its nodes in order, and which of them give and read each tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from graphlib import TopologicalSorter

import numpy as np
import onnx

from lowp._graph.session import Port
from lowp._spec.checks import printable
from lowp.onnx._node import Node
from lowp.onnx._reading import to_array


class Graph:
    """`outer` are the names that it may read from the graphs around it."""

    def __init__(
        self,
        proto: onnx.GraphProto,
        opsets: Mapping[str, int],
        constants: Mapping[str, np.ndarray],
        outer: Collection[str] = (),
    ) -> None:
        self.outer = tuple(outer)
        self.inputs = {value.name: _port(value) for value in proto.input}
        self.outputs = [_port(value) for value in proto.output]
        self.constants = {**constants, **{tensor.name: to_array(tensor.name, tensor) for tensor in proto.initializer}}
        self.nodes: list[Node] = []
        for entry in proto.node:
            if entry.op_type == "Constant" and not entry.domain and [a.name for a in entry.attribute] == ["value"]:
                self.constants[entry.output[0]] = to_array(entry.output[0], entry.attribute[0].t)
            else:
                self.nodes.append(Node(entry, opsets))
        self.producers = {name: node for node in self.nodes for name in node.outputs if name}
        self.names = {*self.producers, *self.constants, *self.inputs, *outer}
        self.readers = Counter(name for node in self.nodes for name in node.inputs)
        self.readers.update(port.name for port in self.outputs)
        for name in self.readers.keys() - self.names - {""}:
            reader = next((str(node) for node in self.nodes if name in node.inputs), "the model's output")
            raise ValueError(f"{reader} needs {name!r}, which no input, node or dense initializer of the model gives")
        self.ordered_nodes = self._in_order()

    def _in_order(self) -> list[Node]:
        """ONNX wants nodes in order, but onnxruntime does not, so models exist that are not."""
        places = {node: place for place, node in enumerate(self.nodes)}
        sources = {node: [self.producers[name] for name in node.inputs if name in self.producers] for node in places}
        if all(places[source] < place for node, place in places.items() for source in sources[node]):
            return list(self.nodes)
        return list(TopologicalSorter(sources).static_order())


def needed_by(names: Iterable[str], nodes: list[Node], given: Collection[str] = ()) -> tuple[list[Node], set[str]]:
    """Those of `nodes`, which are in order, that `names` depend on, and the other tensors that are then read."""
    missing, chosen = {name for name in names if name not in given}, []
    for node in reversed(nodes):
        if not missing.isdisjoint(node.outputs):
            chosen.append(node)
            missing.difference_update(node.outputs)
            missing.update(name for name in node.inputs if name and name not in given)
    return chosen[::-1], missing


def _port(value: onnx.ValueInfoProto) -> Port:
    declared = value.type.tensor_type
    shape = list(map(_size, declared.shape.dim)) if declared.HasField("shape") else None
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type) if declared.elem_type else None
    return Port(value.name, shape, _type_name(value.type), dtype)


def _size(declared: onnx.TensorShapeProto.Dimension) -> int | str | None:
    is_fixed = declared.HasField("dim_value") and declared.dim_value >= 0  # some exporters write -1 for a free size
    return declared.dim_value if is_fixed else printable(str(declared.dim_param)) or None


def _type_name(declared: onnx.TypeProto) -> str:
    """As onnxruntime spells it."""
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element_name(declared.map_type.key_type)},{_type_name(declared.map_type.value_type)})"
    return f"tensor({_element_name(declared.tensor_type.elem_type)})"


def _element_name(element: int) -> str:
    return onnx.TensorProto.DataType.Name(element).lower()
