"""A graph that can run: its constants folded, and its nodes ready to be translated or run in NumPy."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx

from lowp._cache import Cache
from lowp._cpu import Team
from lowp._graph.runner import MAX_REQUESTS, Arrays, Request, Segment
from lowp._graph.session import require
from lowp._graph.tensor import Source, folding_allowance
from lowp.onnx._advice import why_unsupported
from lowp.onnx._crossing import CrossingForm
from lowp.onnx._graph import Graph, needed_by
from lowp.onnx._lowp_nodes import LayerFinder
from lowp.onnx._node import Node, outer_names
from lowp.onnx._numpy.control import CONTROL
from lowp.onnx._numpy.evaluator import Operator
from lowp.onnx._numpy.operators import numpy_operator
from lowp.onnx._numpy_share import TalliedRunner, Tally
from lowp.onnx._patterns import simplified
from lowp.onnx._quantizing import rounded_weights
from lowp.onnx._refusals import Refusal, why_not_this_form
from lowp.onnx._tracing import RequestWork, RestOfRun, Tracer, fold
from lowp.onnx._translate import TRANSLATORS
from lowp.onnx._translate.rounded import Rounded
from lowp.onnx._translate.values import Scope


class Settings(NamedTuple):
    """What a session's main graph shares with the bodies of its control nodes."""

    team: Team | None
    bits: int | None
    tally: Tally


class OnnxProgram:
    """The `ModelFormat` of an ONNX graph. If it has any `refusals`, it cannot run."""

    def __init__(self, graph: Graph, settings: Settings, settled: Collection[str] = ()) -> None:
        """`settled` are the outer constants that no feed can change."""
        self.graph, self._settings = graph, settings
        self.unsettled = {*graph.inputs, *graph.outer}.difference(settled)
        self.refusals: list[Refusal] = []  # with those of its bodies
        self._rounded: dict[Node, Rounded] = {}
        self.nodes = [simplified(graph, node) for node in graph.ordered_nodes]
        self._constants: dict[str, Any] = dict(graph.constants)
        self._stored_bytes = sum(array.nbytes for array in graph.constants.values())
        self._operators: dict[Node, Operator] = {}
        self._bodies: dict[Node, dict[str, _Body]] = {}
        self._work: Cache[Request, RequestWork] = Cache(MAX_REQUESTS)
        needed = set(needed_by([port.name for port in graph.outputs], self.nodes)[0])
        with Scope().entered(), folding_allowance(self._stored_bytes):
            for node in self.nodes:
                self._load(node, node in needed)
        if settings.bits:
            self._rounded = rounded_weights(graph, self._constants, settings.bits)

    @property
    def could_round(self) -> bool:
        """Whether `bits` would apply to any of it."""
        in_bodies = (body.program.could_round for bodies in self._bodies.values() for body in bodies.values())
        return bool(rounded_weights(self.graph, self._constants, 8)) or any(in_bodies)

    def with_rounded_weights(self, node: Node, inputs: list[Any]) -> list[Any]:
        """Weights that a feed overrides are used as they are."""
        rounded = self._rounded.get(node)
        return [inputs[0], rounded, *inputs[2:]] if rounded and inputs[1] is rounded.floats else inputs

    def lowp_nodes(self) -> Iterator[str]:
        finder = LayerFinder(self.graph, self._constants)
        for node in self.graph.nodes:
            if node in self._rounded or finder.runs_on_lowp(node):
                yield node.name
            for body in self._bodies.get(node, {}).values():
                yield from body.program.lowp_nodes()

    def translate(self, task: Request | RestOfRun, arrays: Arrays) -> Segment:
        request = task if isinstance(task, Request) else task.request
        work = self._work.fetch(request, partial(self._find_work, request))
        if isinstance(task, Request):
            require(work.feeds, arrays)
            # A feed that is wanted as it is counts as read, so that a run without it finds no leg.
            live = [
                (name, len(work.readers.get(name, ())) + (name in task.wanted), CrossingForm()) for name in work.feeds
            ]
            task = RestOfRun(request, tuple(live), tuple(work.first))
        with folding_allowance(self._stored_bytes):
            return Tracer(self, work, task, arrays).segment()

    def run_in_numpy(self, number: int, arrays: Arrays) -> Arrays:
        node = self.nodes[number]
        with node.blamed():
            self._operator(node)  # before the clock starts, since it may import much
        start, busy = time.perf_counter(), time.thread_time()
        results = self.evaluate(node, [arrays[name] if name else None for name in node.inputs])
        if node.kind not in CONTROL:  # whose bodies count their own time
            # The first clock runs on while other processes do, and the second is coarse on Windows.
            self._settings.tally.add(node, min(time.perf_counter() - start, time.thread_time() - busy))
        return results

    def source(self, number: int) -> Source:
        return self.nodes[number].source

    def evaluate(self, node: Node, inputs: list[Any]) -> dict[str, Any]:
        with node.blamed(), np.errstate(all="ignore"):  # infinities are ordinary values in a model
            results = self._operator(node)(*inputs)
        named = zip(node.outputs, results, strict=False)
        return {name: np.asarray(y) if isinstance(y, np.generic) else y for name, y in named if name}

    def _load(self, node: Node, is_needed: bool) -> None:
        if not self.unsettled.isdisjoint(node.inputs):
            self.unsettled.update(filter(None, node.outputs))
        if node.kind in CONTROL:
            self._bodies[node] = {name: self._body(node, proto) for name, proto in node.subgraphs.items()}
            self.refusals += [refusal for body in self._bodies[node].values() for refusal in body.program.refusals]
        if reason := self._why_refused(node):
            self.refusals.append(Refusal(node, reason))
        # A body may never end, so it waits for a run.
        elif is_needed and node.kind not in CONTROL and all(name in self._constants for name in node.inputs if name):
            with suppress(Exception):  # a run that needs this node raises the error again
                self._constants.update(fold(self, node, [self._constants.get(name) for name in node.inputs]))

    def _why_refused(self, node: Node) -> str | None:
        if node.kind not in TRANSLATORS:
            try:
                self._operator(node)
            except NotImplementedError:
                return why_unsupported(node)
        return why_not_this_form(self.graph, self._constants, node)

    def _body(self, node: Node, proto: onnx.GraphProto) -> _Body:
        outer = {name: self._constants.get(name) for name in outer_names(proto, node.opsets)}
        constants = {name: value for name, value in outer.items() if isinstance(value, np.ndarray)}
        settled = [name for name in constants if name not in self.unsettled]
        return _Body(OnnxProgram(Graph(proto, node.opsets, constants, outer), self._settings, settled), self._settings)

    def _operator(self, node: Node) -> Operator:
        if node not in self._operators:
            is_control = node.kind in CONTROL
            self._operators[node] = partial(_control, node, self._bodies[node]) if is_control else numpy_operator(node)
        return self._operators[node]

    def _find_work(self, request: Request) -> RequestWork:
        stale = set(request.overridden)
        for node in self.nodes if stale else ():
            if not stale.isdisjoint(node.inputs):
                stale.update(filter(None, node.outputs))
        constants = {name: value for name, value in self._constants.items() if name not in stale}
        nodes, fed = needed_by(request.wanted, self.nodes, constants)
        needed = set(nodes)
        readers: dict[str, list[int]] = {}
        first = []
        for number, node in enumerate(self.nodes):
            if node in needed:
                inputs = {name for name in node.inputs if name and name not in constants}
                for name in inputs:
                    readers.setdefault(name, []).append(number)
                if inputs <= fed:
                    first.append(number)
        feeds = [name for name in (*self.graph.inputs, *self.graph.outer) if name in fed]
        return RequestWork(constants, readers, feeds, first)


