"""The operators of an ONNX graph. In QDQ form, each takes in the nodes that dequantize for it and quantize after it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx

from lowp._graph.session import BaseSession
from lowp._operations import NoArithmetic, Operation, Operations, roles
from lowp.onnx._graph import Graph
from lowp.onnx._layer_terms import ROLES, arithmetic
from lowp.onnx._node import Node
from lowp.onnx._translate.codes import DEQUANTIZERS, QUANTIZERS

_ACTIVATIONS = ("Relu", "Clip")


def varying_names(graph: Graph) -> set[str]:
    """The tensors that depend on a feed."""
    varying = graph.inputs.keys() - graph.constants.keys()
    for node in graph.ordered_nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(filter(None, node.outputs))
    return varying


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    is_message = hasattr(value[0] if isinstance(value, list) and value else value, "SerializeToString")
    return None if is_message else value


class OnnxOperations(Operations):
    """`session` has loaded `graph`. It says which nodes multiply integers, and works out the constants."""

    def __init__(self, graph: Graph, session: BaseSession) -> None:
        self._graph = graph
        self._session = session
        self._varying = varying_names(graph)
        self._products = set(session.lowp_nodes)
        self._readers: dict[str, list[Node]] = {}
        for node in graph.ordered_nodes:
            self._readers.setdefault(node.input(0), []).append(node)

    def varies(self, name: str) -> bool:
        return name in self._varying

    def constant(self, name: str) -> np.ndarray:
        if name in self._varying:
            raise NoArithmetic
        known = self._graph.constants
        return known[name] if name in known else np.asarray(self._session.run([name], {})[0])

    def __iter__(self) -> Iterator[Operation]:
        taken: set[Node] = set()
        results = {port.name for port in self._graph.outputs}
        for node in self._graph.ordered_nodes:
            is_folded = node.kind in DEQUANTIZERS and node.outputs[0] not in results
            is_needed = self._is_product(node) or not self._varying.isdisjoint(node.outputs)
            if is_needed and not is_folded and node not in taken:
                tail = self._tail(node)
                taken.update(tail)
                yield self._operation(node, tail)

    def _is_product(self, node: Node) -> bool:
        return node.name in self._products and node.proto.op_type in ROLES

    def _tail(self, node: Node) -> list[Node]:
        """The quantizer of a node's result, after any activation, if nothing else reads their inputs."""
        tail = [node]
        while len(node.outputs) == 1 and node.kind not in QUANTIZERS and len(tail) < 3:
            name = tail[-1].outputs[0]
            if self._graph.readers[name] != 1 or name not in self._readers:
                break
            tail.append(self._readers[name][0])
            if tail[-1].kind in QUANTIZERS:
                return tail[1:]
            if tail[-1].kind not in _ACTIVATIONS:
                break
        return []

    def _coding(self, scale: str, zero_point: str) -> tuple[Any, Any] | None:
        known = self._graph.constants
        if scale in known and (not zero_point or zero_point in known):
            return known[scale], known.get(zero_point, 0)
        return None

    def _operation(self, node: Node, tail: list[Node]) -> Operation:
        inputs = roles("input", node.inputs)
        product = None
        codings = {}
        outputs = roles("output", (tail[-1] if tail else node).outputs)
        if self._is_product(node):
            given = {role: name for role, name in zip(ROLES[node.proto.op_type], node.inputs, strict=False) if name}
            product = partial(arithmetic, self._graph, node, tail)
            inputs = {role: name for role, name in given.items() if not role.endswith(("_scale", "_zero_point"))}
            for role in (*inputs, "output"):
                codings[role] = self._coding(given.get(f"{role}_scale", ""), given.get(f"{role}_zero_point", ""))
        elif node.kind in (*QUANTIZERS, *DEQUANTIZERS):
            codings["output" if node.kind in QUANTIZERS else "input"] = self._coding(node.input(1), node.input(2))
        for role, name in inputs.items():
            if (source := self._graph.producers.get(name)) and source.kind in DEQUANTIZERS:
                inputs[role] = source.input(0)
                codings[role] = self._coding(source.input(1), source.input(2))
        parameters = {name: _plain(value) for name, value in node.attributes.items()}
        if tail:
            codings["output"] = self._coding(tail[-1].input(1), tail[-1].input(2))
        if len(tail) > 1:
            parameters["activation"] = tail[0].kind
            parameters |= {f"activation_{name}": value for name, value in tail[0].attributes.items()}
            bounds = zip(("activation_min", "activation_max"), tail[0].inputs[1:], strict=False)
            inputs |= {role: name for role, name in bounds if name}
        constant = {role: coding for role, coding in codings.items() if coding}
        return Operation(node.name, node.kind, inputs, outputs, parameters, constant, product)
