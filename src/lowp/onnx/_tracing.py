"""Translating as much of a model as can be, given the arrays at hand, into one graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from lowp._graph.collector import collector_paused
from lowp._graph.model import Model
from lowp._graph.primitives import DTYPES
from lowp._graph.tensor import Tensor, placeholder
from lowp.onnx._graph import Graph, needed_by
from lowp.onnx._layout import with_channels_last
from lowp.onnx._node import Node
from lowp.onnx._translate import TRANSLATORS, translate
from lowp.onnx._translate.values import Deferred, Light, NoGraphForm, NotYetKnown, Scope, known, tensor


class Program(Protocol):
    """What tracing needs of the graph that it works on."""

    graph: Graph

    def run_in_numpy(self, node: Node, inputs: list[Any]) -> dict[str, Any]: ...


class Task(NamedTuple):
    """What is left of a run."""

    nodes: list[Node]  # in order
    wanted: tuple[str, ...]
    constants: Mapping[str, Any]
    postponed: frozenset[Node] = frozenset()  # have waited once for a value, and will not again


@dataclass
class Segment:
    """A native run, and then the nodes that can run in NumPy before anything else is translated."""

    model: Model
    inputs: list[str]
    outputs: list[str]
    pinned: dict[str, np.ndarray]  # it is right only for these values
    constants: dict[str, Any]  # that the NumPy nodes read, or that are wanted
    in_numpy: list[Node]
    rest: Task
    needs: list[str]  # the arrays that `rest` reads

    def holds_for(self, arrays: Mapping[str, Any]) -> bool:
        inputs = [arrays[name] for name in self.inputs]
        return (
            all(isinstance(x, np.ndarray) for x in inputs)
            and self.model.accepts(*inputs)
            and all(np.array_equal(arrays[name], value, equal_nan=True) for name, value in self.pinned.items())
        )


def fold(program: Program, node: Node, inputs: list[Any]) -> dict[str, Any]:
    """The outputs of a node whose inputs are all constant."""
    try:
        return _translated(program.graph, node, inputs)
    except NoGraphForm:
        if node.is_random:
            raise
        return program.run_in_numpy(node, [_as_array(value) for value in inputs])


def _translated(graph: Graph, node: Node, inputs: list[Any]) -> dict[str, Any]:
    if node.kind not in TRANSLATORS or not all(isinstance(x, np.ndarray | Tensor | Deferred | None) for x in inputs):
        raise NoGraphForm
    outputs: dict[str, Any] = translate(node, inputs)
    for name, value in outputs.items():
        # Only a sole reader may take in the work of a layer, or it would be done twice.
        if isinstance(value, Deferred) and not isinstance(value, Light) and graph.readers[name] != 1:
            with node.blamed():
                outputs[name] = _simplest(value.tensor)
    return outputs


def _simplest(value: Tensor) -> Tensor | np.ndarray:
    return value if value.value is None else value.value


def _as_array(constant: Any) -> Any:
    """A constant is still a tensor if it was too large to fold."""
    return known(constant) if isinstance(constant, Tensor | Deferred) else constant


class Tracer:
    """Makes one segment. `symbols` names the sizes of an array that may vary, and has None for the others."""

    def __init__(
        self, program: Program, task: Task, arrays: Mapping[str, Any], symbols: Callable[[str], list[str | None]]
    ) -> None:
        self._program, self._task, self._arrays, self._symbols = program, task, arrays, symbols
        self._scope = Scope()
        self._values: dict[str, Any] = {"": None, **task.constants}
        self._constant_names = set(self._values)
        self._placeholders: dict[str, Tensor] = {}
        self._in_numpy: list[Node] = []
        self._postponed = set(task.postponed)
        self._from_numpy: set[str] = set()  # after this segment's native run
        self._from_later: set[str] = set()

    def segment(self) -> Segment:
        with collector_paused(), self._scope.entered():
            for node in self._task.nodes:
                self._visit(node)
            return self._finish()

    def _visit(self, node: Node) -> None:
        is_next = self._from_later.isdisjoint(node.inputs)
        if is_next and self._from_numpy.isdisjoint(node.inputs):
            try:
                return self._translate(node)
            except NoGraphForm:
                pass
            except NotYetKnown:
                is_next = node in self._task.postponed
                self._postponed.add(node)
        elif node.kind in TRANSLATORS:
            is_next = False
        if is_next:
            self._in_numpy.append(node)
        (self._from_numpy if is_next else self._from_later).update(filter(None, node.outputs))
        return None

    def _translate(self, node: Node) -> None:
        if self._constant_names.issuperset(node.inputs):
            outputs = fold(self._program, node, [self._values[name] for name in node.inputs])
            self._constant_names.update(outputs)
        elif node.kind in TRANSLATORS:
            outputs = _translated(self._program.graph, node, [self._value(name) for name in node.inputs])
            self._constant_names.update(name for name, value in outputs.items() if isinstance(value, np.ndarray))
        else:
            raise NoGraphForm
        self._values.update(outputs)

    def _value(self, name: str) -> Any:
        if name not in self._values:
            array = self._arrays[name]
            if not isinstance(array, np.ndarray) or array.dtype not in DTYPES:
                raise NoGraphForm
            trace, named = self._scope.trace, zip(self._symbols(name), array.shape, strict=True)
            shape = [size if symbol is None else trace.symbol(symbol, size) for symbol, size in named]
            self._values[name] = self._placeholders[name] = source = placeholder(name, shape, array.dtype)
            self._scope.fed[source] = array
        return self._values[name]

    def _finish(self) -> Segment:
        task, values = self._task, self._values
        wanted_later = tuple(name for name in task.wanted if name in self._from_later)
        constants = {name: values[name] for name in self._constant_names}
        # Sizes and dequantized codes are made again in later segments, whose nodes can then see through them.
        done = {name for name, value in values.items() if not isinstance(value, Light)} | self._from_numpy
        candidates = [node for node in task.nodes if not done.issuperset(node.outputs)]
        nodes, needs = needed_by(wanted_later, candidates, self._constant_names)
        read = [name for node in self._in_numpy for name in node.inputs]
        results = self._results(dict.fromkeys([*task.wanted, *read, *sorted(needs)]))
        outputs = {name: value for name, value in results.items() if isinstance(value, Tensor)}
        pinned = self._scope.pinned
        return Segment(
            Model(list(self._placeholders.values()), with_channels_last(list(outputs.values())), self._scope.trace),
            inputs=list(self._placeholders),
            outputs=list(outputs),
            pinned={name: pinned[source] for name, source in self._placeholders.items() if source in pinned},
            constants={name: value for name, value in results.items() if name not in outputs},
            in_numpy=self._in_numpy,
            rest=Task(nodes, wanted_later, constants, frozenset(self._postponed)),
            needs=sorted(needs),
        )

    def _results(self, names: Collection[str]) -> dict[str, Any]:
        """Those of `names` that this segment's graph gives, as tensors or constants."""
        results = {}
        for name in names:
            if name in self._values and name not in self._placeholders:
                value = self._values[name]
                results[name] = _simplest(tensor(value)) if isinstance(value, Deferred) else value
        return results
