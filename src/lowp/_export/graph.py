"""A session's own graph at fixed sizes, so that an exported model has the session's bits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from lowp._cpu import models as cpu
from lowp._graph.model import Model
from lowp._graph.primitives import DTYPES
from lowp._graph.rewriting import rewritten, with_sizes
from lowp._graph.runner import Request, Route, Runner
from lowp._graph.session import BaseSession, Port
from lowp._graph.sizes import value_of
from lowp._graph.tensor import Tensor, constant, placeholder

Sizes = Mapping[str, tuple[int, ...]]  # by name: a free size, or an input's whole shape
_MOST_NAMED = 5


class FixedGraph(NamedTuple):
    """The model takes the inputs and then the variables, which it changes in place."""

    inputs: list[Port]
    outputs: list[Port]
    first_values: list[np.ndarray]  # of the variables
    model: Model

    def plan(self, kernel: cpu.Kernel, machine: cpu.Machine) -> cpu.ModelPlan:
        arguments = [_blank(x.shape, x.dtype) for x in self.model.inputs]
        return self.model.plan(arguments, kernel, machine, in_place=len(self.first_values))


def _blank(shape: Sequence[int], dtype: np.dtype | None) -> np.ndarray:
    return np.broadcast_to(np.ones((), dtype), shape)


def input_shapes(ports: Sequence[Port], sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """A size that one input is given holds for all that share its name. A free first axis is 1 by default."""
    free = [size for port in ports for size in port.shape or () if isinstance(size, str)]
    known = list(dict.fromkeys([*free, *(port.name for port in ports)]))
    if unknown := [name for name in sizes if name not in known]:
        raise ValueError(f"--size names {unknown[0]!r}, which is no input, nor a free size; choose from {known}")
    whole = {port.name: sizes[port.name] for port in ports if port.name in sizes}
    named: dict[str | None, int] = {}
    for port in ports:
        pairs = zip(port.shape or (), whole.get(port.name, ()), strict=False)
        named |= {name: size for name, size in pairs if isinstance(name, str)}
    for name in sizes.keys() - whole.keys():
        if len(sizes[name]) != 1:
            raise ValueError(f"--size {name} is one axis, so it takes one number, not {_spelled(sizes[name])}")
        named[name] = sizes[name][0]
    return {
        port.name: _checked(port, whole[port.name]) if port.name in whole else _shape(port, named) for port in ports
    }


def _spelled(shape: Sequence[int | str | None]) -> str:
    return "x".join("N" if size is None else str(size) for size in shape)


def _checked(port: Port, shape: tuple[int, ...]) -> tuple[int, ...]:
    if port.shape is not None:
        pairs = zip(port.shape, shape, strict=False)
        if len(shape) != len(port.shape) or any(isinstance(wanted, int) and wanted != size for wanted, size in pairs):
            raise ValueError(f"--size {port.name} must fit {_spelled(port.shape)}, but is {_spelled(shape)}")
    return shape


def _shape(port: Port, named: Mapping[str | None, int]) -> tuple[int, ...]:
    if port.shape is None:
        raise ValueError(f"the model gives its input {port.name!r} no shape; add one, like --size {port.name}=1x128")
    shape = []
    for axis, size in enumerate(port.shape):
        if not isinstance(size, int) and size not in named and (axis or len(port.shape) == 1):
            example = f"{size}=128" if size else f"{port.name}={_spelled(port.shape)}, with a number for each N"
            raise ValueError(
                f"axis {axis} of the input {port.name!r} has no fixed size; add one, like --size {example}"
            )
        shape.append(size if isinstance(size, int) else named.get(size, 1))
    return tuple(shape)


def _check_is_native(runner: Runner, route: Route) -> None:
    def listed(nodes: Sequence[int]) -> str:
        names = [f"{name!r} ({kind})" for name, kind in map(runner.source, nodes[:_MOST_NAMED])]
        return ", ".join(names) + (f" and {len(nodes) - len(names)} more" if len(nodes) > len(names) else "")

    if route.in_numpy:
        raise ValueError(
            f"only native steps can be exported, but the model runs {listed(route.in_numpy)} in NumPy; "
            "cut the model before such a node, or replace it"
        )
    if route.rest is not None:
        raise ValueError(
            f"only fixed sizes can be exported, but the step {listed(route.waiting)} is shaped by values from the "
            "run; cut the model before it, or make those values constant"
        )
    if shaping := [*route.pinned, *(name for name, _ in route.numbers)]:
        raise ValueError(
            f"only fixed sizes can be exported, but the values of the input {shaping[0]!r} shape the model's steps; "
            "make it a constant of the model"
        )


def _check_dtype(role: str, port: Port) -> None:
    if port.dtype is None or port.dtype.kind not in "biuf":
        raise ValueError(f"the {role} {port.name!r} is a {port.type}, but only tensors of numbers can be exported")


def _with_shapes(ports: Sequence[Port], tensors: Sequence[Tensor]) -> list[Port]:
    return [port._replace(shape=list(x.shape), dtype=x.dtype) for port, x in zip(ports, tensors, strict=False)]


def fixed_graph(session: BaseSession, sizes: Sizes) -> FixedGraph:
    ports, results = session.get_inputs(), session.get_outputs()
    for port in ports:
        _check_dtype("input", port)
    shapes = input_shapes(ports, sizes)
    feeds = {port.name: _blank(shapes[port.name], port.dtype) for port in ports}
    (route, model), arguments = session._runner.segment(Request(tuple(port.name for port in results)), feeds)
    _check_is_native(session._runner, route)

    # The session's graph leaves out the inputs that nothing reads, and the outputs that need no work.
    given: dict[str, Tensor] = {name: placeholder(name, x.shape, x.dtype) for name, x in feeds.items()}
    given |= zip(route.inputs, model.inputs, strict=True)
    made = dict(zip(route.outputs, model.outputs, strict=True))
    for port in results:
        if port.name not in made:
            value = route.constants.get(port.name, given.get(port.name))
            if getattr(value, "dtype", None) not in DTYPES:
                raise ValueError(f"the output {port.name!r} is a {port.type}, which no native step can write")
            made[port.name] = value if isinstance(value, Tensor) else constant(value)
    inputs = [given[name] for name in (*feeds, *route.state)]
    outputs = [made[name] for name in (*(port.name for port in results), *route.state)]

    symbols = model.bind(arguments)
    assert symbols is not None
    fix = partial(with_sizes, partial(value_of, bindings=symbols))
    # What fixed sizes make constant, such as a mask, can be far larger than the code that computes it.
    tensors = rewritten([*inputs, *outputs], fix, folds=False)
    inputs, outputs = tensors[: len(inputs)], tensors[len(inputs) :]
    first_values = list(route.state.values())
    return FixedGraph(_with_shapes(ports, inputs), _with_shapes(results, outputs), first_values, Model(inputs, outputs))
