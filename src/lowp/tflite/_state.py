"""What a model keeps from run to run. Each variable becomes a hidden input and a hidden output of the graph."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lowp._graph.primitives import INT8
from lowp._graph.tensor import Tensor, constant, placeholder
from lowp.tflite._file import Declared, File, FileOperator
from lowp.tflite._node import Unsupported

MAX_ELEMENTS = 2**24
_RESOURCE = "variable "  # starts the name of a VAR_HANDLE's variable, which all of a file's graphs share


class State(NamedTuple):
    """A run is given `before`, and leaves `after` for the next one. The first run is given `first`."""

    before: Tensor
    after: Tensor
    first: np.ndarray


def resource_name(handle: FileOperator) -> str:
    options = handle.options("VarHandleOptions")
    return f"{_RESOURCE}{options.Container() or b''!r} {options.SharedName() or b''!r}"


def state_name(graph: File, variable: Declared) -> str:
    """Unlike a resource, a variable tensor belongs to one graph."""
    return f"state {graph.number} {variable.name}"


def blank(declared: Declared | Tensor) -> np.ndarray:
    """LiteRT fills int8 with its zero point, and all other types with 0."""
    shape = tuple(map(int, declared.shape))
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"a variable may have at most {MAX_ELEMENTS} elements, not the shape {shape}")
    zero_point = declared.coding.zero_point if declared.coding and declared.dtype == INT8 else 0
    return np.full(shape, np.ravel(zero_point)[:1].astype(declared.dtype).item(), declared.dtype)


class Variables:
    """Their values at the point that translation has reached."""

    def __init__(self, file: File) -> None:
        self._file = file
        self.states: dict[str, State] = {}
        self._first_values: dict[str, np.ndarray] = {}
        self.is_initializing = False  # inside CALL_ONCE, which runs at load

    def read(self, name: str, declared: Declared) -> Tensor:
        if name not in self.states:
            first = self._first_values[name] if name in self._first_values else blank(declared)
            if self.is_initializing or (name.startswith(_RESOURCE) and not self._may_change(name)):
                return constant(first)
            self._begin(name, first)
        return self.states[name].after

    def assign(self, name: str, value: Tensor) -> None:
        if self.is_initializing:
            if value.value is None or name in self.states:
                raise Unsupported("whose first value is not constant")
            self._first_values[name] = np.array(value.value, order="C")
            return
        if name not in self.states:
            self._begin(name, self._first_values[name] if name in self._first_values else blank(value))
        before = self.states[name].before
        if (value.dtype, value.shape) != (before.dtype, before.shape):
            raise ValueError(f"a variable of {before.dtype} {before.shape} cannot become {value.dtype} {value.shape}")
        self.states[name] = self.states[name]._replace(after=value)

    def _begin(self, name: str, first: np.ndarray) -> None:
        before = placeholder(name, first.shape, first.dtype)
        self.states[name] = State(before, before, first)

    def _may_change(self, name: str) -> bool:
        """Some converters keep weights in variables, and a convolution needs them constant."""
        return name in self._assigned or None in self._assigned

    @cached_property
    def _assigned(self) -> set[str | None]:
        graphs = [self._file.graph(number) for number in range(self._file.graph_count)]
        calls = [operator for graph in graphs for operator in graph.operators if operator.kind == "CALL_ONCE"]
        initializers = {call.options("CallOnceOptions").InitSubgraphIndex() for call in calls}
        return {name for graph in graphs if graph.number not in initializers for name in _assigned_in(graph)}


def _assigned_in(graph: File) -> Iterator[str | None]:
    """None stands for a variable whose handle comes from another graph."""
    handles = [operator for operator in graph.operators if operator.kind == "VAR_HANDLE"]
    names = {index: resource_name(handle) for handle in handles for index in handle.outputs}
    for operator in graph.operators:
        if operator.kind == "ASSIGN_VARIABLE":
            yield from map(names.get, operator.inputs[:1])