class _Body:
    """A subgraph of a control node."""

    def __init__(self, program: OnnxProgram, settings: Settings) -> None:
        self.program = program
        self._runner = TalliedRunner(settings.tally, program, None, settings.team)
        self._wanted = tuple(port.name for port in program.graph.outputs)

    def run(self, outer: Mapping[str, Any], *inputs: Any) -> list[Any]:
        graph = self.program.graph
        # An outer constant is fed only if a feed has overridden it.
        names = self.program.unsettled.intersection(graph.outer)
        feeds = {name: outer[name] for name in names if not _is_same(outer[name], graph.constants.get(name))}
        feeds.update(zip(graph.inputs, inputs, strict=False))
        return self._runner.run(Request(self._wanted, frozenset(graph.constants.keys() & feeds.keys())), feeds)


def _is_same(array: Any, constant: np.ndarray | None) -> bool:
    """A plan from the cache has its own view of a constant."""
    if constant is None or not isinstance(array, np.ndarray):
        return False
    return array is constant or array.__array_interface__ == constant.__array_interface__


def _control(node: Node, bodies: Mapping[str, _Body], *inputs: Any) -> Sequence[Any]:
    own = len(inputs) - len(node.captured)
    outer = dict(zip(node.captured, inputs[own:], strict=True))
    return CONTROL[node.kind](node, {name: partial(body.run, outer) for name, body in bodies.items()}, *inputs[:own])
