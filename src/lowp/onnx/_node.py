"""One node of a model, in plain Python terms."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

Operator = Callable[..., np.ndarray]
"""Computes a node's only output from its inputs, where None stands for an omitted one."""


class Step(NamedTuple):
    """What a session runs: one node, or several fused into one."""

    node: Node
    inputs: Sequence[str]  # "" is an omitted input
    outputs: Sequence[str]
    run: Callable[..., Sequence[Any]]


class Node:
    """A private copy of a NodeProto, with the opsets that give it its meaning."""

    def __init__(self, proto: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
        self.proto = onnx.NodeProto()
        self.proto.CopyFrom(proto)
        self.proto.domain = domain = standard_domain(proto.domain)
        self.opsets = opsets
        self.kind = f"{domain}.{proto.op_type}" if domain else proto.op_type
        self.outputs = [name for name in proto.output if name]
        self.name = proto.name or next(iter(self.outputs), "")
        self.subgraphs = [attribute.g for attribute in self.proto.attribute if attribute.HasField("g")]
        captured = [name for graph in self.subgraphs for name in _outer_names(graph, opsets)]
        self.inputs: list[str] = [*proto.input, *dict.fromkeys(captured)]

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.kind})"

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        for attribute in self.proto.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def nested(self) -> Iterator[Node]:
        """This node, then those of its subgraphs at any depth."""
        yield self
        for graph in self.subgraphs:
            for proto in graph.node:
                yield from Node(proto, self.opsets).nested()


def with_omitted(inputs: Sequence[Any], count: int) -> Sequence[Any]:
    """`count` inputs, with None for those that the node leaves off the end."""
    return [*inputs, *[None] * (count - len(inputs))]


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _outer_names(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> list[str]:
    """The tensors that a subgraph reads from the graphs around it."""
    nodes = [Node(proto, opsets) for proto in graph.node]
    own = {"", *(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer)}
    own.update(name for node in nodes for name in node.outputs)
    read = [*(name for node in nodes for name in node.inputs), *(value.name for value in graph.output)]
    return [name for name in read if name not in own]
