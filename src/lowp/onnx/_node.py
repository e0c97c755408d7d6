"""One node of a model, in plain Python terms."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import onnx

from lowp._graph.tensor import Source
from lowp._spec.checks import printable

_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")


class Node:
    """A NodeProto that nothing changes, with the opsets that give it its meaning."""

    def __init__(self, proto: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
        self.proto, self.opsets = proto, opsets
        domain = standard_domain(proto.domain)
        self.kind = f"{domain}.{proto.op_type}" if domain else proto.op_type
        self.outputs: list[str] = list(proto.output)  # "" is an omitted one, as in `inputs`
        self.name = proto.name or next(filter(None, self.outputs), "")
        self.subgraphs = {attribute.name: attribute.g for attribute in proto.attribute if attribute.HasField("g")}
        outer = [name for graph in self.subgraphs.values() for name in outer_names(graph, opsets)]
        self.captured = list(dict.fromkeys(outer))
        self.inputs: list[str] = [*proto.input, *self.captured]

    def __str__(self) -> str:
        return printable(f"node {self.name!r} ({self.kind})")

    @property
    def source(self) -> Source:
        return Source(self.name, self.kind)

    @property
    def opset(self) -> int:
        return self.opsets.get("", 0)

    @property
    def is_random(self) -> bool:
        return any(proto.op_type.startswith(_RANDOM) for proto in walk([self.proto]))

    @cached_property
    def attributes(self) -> dict[str, Any]:
        values = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in self.proto.attribute}
        return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def rewritten(self, op_type: str, inputs: Sequence[str], /, **attributes: Any) -> Node:
        """A standard operator with this node's name and outputs."""
        return Node(onnx.helper.make_node(op_type, inputs, self.outputs, self.name, **attributes), self.opsets)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """An error raised inside names this node."""
        try:
            yield
        except Exception as error:
            error.add_note(f"in {self}")
            raise


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each node, and those in its subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from walk(attribute.g.node)


def outer_names(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> list[str]:
    """The tensors that a subgraph reads from the graphs around it."""
    nodes = [Node(proto, opsets) for proto in graph.node]
    own = {"", *(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer)}
    own.update(sparse.values.name for sparse in graph.sparse_initializer)
    own.update(name for node in nodes for name in node.outputs)
    read = [*(name for node in nodes for name in node.inputs), *(value.name for value in graph.output)]
    return [name for name in read if name not in own]
