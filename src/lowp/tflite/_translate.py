"""From a file's graphs to one graph of lowp's. Loops are unrolled, and variables become inputs and outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lowp._graph.primitives import INT32
from lowp._graph.tensor import Source, Tensor, constant, labelled, placeholder
from lowp.tflite import _translators
from lowp.tflite._file import DAMAGE, Declared, File, FileOperator
from lowp.tflite._node import TfliteNode, Unsupported
from lowp.tflite._state import State, Variables, resource_name, state_name

MAX_INNER_OPERATORS = 2**16  # in all the turns of all loops
_MAX_DEPTH = 8  # of graphs that call graphs


class Translation(NamedTuple):
    tensors: dict[str, Tensor]  # all that have a value, by name
    states: dict[str, State]
    unknown: dict[str, FileOperator]  # the tensors that depend on a custom operator, each with that operator


def translate(file: File, shapes: Sequence[tuple[int, ...]], *, as_outline: bool = False) -> Translation:
    """The graph for free inputs of these shapes.

    As in LiteRT, all other shapes follow from those of the inputs, whatever the file declares. An outline goes on
    past the operators that these shapes do not suit, so it describes the model but cannot run.
    """
    inputs = {d.name: placeholder(d.name, s, d.dtype, d.coding) for d, s in zip(file.free_inputs, shapes, strict=True)}
    walk, unknown = _Walk(file, as_outline), after_custom_operators(file)
    tensors = walk.through(file, inputs, unknown)
    if walk.missing:
        listed = ", ".join(f"{form} ({count} times)" if count > 1 else form for form, count in walk.missing.items())
        raise ValueError(
            f"the model has operators that lowp.tflite does not support: {listed}. "
            "Run this model on LiteRT; lowp's docs/tflite.md lists the operators and forms that lowp has"
        )
    outputs = [file.tensors[index].name for index in file.outputs]
    if unset := [name for name in outputs if name not in tensors and name not in unknown]:
        raise ValueError(f"the model is not valid: no operator computes its outputs {unset}")
    return Translation(tensors, walk.variables.states, unknown)


def after_custom_operators(file: File) -> dict[str, FileOperator]:
    """A variable carries what it was given into the next run, so the search goes round until nothing is new."""
    causes: dict[int, FileOperator] = {}
    has_grown = any(_is_unknown(operator) for operator in file.operators)
    while has_grown:
        known = len(causes)
        for operator in file.operators:
            inherited = next((causes[index] for index in operator.inputs if index in causes), None)
            if cause := inherited or (operator if _is_unknown(operator) else None):
                causes = dict.fromkeys(_written_by(file, operator), cause) | causes
        has_grown = len(causes) > known
    return {file.tensors[index].name: cause for index, cause in causes.items()}


def _is_unknown(operator: FileOperator) -> bool:
    return operator.is_custom and operator.kind not in _translators.KINDS


def _written_by(file: File, operator: FileOperator) -> list[int]:
    """Its outputs, and the variables that it is given."""
    inputs = [index for index in operator.inputs if index >= 0]
    return operator.outputs + [i for i in inputs if file.tensors[i].is_variable or file.tensors[i].type == "resource"]


class _Walk:
    """Translates a graph's operators in order, and those of the graphs that they call."""

    def __init__(self, file: File, as_outline: bool) -> None:
        self.variables, self.missing = Variables(file), Counter[str]()
        self._as_outline = as_outline
        self._handles: list[str] = []  # a handle is a constant: the place of its variable's name here
        self._initializers: set[int] = set()
        self._depth = self._inner_operators = 0

    def through(self, graph: File, inputs: dict[str, Tensor], unknown: Mapping[str, FileOperator]) -> dict[str, Tensor]:
        tensors = {d.name: constant(d.value, coding=d.coding) for d in graph.tensors if d.value is not None} | inputs
        for declared in graph.tensors:
            if declared.is_variable and declared.name not in inputs and declared.name not in unknown:
                value = self.variables.read(state_name(graph, declared), declared)
                tensors[declared.name] = value.coded(declared.coding)
        for operator in graph.operators:
            if unknown and any(graph.tensors[index].name in unknown for index in _written_by(graph, operator)):
                continue
            outputs = [graph.tensors[index] for index in operator.outputs]
            source = Source(outputs[0].name if outputs else "", operator.kind)
            try:
                with labelled(source), np.errstate(all="ignore"):
                    tensors.update(self._results(graph, operator, tensors))
            except Unsupported as form:
                self.missing[f"{operator.kind} {form}".strip()] += 1
                tensors.update(_stand_ins(outputs))
            except DAMAGE as error:
                is_excused = self.missing or self._as_outline  # a stand-in or the shapes may be to blame
                if not is_excused:
                    raise ValueError(f"the model's {operator.kind} {source.name!r} is not valid: {error}") from error
                tensors.update(_stand_ins(outputs))
        return tensors

    def _results(self, graph: File, operator: FileOperator, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        node = _checked_node(graph, operator, tensors)
        results = CONTROL[node.kind](self, node) if node.kind in CONTROL else _translators.results(node)
        states = [graph.tensors[operator.inputs[place]] for place in _translators.STATE_INPUTS.get(node.kind, ())]
        if len(results) != len(node.outputs) + len(states):
            raise ValueError(f"it must have {len(results) - len(states)} outputs, not {len(node.outputs)}")
        pairs = zip(results, [*node.outputs, *states], strict=True)
        named = {declared.name: _translators.as_declared(y, declared) for y, declared in pairs}
        for declared in states:
            if not declared.is_variable:
                raise ValueError(f"its state, {declared.name!r}, must be a variable tensor")
            self.variables.assign(state_name(graph, declared), named[declared.name])
        return named

    def _call(self, graph: File, arguments: Sequence[Tensor]) -> list[Tensor]:
        self._inner_operators += len(graph.operators) + 1
        if self._inner_operators > MAX_INNER_OPERATORS or self._depth == _MAX_DEPTH:
            raise Unsupported(f"that runs over {MAX_INNER_OPERATORS} operators or nests over {_MAX_DEPTH} deep")
        if len(arguments) != len(graph.inputs):
            raise ValueError(f"it gives {len(arguments)} inputs to a graph of {len(graph.inputs)}")
        inputs = {graph.tensors[index].name: x for index, x in zip(graph.inputs, arguments, strict=True)}
        self._depth += 1
        try:
            tensors = self.through(graph, inputs, {})
        finally:
            self._depth -= 1
        return [tensors[graph.tensors[index].name] for index in graph.outputs]

    def call_once(self, node: TfliteNode) -> list[Tensor]:
        number = node.options("CallOnceOptions").InitSubgraphIndex()
        if number not in self._initializers:
            self._initializers.add(number)
            self.variables.is_initializing = True
            try:
                self._call(node.file.graph(number), [])
            finally:
                self.variables.is_initializing = False
        return []

    def loop(self, node: TfliteNode) -> list[Tensor]:
        options, values = node.options("WhileOptions"), node.all_inputs()
        test = node.file.graph(options.CondSubgraphIndex())
        body = node.file.graph(options.BodySubgraphIndex())
        while not self.missing:
            (goes_on,) = self._call(test, values)
            if goes_on.value is None:
                raise Unsupported("whose count of turns depends on the inputs")
            if not goes_on.value.item():
                break
            values = self._call(body, values)
        return values

    def handle(self, node: TfliteNode) -> list[Tensor]:
        self._handles.append(resource_name(node.operator))
        return [constant(len(self._handles) - 1, INT32)]

    def read(self, node: TfliteNode) -> list[Tensor]:
        return [self.variables.read(self._variable(node), node.outputs[0])]

    def assign(self, node: TfliteNode) -> list[Tensor]:
        self.variables.assign(self._variable(node), node.input(1))
        return []

    def _variable(self, node: TfliteNode) -> str:
        (number,) = node.integers(0, "handle")
        return self._handles[number]


CONTROL: dict[str, Callable[[_Walk, TfliteNode], list[Tensor]]] = {
    "ASSIGN_VARIABLE": _Walk.assign,
    "CALL_ONCE": _Walk.call_once,
    "READ_VARIABLE": _Walk.read,
    "VAR_HANDLE": _Walk.handle,
    "WHILE": _Walk.loop,
}


def _stand_ins(outputs: list[Declared]) -> dict[str, Tensor]:
    """They let translation go on, so that one error names all that is missing."""
    return {d.name: placeholder(d.name, d.shape, d.dtype, d.coding) for d in outputs if d.dtype is not None}


def _checked_node(graph: File, operator: FileOperator, tensors: dict[str, Tensor]) -> TfliteNode:
    if operator.kind not in _translators.KINDS and operator.kind not in CONTROL:
        raise Unsupported
    inputs = [None if index < 0 else graph.tensors[index] for index in operator.inputs]
    outputs = [graph.tensors[index] for index in operator.outputs]
    for declared in (*inputs, *outputs):
        if declared and (declared.dtype is None or (declared.type == "float16" and operator.kind != "DEQUANTIZE")):
            raise Unsupported(f"on {declared.type}")
    if packed := [declared.type for declared in outputs if declared.type == "int4"]:
        raise Unsupported(f"to {packed[0]}")
    if unset := [declared.name for declared in inputs if declared and declared.name not in tensors]:
        raise ValueError(f"nothing before it computes its inputs {unset}")
    is_repeated = any(declared.name in tensors and 0 not in declared.shape for declared in outputs)
    if is_repeated or not (outputs or operator.kind in CONTROL):
        raise ValueError("it has no output, or one that has a value already")
    return TfliteNode(graph, operator, [tensors[d.name] if d else None for d in inputs], outputs)
