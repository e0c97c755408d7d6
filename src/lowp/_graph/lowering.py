"""From a schedule to a program: each step is prepared once for a kernel, and then lowered for each shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lowp._cpu import models as cpu
from lowp._graph import ops
from lowp._graph.fusion import Call
from lowp._graph.loops import Loop
from lowp._graph.places import Buffer, Place, equal, is_zero
from lowp._graph.schedule import Schedule
from lowp._graph.sizes import Bindings, Shape, Size, resolve
from lowp._graph.tensor import Source

_WORD = 8  # each constant's room


class Frame:
    """A schedule's memory, for one value of each symbol."""

    def __init__(self, schedule: Schedule, bindings: Bindings) -> None:
        self.bindings, self.machine = bindings, cpu.this_machine()
        self._starts: dict[Buffer, cpu.Late] = {}
        self.inputs = [self._argument(place) for place in schedule.inputs]
        self.results = [self._argument(place) for place in schedule.results]

    def _argument(self, place: Place) -> cpu.Array:
        array = cpu.Array.argument(cpu.Layout.contiguous(resolve(place.shape, self.bindings), place.dtype))
        self._starts[place.buffer] = array.start
        return array

    def start(self, place: Place) -> cpu.Late:
        buffer = place.buffer
        if (start := self._starts.get(buffer)) is None:
            is_constant = buffer.values is not None
            start = (
                cpu.Constant(buffer.values) if is_constant else cpu.Temporary(*resolve([buffer.nbytes], self.bindings))
            )
            self._starts[buffer] = start
        return start + sum(resolve(place.offsets, self.bindings)) if place.offsets else start

    def array(self, place: Place) -> cpu.Array:
        shape, strides = resolve(place.shape, self.bindings), resolve(place.strides, self.bindings)
        return cpu.Array(self.start(place), cpu.Layout(shape, strides, place.dtype))


Lower: TypeAlias = Callable[[Frame], list[cpu.Dispatch]]


class Prepared(NamedTuple):
    label: tuple[Source, ...]
    name: str
    lower: Lower


def _next_column(stride: Size, dtype: np.dtype) -> str:
    return cpu.SAME if is_zero(stride) else cpu.NEXT if equal(stride, dtype.itemsize) else cpu.STRIDED


def _expression(loop: Loop, operands: Sequence[Place], axes: Sequence[Shape]) -> tuple[cpu.Expression, np.ndarray]:
    """With its constants."""
    numbers = {term: number for number, term in enumerate(loop.terms)}
    nodes, constants, loads = [], bytearray(), 0
    for term in loop.terms:
        slot = loads if term.source else 0 if term.values is None else len(constants)
        nodes.append(cpu.Node(term.primitive, term.dtype.name, tuple(numbers[source] for source in term.inputs), slot))
        loads += term.source is not None
        if term.values is not None:
            constants += term.values.tobytes().ljust(_WORD, b"\0")
    stores = [cpu.Store(numbers[term], slot) for slot, (term, _) in enumerate(loop.stores, loads)]
    accesses = [
        cpu.Access(not is_zero(row_stride), _next_column(column_stride, place.dtype))
        for place, column_stride, row_stride in zip(operands, axes[0][1:], axes[1][1:], strict=True)
    ]
    return cpu.Expression(tuple(nodes), tuple(stores), tuple(accesses), loop.across), np.frombuffer(constants, np.uint8)


def _as_transpose(loop: Loop, axes: Sequence[Shape]) -> list[Shape] | None:
    """If a loop only copies, from contiguous rows to contiguous columns, its axes with those two first."""
    if len(loop.terms) != 1 or len(loop.stores) != 1 or not loop.loads:
        return None
    size = loop.terms[0].dtype.itemsize
    columns, rows = (next((i for i, axis in enumerate(axes) if equal(axis[side], size)), None) for side in (1, 2))
    if columns is None or rows is None or columns == rows:
        return None
    return [axes[columns], axes[rows], *(axis for i, axis in enumerate(axes) if i not in (columns, rows))]


