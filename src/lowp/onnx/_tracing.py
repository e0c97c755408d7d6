"""Translating as much of a model as can be, given the arrays at hand, into one segment.

The shapes that a NumPy node gives are known only once it has run, so what follows it waits for a later segment. Each
segment visits only the nodes that become ready in it, so the time grows with the graph and not with its square.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from lowp._graph.model import Model
from lowp._graph.operators.dense import with_siblings_joined
from lowp._graph.runner import Route, Segment
from lowp._graph.tensor import Tensor
from lowp.onnx._crossing import Crossing, CrossingForm
from lowp.onnx._folding import is_small_enough
from lowp.onnx._graph import Graph
from lowp.onnx._halves import narrowed_outputs, widened_inputs
from lowp.onnx._layout import with_channels_last
from lowp.onnx._node import Node
from lowp.onnx._translate import TRANSLATORS, translate
from lowp.onnx._translate.values import Deferred, Light, NoGraphForm, NotYetKnown, Scope


class Traceable(Protocol):
    """What tracing needs of the graph that it works on."""

    graph: Graph
    nodes: list[Node]

    def with_rounded_weights(self, node: Node, inputs: list[Any]) -> list[Any]: ...

    def evaluate(self, node: Node, inputs: list[Any]) -> dict[str, Any]: ...


class RequestWork(NamedTuple):
    """All that one request needs. A node goes by its number."""

    constants: Mapping[str, Any]
    readers: Mapping[str, Sequence[int]]  # of each tensor that is not constant
    feeds: list[str]
    first: list[int]  # the nodes that read only feeds and constants


class RestOfRun(NamedTuple):
    """What is left of a run."""

    request: Any
    live: tuple[tuple[str, int, CrossingForm], ...]  # each tensor at hand, and how many nodes have yet to read it
    ready: tuple[int, ...]
    postponed: frozenset[int] = frozenset()  # have waited once for a value, and will not again


def fold(program: Traceable, node: Node, inputs: list[Any]) -> dict[str, Any]:
    """The outputs of a node whose inputs are all constant. NoGraphForm means that it must wait for a run."""
    try:
        return _translated(program, node, inputs)
    except NoGraphForm:
        arrays = [_simplest(value.tensor) if isinstance(value, Deferred) else value for value in inputs]
        if node.is_random or any(isinstance(value, Tensor) for value in arrays):  # which was too large to fold
            raise
        if not is_small_enough(node, arrays):
            raise
        return program.evaluate(node, arrays)


def _translated(program: Traceable, node: Node, inputs: list[Any]) -> dict[str, Any]:
    if node.kind not in TRANSLATORS or not all(isinstance(x, np.ndarray | Tensor | Deferred | None) for x in inputs):
        raise NoGraphForm
    outputs: dict[str, Any] = translate(node, widened_inputs(node, program.with_rounded_weights(node, inputs)))
    for name, value in outputs.items():
        # Only a sole reader may take in the work of a layer, or it would be done twice.
        if isinstance(value, Deferred) and not isinstance(value, Light) and program.graph.readers[name] != 1:
            with node.blamed():
                outputs[name] = _simplest(value.tensor)
    return narrowed_outputs(node, inputs, outputs)


def _simplest(value: Tensor) -> Tensor | np.ndarray:
    return value if value.value is None else value.value


class Tracer:
    """Makes one segment."""

    def __init__(self, program: Traceable, work: RequestWork, task: RestOfRun, arrays: Mapping[str, Any]) -> None:
        self._program = program
        self._work = work
        self._task = task
        self._scope = Scope()
        self._wanted = dict.fromkeys(task.request.wanted)
        self._crossing = Crossing(program.graph, self._scope, arrays, {name: form for name, _, form in task.live})
        self._unread = {name: readers for name, readers, _ in task.live}
        self._values: dict[str, Any] = {"": None}  # those that this segment makes
        self._ready = sorted(task.ready)  # a heap
        self._waiting: list[int] = []  # for a later segment
        self._missing: dict[int, int] = {}  # how many of its inputs a node still lacks
        self._postponed = set(task.postponed)
        self._in_numpy: list[int] = []
        self._from_numpy: set[str] = set()  # the tensors that NumPy gives, after this segment's native run

    def segment(self) -> Segment:
        with self._scope.entered():
            while self._ready:
                self._visit(heapq.heappop(self._ready))
            return self._finish()

    def _visit(self, number: int) -> None:
        """Translates a node, or leaves it to NumPy, or leaves it for a later segment."""
        node = self._program.nodes[number]
        # A node that reads a result from NumPy can be translated only once that has its shape.
        must_wait = node.kind in TRANSLATORS
        if self._from_numpy.isdisjoint(node.inputs):
            try:
                self._values.update(self._translate(node))
                self._pass(node)
                return
            except NoGraphForm:
                must_wait = False
            except NotYetKnown:
                must_wait = number not in self._task.postponed
                self._postponed.add(number)
        if must_wait:
            self._waiting.append(number)
        else:
            self._in_numpy.append(number)
            self._from_numpy.update(filter(None, node.outputs))
            self._pass(node)

    def _translate(self, node: Node) -> dict[str, Any]:
        if all(map(self._is_constant, node.inputs)):
            return fold(self._program, node, list(map(self._value, node.inputs)))
        if node.kind not in TRANSLATORS:
            raise NoGraphForm
        return _translated(self._program, node, list(map(self._value, node.inputs)))

    def _is_constant(self, name: str) -> bool:
        if name in self._values:
            return not isinstance(self._values[name], Tensor | Deferred)
        return name in self._work.constants or self._crossing.is_constant(name)

    def _value(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        return self._work.constants[name] if name in self._work.constants else self._crossing.arriving(name)

    def _pass(self, node: Node) -> None:
        """Notes that a node has read its inputs, and finds those that its outputs make ready."""
        for name in self._unread.keys() & node.inputs:
            self._unread[name] -= 1
        for name in filter(None, node.outputs):
            readers = self._work.readers.get(name, ())
            self._unread[name] = len(readers)
            for reader in readers:
                if reader in self._missing:
                    self._missing[reader] -= 1
                else:
                    inputs = set(self._program.nodes[reader].inputs)
                    self._missing[reader] = sum(x in self._work.readers and x not in self._unread for x in inputs)
                if not self._missing[reader]:
                    heapq.heappush(self._ready, reader)

    def _rest(self, at_hand: list[str]) -> tuple[RestOfRun, tuple[str, ...]]:
        """Sends out what later segments read. Gives their task, and the names of the arrays to keep for it."""
        live = []
        kept = list(at_hand)
        for name, readers in self._unread.items():
            if not readers and name not in self._wanted:
                continue
            if readers and name in self._values:
                form = self._crossing.send(name, self._values[name])
            else:
                form = self._crossing.form_of(name)
            live.append((name, readers, form))
            if readers:
                kept += form.names(name)
        waiting = tuple(sorted(self._waiting))
        postponed = frozenset(self._postponed.intersection(waiting))
        return RestOfRun(self._task.request, tuple(sorted(live)), waiting, postponed), tuple(dict.fromkeys(kept))

    def _finish(self) -> Segment:
        crossing, task = self._crossing, self._task
        at_hand = [name for name in self._wanted if name in self._unread or not self._waiting]
        read_in_numpy = [name for number in self._in_numpy for name in self._program.nodes[number].inputs if name]
        for name in dict.fromkeys([*at_hand, *read_in_numpy]):
            if name in self._values or name in self._work.constants or crossing.is_in_parts(name):
                crossing.send_whole(name, self._value(name))
        rest, kept = self._rest(at_hand) if self._waiting else (None, ())
        route = Route(
            inputs=tuple(crossing.inputs),
            outputs=tuple(crossing.outputs),
            needs=frozenset(part for name, readers, form in task.live for part in form.names(name) if readers),
            numbers=crossing.numbers(),
            pinned=crossing.pinned(),
            constants=crossing.constants,
            in_numpy=tuple(self._in_numpy),
            rest=rest,
            waiting=tuple(self._waiting),
            kept=kept,
        )
        outputs = with_channels_last(with_siblings_joined(list(crossing.outputs.values())))
        return Segment(route, Model(list(crossing.inputs.values()), outputs, self._scope.trace, crossing.symbols()))
