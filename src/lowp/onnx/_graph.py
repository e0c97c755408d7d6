"""One graph of a model, the main one or a node's: its nodes in order, and which of them give and read each tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

import numpy as np
import onnx

from lowp._graph.session import Port
from lowp._spec.checks import printable
from lowp.onnx._node import Node, standard_domain
from lowp.onnx._tensors import numpy_dtype, sparse_to_array, to_array

_TYPE_ATTRIBUTES = ("dtype", "output_datatype", "output_dtype", "precision", "stash_type", "to")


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
        for sparse in proto.sparse_initializer:
            self.constants[sparse.values.name] = sparse_to_array(sparse.values.name, sparse)
        self.nodes: list[Node] = []
        for entry in proto.node:
            if (value := _constant(entry)) is not None:
                self.constants[entry.output[0]] = value
            else:
                self.nodes.append(Node(entry, opsets))
                _check_types(self.nodes[-1])
        self.producers = {name: node for node in self.nodes for name in node.outputs if name}
        self.names = {*self.producers, *self.constants, *self.inputs, *outer}
        self.readers = Counter(name for node in self.nodes for name in node.inputs)
        self.readers.update(port.name for port in self.outputs)
        for name in self.readers.keys() - self.names - {""}:
            reader = next((str(node) for node in self.nodes if name in node.inputs), "the model's output")
            raise ValueError(f"{reader} needs {name!r}, which no input, node or initializer of the model gives")
        self.ordered_nodes = self._in_order()

    def _in_order(self) -> list[Node]:
        """ONNX wants nodes in order, but onnxruntime does not, so models exist that are not."""
        places = {node: place for place, node in enumerate(self.nodes)}
        sources = {node: [self.producers[name] for name in node.inputs if name in self.producers] for node in places}
        if all(places[source] < place for node, place in places.items() for source in sources[node]):
            return list(self.nodes)
        try:
            return list(TopologicalSorter(sources).static_order())
        except CycleError as error:
            raise ValueError(f"the model is not valid: {error.args[1][0]} depends on its own output") from None


def needed_by(names: Iterable[str], nodes: list[Node], given: Collection[str] = ()) -> tuple[list[Node], set[str]]:
    """Those of `nodes`, which are in order, that `names` depend on, and the other tensors that are then read."""
    missing, chosen = {name for name in names if name not in given}, []
    for node in reversed(nodes):
        if not missing.isdisjoint(node.outputs):
            chosen.append(node)
            missing.difference_update(node.outputs)
            missing.update(name for name in node.inputs if name and name not in given)
    return chosen[::-1], missing


def _constant(proto: onnx.NodeProto) -> np.ndarray | None:
    """The value of a Constant node that holds a tensor."""
    if proto.op_type != "Constant" or standard_domain(proto.domain):
        return None
    if len(proto.attribute) != 1 or len(proto.output) != 1:
        raise ValueError(f"the model is not valid: its Constant {list(proto.output)} needs one value and one output")
    (attribute,) = proto.attribute
    (name,) = proto.output
    if attribute.name == "sparse_value":
        return sparse_to_array(name, attribute.sparse_tensor)
    return to_array(name, attribute.t) if attribute.name == "value" else None


def _check_types(node: Node) -> None:
    for attribute in node.proto.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i:
            numpy_dtype(attribute.i, f"the attribute {attribute.name!r} of {node}")


def _port(value: onnx.ValueInfoProto) -> Port:
    declared, owner = value.type.tensor_type, repr(value.name)
    shape = list(map(_size, declared.shape.dim)) if declared.HasField("shape") else None
    dtype = numpy_dtype(declared.elem_type, owner) if declared.elem_type else None
    return Port(value.name, shape, _type_name(value.type, owner), dtype)


def _size(declared: onnx.TensorShapeProto.Dimension) -> int | str | None:
    is_fixed = declared.HasField("dim_value") and declared.dim_value >= 0  # some exporters write -1 for a free size
    return declared.dim_value if is_fixed else printable(str(declared.dim_param)) or None


def _type_name(declared: onnx.TypeProto, owner: str) -> str:
    """The type's name, as onnxruntime spells it."""
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type, owner)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type, owner)})"
        case "map_type":
            key = _element_name(declared.map_type.key_type, owner)
            return f"map({key},{_type_name(declared.map_type.value_type, owner)})"
    return f"tensor({_element_name(declared.tensor_type.elem_type, owner)})"


def _element_name(element: int, owner: str) -> str:
    if element:
        numpy_dtype(element, owner)  # refuses an unknown one
    return onnx.TensorProto.DataType.Name(element).lower()