def _prepare_loop(kernel: cpu.Kernel, loop: Loop) -> Prepared:
    operands = [*loop.loads, *(place for _, place in loop.stores)]
    axes = loop.axes(operands)
    operator: Callable[..., list[cpu.Dispatch]]
    if transposing := _as_transpose(loop, axes):
        name, axes, operator = (
            "transpose",
            transposing,
            partial(cpu.transpose.lower, kernel.isa, operands[0].dtype.itemsize),
        )
    else:
        operator = cpu.RowKernel(kernel.isa, *_expression(loop, operands, axes)).lower
        name = "copy" if len(loop.terms) == 1 else "map" if loop.reduced is None else "reduce"

    def lower(frame: Frame) -> list[cpu.Dispatch]:
        starts = [frame.start(place) for place in operands]
        return operator(frame.machine, starts, [resolve(axis, frame.bindings) for axis in axes])

    return Prepared(tuple(loop.label), name, lower)


class Lowering:
    """Constant weights are packed here, once."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self.kernel = schedule, cpu.choose_kernel(None)
        self._products: list[cpu.IntegerProduct | cpu.Convolution] = []
        self.steps = [
            _prepare_loop(self.kernel, step) if isinstance(step, Loop) else self._prepare_call(step)
            for step in schedule.steps
        ]

    def _operator(self, call: Call) -> tuple[str, Callable[..., list[cpu.Dispatch]]]:
        """Its name, and a function of the machine, the operands and `out`."""
        isa, inputs = self.kernel.isa, call.tensor.inputs
        match op := call.tensor.op:
            case ops.Pool():
                return "pool", lambda machine, x, out: cpu.pool.lower(isa, machine, op.kind, op.window, x, out)
            case ops.Gather():
                return "gather", lambda machine, x, indices, out: cpu.gather.lower(
                    isa, machine, op.axis, x, indices, out
                )
            case ops.MatMul():
                return "float product", partial(cpu.matmul.lower, isa)
            case ops.Product():
                b, zero_point = None if call.operands[1] else inputs[1].value, inputs[2].value
                known = None if zero_point is None else int(zero_point)
                self._products.append(cpu.IntegerProduct(self.kernel, b, known, op.b_zero_point, op.bias, op.output))
                return "product", self._products[-1].lower
            case ops.Convolution():
                w, zero_point = inputs[1].value, inputs[2].value
                assert w is not None
                assert zero_point is not None
                terms: tuple[Any, ...] = int(zero_point), op.w_zero_point, op.bias, op.output
                self._products.append(cpu.Convolution(self.kernel, w, op.window, op.groups, *terms))
                return "convolution", self._products[-1].lower
        raise TypeError(f"{type(op).__name__} is not an operator of the graph")

    def _prepare_call(self, call: Call) -> Prepared:
        name, operator = self._operator(call)

        def lower(frame: Frame) -> list[cpu.Dispatch]:
            operands = [place and frame.array(place) for place in call.operands]
            return operator(frame.machine, *operands, out=frame.array(call.result))

        return Prepared(call.tensor.label, name, lower)

    def _lower(self, bindings: Bindings) -> tuple[Frame, list[list[cpu.Dispatch]], str | None]:
        frame = Frame(self._schedule, bindings)
        steps = [step.lower(frame) for step in self.steps]
        return frame, steps, next(filter(None, (product.overflow_message for product in self._products)), None)

    def executable(self, bindings: Bindings) -> cpu.Executable:
        frame, steps, overflow = self._lower(bindings)
        return cpu.Executable(frame.inputs, frame.results, [dispatch for step in steps for dispatch in step], overflow)

    def seconds(self, bindings: Bindings, arrays: Sequence[np.ndarray]) -> list[float] | None:
        """Of each step. None if lowp's settings changed meanwhile."""
        frame, steps, overflow = self._lower(bindings)
        return cpu.time_steps(self.kernel, frame.inputs, frame.results, steps, overflow, arrays)
