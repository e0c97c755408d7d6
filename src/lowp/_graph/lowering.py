"""From a schedule to a program: each step is prepared once for a kernel, and then lowered for each shape."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lowp._cpu import models as cpu
from lowp._graph import ops
from lowp._graph.fusion import Call
from lowp._graph.loops import Loop
from lowp._graph.places import Buffer, Place
from lowp._graph.primitives import DTYPES
from lowp._graph.schedule import Schedule
from lowp._graph.sizes import Bindings, Shape, Size, equal, form, is_zero, resolve, traced
from lowp._graph.tensor import Source
from lowp._spec.problem import Spec

_WORD = 8  # each constant's room
_DTYPE_NAMES = {dtype: dtype.name for dtype in DTYPES}  # NumPy is slow to find one

Lower: TypeAlias = Callable[[cpu.Machine, Bindings, Sequence[cpu.Late]], list[cpu.Dispatch]]
"""It takes the start of each of its step's places."""


class Prepared(NamedTuple):
    """Steps of equal `form` lower alike, but for their places' starts and their `constants`."""

    label: tuple[Source, ...]
    name: str
    lower: Lower
    places: Sequence[Place]
    constants: Sequence[cpu.Late]
    form: Hashable


class _Operator(NamedTuple):
    name: str
    lower: Callable[..., list[cpu.Dispatch]]  # of the machine, the operands and `out`
    form: Hashable = None  # None if it is like no other
    constants: Sequence[cpu.Late] = ()


class _Frame:
    """A schedule's memory and dispatches, for one value of each symbol."""

    def __init__(self, schedule: Schedule, bindings: Bindings, team: cpu.Team | None = None) -> None:
        self._bindings, self._machine = bindings, cpu.this_machine(team)
        self._starts: dict[Buffer, cpu.Late] = {}
        self._lowered: dict[Hashable, tuple[list[cpu.Late], list[cpu.Dispatch]]] = {}
        self.inputs = [self._argument(place) for place in schedule.inputs]
        self.results = [self._argument(place) for place in schedule.results]

    def _argument(self, place: Place) -> cpu.Array:
        array = cpu.Array.argument(cpu.Layout.contiguous(resolve(place.shape, self._bindings), place.dtype))
        self._starts[place.buffer] = array.start
        return array

    def _start(self, place: Place) -> cpu.Late:
        buffer = place.buffer
        if (start := self._starts.get(buffer)) is None:
            if buffer.values is None:
                start = self._starts[buffer] = cpu.Temporary(*resolve([buffer.nbytes], self._bindings))
            else:
                start = cpu.Constant(buffer.values)
        return start + sum(resolve(place.offsets, self._bindings)) if place.offsets else start

    def dispatches(self, step: Prepared) -> list[cpu.Dispatch]:
        """A model repeats its layers, so each form is lowered once, on stand-ins for its memory."""
        if step.form not in self._lowered:
            starts = [cpu.Late() for _ in step.places]
            self._lowered[step.form] = [*starts, *step.constants], step.lower(self._machine, self._bindings, starts)
        stand_ins, dispatches = self._lowered[step.form]
        replacements = dict(zip(stand_ins, [*map(self._start, step.places), *step.constants], strict=True))
        return [dispatch._replace(replacements=replacements) for dispatch in dispatches]


def _layout(place: Place, bindings: Bindings) -> cpu.Layout:
    return cpu.Layout(resolve(place.shape, bindings), resolve(place.strides, bindings), place.dtype)


def _next_column(stride: Size, dtype: np.dtype) -> str:
    return cpu.SAME if is_zero(stride) else cpu.NEXT if equal(stride, dtype.itemsize) else cpu.STRIDED


def _expression(loop: Loop, operands: Sequence[Place], axes: Sequence[Shape]) -> tuple[cpu.Expression, cpu.Constant]:
    """With its constants."""
    numbers = {term: number for number, term in enumerate(loop.terms)}
    nodes, constants, loads = [], bytearray(), 0
    for term in loop.terms:
        slot = loads if term.source else 0 if term.values is None else len(constants)
        inputs = tuple(map(numbers.__getitem__, term.inputs))
        nodes.append(cpu.Node(term.primitive, _DTYPE_NAMES[term.dtype], inputs, slot))
        loads += term.source is not None
        if term.values is not None:
            constants += term.values.tobytes().ljust(_WORD, b"\0")
    stores = [cpu.Store(numbers[term], slot) for slot, (term, _) in enumerate(loop.stores, loads)]
    accesses = [
        cpu.Access(not is_zero(row_stride), _next_column(column_stride, place.dtype))
        for place, column_stride, row_stride in zip(operands, axes[0][1:], axes[1][1:], strict=True)
    ]
    expression = cpu.Expression(tuple(nodes), tuple(stores), tuple(accesses), loop.across)
    return expression, cpu.Constant(np.frombuffer(constants, np.uint8))


def _as_transpose(loop: Loop, axes: Sequence[Shape]) -> list[Shape] | None:
    """If a loop only copies, from contiguous rows to contiguous columns, its axes with those two first."""
    if len(loop.terms) != 1 or len(loop.stores) != 1 or not loop.loads:
        return None
    size = loop.terms[0].dtype.itemsize
    columns, rows = (next((i for i, axis in enumerate(axes) if equal(axis[side], size)), None) for side in (1, 2))
    if columns is None or rows is None or columns == rows:
        return None
    return [axes[columns], axes[rows], *(axis for i, axis in enumerate(axes) if i not in (columns, rows))]


