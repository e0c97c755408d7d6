"""A graph that can run: its constants folded, and a plan for each list of tensors that has been asked for."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx

from lowp.onnx._graph import Graph, needed_by
from lowp.onnx._lowp_nodes import LayerFinder
from lowp.onnx._node import Node, outer_names
from lowp.onnx._numpy.control import CONTROL
from lowp.onnx._numpy.evaluator import Operator
from lowp.onnx._numpy.operators import numpy_operator
from lowp.onnx._patterns import simplified
from lowp.onnx._plan import Plan
from lowp.onnx._tracing import Task, fold
from lowp.onnx._translate import TRANSLATORS
from lowp.onnx._translate.values import Scope

MAX_PLANS = 8


class Program:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._nodes = [simplified(graph, node) for node in graph.ordered_nodes]
        self._constants: dict[str, Any] = dict(graph.constants)
        self._overridable = frozenset(graph.constants)
        self._operators: dict[Node, Operator] = {}
        self._bodies: dict[Node, dict[str, Program]] = {}
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._lock = threading.Lock()
        with Scope().entered():
            for node in self._nodes:
                self._load(node)

    def lowp_nodes(self) -> Iterator[str]:
        finder = LayerFinder(self.graph, self._constants)
        for node in self.graph.nodes:
            if finder.runs_on_lowp(node):
                yield node.name
            for body in self._bodies.get(node, {}).values():
                yield from body.lowp_nodes()

    def plan(self, wanted: tuple[str, ...], feeds: Mapping[str, Any]) -> Plan:
        key = wanted, self._overridable.intersection(feeds)
        plan = self._plans.get(key)
        if plan is None:
            with self._lock:
                plan = self._plans.get(key) or self._new_plan(*key)
                self._plans = dict([*self._plans.items(), (key, plan)][-MAX_PLANS:])
        return plan

    def run_in_numpy(self, node: Node, inputs: list[Any]) -> dict[str, Any]:
        with node.blamed(), np.errstate(all="ignore"):  # infinities are ordinary values in a model
            results = self._operator(node)(*inputs)
        named = zip(node.outputs, results, strict=False)
        return {name: np.asarray(y) if isinstance(y, np.generic) else y for name, y in named if name}

    def _load(self, node: Node) -> None:
        if node.kind in CONTROL:
            self._bodies[node] = {name: self._body(node, proto) for name, proto in node.subgraphs.items()}
        elif node.kind not in TRANSLATORS:
            self._operator(node)  # refuses an unknown one now
        if all(name in self._constants for name in node.inputs if name):
            with suppress(Exception):  # it comes again in a run that needs this node
                self._constants.update(fold(self, node, [self._constants.get(name) for name in node.inputs]))

    def _body(self, node: Node, proto: onnx.GraphProto) -> Program:
        outer = {name: self._constants.get(name) for name in outer_names(proto, node.opsets)}
        constants = {name: value for name, value in outer.items() if isinstance(value, np.ndarray)}
        return Program(Graph(proto, node.opsets, constants, outer))

    def _operator(self, node: Node) -> Operator:
        if node not in self._operators:
            self._operators[node] = partial(self._control, node) if node.kind in CONTROL else numpy_operator(node)
        return self._operators[node]

    def _control(self, node: Node, *inputs: Any) -> Sequence[Any]:
        own = len(inputs) - len(node.captured)
        outer = dict(zip(node.captured, inputs[own:], strict=True))
        bodies = {name: partial(body._run_as_body, outer) for name, body in self._bodies[node].items()}
        return CONTROL[node.kind](node, bodies, *inputs[:own])

    def _run_as_body(self, outer: Mapping[str, Any], *inputs: Any) -> list[Any]:
        graph = self.graph
        # An outer constant is fed only if a feed has overridden it.
        feeds = {name: outer[name] for name in graph.outer if outer[name] is not graph.constants.get(name, ())}
        feeds.update(zip(graph.inputs, inputs, strict=False))
        plan = self.plan(tuple(port.name for port in graph.outputs), feeds)
        return plan.run([feeds[name] for name in plan.inputs])

    def _new_plan(self, wanted: tuple[str, ...], overridden: frozenset[str]) -> Plan:
        stale = set(overridden)
        for node in self._nodes if stale else ():
            if not stale.isdisjoint(node.inputs):
                stale.update(filter(None, node.outputs))
        constants = {name: value for name, value in self._constants.items() if name not in stale}
        nodes, fed = needed_by(wanted, self._nodes, constants)
        inputs = [name for name in (*self.graph.inputs, *self.graph.outer) if name in fed]
        return Plan(self, Task(nodes, wanted, constants), inputs)