def _prepare_loop(kernel: cpu.Kernel, row_kernel: Callable[[cpu.Expression], cpu.RowKernel], loop: Loop) -> Prepared:
    operands = [*loop.loads, *(place for _, place in loop.stores)]
    axes = loop.axes(operands)
    if transposing := _as_transpose(loop, axes):
        axes, size = transposing, operands[0].dtype.itemsize
        operator = _Operator("transpose", partial(cpu.transpose.lower, kernel.isa, size), size)
    else:
        expression, constants = _expression(loop, operands, axes)
        name = "copy" if len(loop.terms) == 1 else "map" if loop.reduced is None else "reduce"
        operator = _Operator(name, partial(row_kernel(expression).lower, constants), expression, [constants])

    def lower(machine: cpu.Machine, bindings: Bindings, starts: Sequence[cpu.Late]) -> list[cpu.Dispatch]:
        return operator.lower(machine, starts, [resolve(axis, bindings) for axis in axes])

    key = operator.form, *map(form, axes)
    return Prepared(tuple(loop.label), operator.name, lower, operands, operator.constants, key)


class Lowering:
    """Constant weights are packed here, once."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self.kernel = schedule, cpu.choose_kernel(None)
        self._products: list[cpu.IntegerProduct | cpu.Convolution] = []
        self.steps: list[Prepared] = []
        numbers: dict[Hashable, int] = {}  # which hash more quickly than forms do
        prepare_loop = partial(_prepare_loop, self.kernel, cache(partial(cpu.RowKernel, self.kernel.isa)))
        for step in schedule.steps:
            prepared = prepare_loop(step) if isinstance(step, Loop) else self._prepare_call(step)
            self.steps.append(prepared._replace(form=numbers.setdefault(prepared.form, len(numbers))))

    def _product(self, call: Call, op: ops.Product) -> _Operator:
        a, b, zero_point, *_ = call.tensor.inputs
        weights = None if call.operands[1] else b.value
        known = None if zero_point.value is None else int(zero_point.value)
        example = Spec(tuple(map(traced, a.shape)), a.dtype)
        product = cpu.IntegerProduct(self.kernel, example, weights, known, op.b_zero_point, op.bias, op.output)
        self._products.append(product)
        return _Operator("product", product.lower, product.form, product.constants)

    def _convolution(self, call: Call, op: ops.Convolution) -> _Operator:
        w, zero_point = (tensor.value for tensor in call.tensor.inputs[1:])
        assert w is not None
        assert zero_point is not None
        terms: tuple[Any, ...] = int(zero_point), op.w_zero_point, op.bias, op.output
        self._products.append(cpu.Convolution(self.kernel, w, op.window, op.groups, *terms))
        return _Operator("convolution", self._products[-1].lower)

    def _operator(self, call: Call) -> _Operator:
        isa = self.kernel.isa
        match op := call.tensor.op:
            case ops.Pool():
                return _Operator(
                    "pool", lambda machine, x, out: cpu.pool.lower(isa, machine, op.kind, op.window, x, out)
                )
            case ops.Gather():
                return _Operator(
                    "gather", lambda machine, *x, out: cpu.gather.lower(isa, machine, op.axis, x[0], x[1], out)
                )
            case ops.MatMul():
                return _Operator("float product", partial(cpu.matmul.lower, isa), ops.MatMul)
            case ops.Product():
                return self._product(call, op)
            case ops.BlockProduct():
                return _Operator("block product", partial(cpu.lower_blocks, cpu.Panels(isa, op.weights, op.bias)))
            case ops.Convolution():
                return self._convolution(call, op)
        raise TypeError(f"{type(op).__name__} is not an operator of the graph")

    def _prepare_call(self, call: Call) -> Prepared:
        operator, operands = self._operator(call), (*call.operands, call.result)

        def lower(machine: cpu.Machine, bindings: Bindings, starts: Sequence[cpu.Late]) -> list[cpu.Dispatch]:
            unused = iter(starts)
            *arrays, out = (place and cpu.Array(next(unused), _layout(place, bindings)) for place in operands)
            return operator.lower(machine, *arrays, out=out)

        layouts = tuple(place and (place.dtype, form(place.shape), form(place.strides)) for place in operands)
        key = call.tensor if operator.form is None else (operator.form, layouts)
        return Prepared(call.tensor.label, operator.name, lower, [*filter(None, operands)], operator.constants, key)

    def _lower(
        self, bindings: Bindings, team: cpu.Team | None = None
    ) -> tuple[_Frame, list[list[cpu.Dispatch]], str | None]:
        frame = _Frame(self._schedule, bindings, team)
        steps = [frame.dispatches(step) for step in self.steps]
        return frame, steps, next(filter(None, (product.overflow_message for product in self._products)), None)

    def executable(self, bindings: Bindings, team: cpu.Team | None = None) -> cpu.Executable:
        frame, steps, overflow = self._lower(bindings, team)
        dispatches = [dispatch for step in steps for dispatch in step]
        return cpu.Executable(frame.inputs, frame.results, dispatches, overflow, team)

    def seconds(self, bindings: Bindings, arrays: Sequence[np.ndarray]) -> list[float] | None:
        """Of each step. None if lowp's settings changed meanwhile."""
        frame, steps, overflow = self._lower(bindings)
        return cpu.time_steps(self.kernel, frame.inputs, frame.results, steps, overflow, arrays)
