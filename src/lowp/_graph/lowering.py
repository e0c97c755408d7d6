"""From a schedule to a plan: each step is prepared once for a kernel, and then lowered with its symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lowp._cpu import models as cpu
from lowp._cpu.dynamic_convolutions import DynamicConvolution
from lowp._graph import ops
from lowp._graph.fusion import OperatorStep
from lowp._graph.loops import Loop
from lowp._graph.places import Buffer, Place
from lowp._graph.primitives import STORED
from lowp._graph.schedule import Schedule
from lowp._graph.sequels import Joined
from lowp._graph.sizes import Shape, Size, equal, form, is_zero
from lowp._graph.tensor import Source
from lowp._spec.symbols import Assumptions

_WORD = 8  # bytes, for a constant of a row kernel or a reading of the clock
_CHECK_INDICES = ("append", "gather", "scatter")  # the steps that can meet a bad index
_DTYPE_NAMES = {dtype: dtype.name for dtype in STORED}  # NumPy is slow to find one

Lower: TypeAlias = Callable[[cpu.Machine, Sequence[cpu.Late]], list[cpu.Dispatch]]
"""It gives a step's dispatches, from the machine and the address of each of the step's places."""


class PreparedStep(NamedTuple):
    """Steps of equal `form` lower alike, but for their places' starts and their `constants`."""

    label: tuple[Source, ...]
    name: str
    lower: Lower
    places: Sequence[Place]
    constants: Sequence[cpu.Late]
    form: Hashable
    overflow_message: Callable[[], str | None] = lambda: None


class _Frame:
    """A schedule's memory and dispatches."""

    def __init__(self, schedule: Schedule, machine: cpu.Machine) -> None:
        self._machine = machine
        self._starts: dict[Buffer, cpu.Late] = {}
        self._lowered: dict[Hashable, tuple[list[cpu.Late], list[cpu.Dispatch]]] = {}
        self.inputs = [self._argument(place) for place in schedule.inputs]
        self.results = [self._argument(place) for place in schedule.results]

    def _argument(self, place: Place) -> cpu.Array:
        array = cpu.Array.argument(cpu.Layout.contiguous(place.shape, place.dtype))
        self._starts[place.buffer] = array.start
        return array

    def _start(self, place: Place) -> cpu.Late:
        buffer = place.buffer
        if (start := self._starts.get(buffer)) is None:
            if buffer.values is None:
                start = self._starts[buffer] = cpu.temporary(buffer.nbytes)
            else:
                start = cpu.Constant(buffer.values)
        return start + sum(place.offsets) if place.offsets else start

    def dispatches(self, step: PreparedStep) -> list[cpu.Dispatch]:
        """A model repeats its layers, so each form is lowered once, on stand-ins for its memory."""
        if step.form not in self._lowered:
            starts = [cpu.Late() for _ in step.places]
            self._lowered[step.form] = [*starts, *step.constants], step.lower(self._machine, starts)
        stand_ins, dispatches = self._lowered[step.form]
        replacements = dict(zip(stand_ins, [*map(self._start, step.places), *step.constants], strict=True))
        return [dispatch._replace(replacements=replacements) for dispatch in dispatches]


def _next_column(stride: Size, dtype: np.dtype) -> str:
    return cpu.SAME if is_zero(stride) else cpu.NEXT if equal(stride, dtype.itemsize) else cpu.STRIDED


def _expression(loop: Loop, operands: Sequence[Place], axes: Sequence[Shape]) -> tuple[cpu.Expression, cpu.Constant]:
    """The loop as a row kernel's expression, and the constants that it reads."""
    numbers = {term: number for number, term in enumerate(loop.terms)}
    nodes = []
    constants = bytearray()
    loads = 0
    for term in loop.terms:
        slot = 0  # a load's place among the operands, or a constant's offset
        if term.source:
            slot = loads
            loads += 1
        elif term.values is not None:
            slot = len(constants)
            constants += term.values.tobytes().ljust(_WORD, b"\0")
        inputs = tuple(map(numbers.__getitem__, term.inputs))
        nodes.append(cpu.ExpressionNode(term.primitive, _DTYPE_NAMES[term.dtype], inputs, slot))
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
    columns = next((i for i, (_, load_stride, _) in enumerate(axes) if equal(load_stride, size)), None)
    rows = next((i for i, (_, _, store_stride) in enumerate(axes) if equal(store_stride, size)), None)
    if columns is None or rows is None or columns == rows:
        return None
    return [axes[columns], axes[rows], *(axis for i, axis in enumerate(axes) if i not in (columns, rows))]


def _prepare_loop(
    kernel: cpu.Kernel, row_kernel: Callable[[cpu.Expression], cpu.RowKernel], loop: Loop
) -> PreparedStep:
    operands = loop.operands
    axes = loop.axes(operands)
    if transposing := _as_transpose(loop, axes):
        axes = transposing
        size = operands[0].dtype.itemsize
        operator = ops.Native("transpose", partial(cpu.transpose.lower, kernel.isa, size), size)
    else:
        expression, constants = _expression(loop, operands, axes)
        name = "copy" if len(loop.terms) == 1 else "map" if loop.reduced is None else "reduce"
        operator = ops.Native(name, partial(row_kernel(expression).lower, constants), expression, [constants])

    key = operator.form, *map(form, axes)
    return PreparedStep(
        tuple(loop.label), operator.name, partial(operator.lower, axes=axes), operands, operator.constants, key
    )


def _prepare_joined(
    row_kernel: Callable[[cpu.Expression], cpu.RowKernel], step: Joined, layer: PreparedStep, alone: PreparedStep
) -> PreparedStep:
    """A layer and its sequel. `alone` is the sequel as a step of its own, for a layer that cannot run it in blocks."""
    expression, constants = _expression(step.sequel, alone.places, step.axes)

    def lower(machine: cpu.Machine, starts: Sequence[cpu.Late]) -> list[cpu.Dispatch]:
        first = layer.lower(machine, starts[: len(layer.places)])
        loop_starts = starts[len(layer.places) :]
        if len(first) == 1 and (both := row_kernel(expression).within(first[0], constants, loop_starts, step.axes)):
            return [both]
        return first + alone.lower(machine, loop_starts)

    return PreparedStep(
        label=tuple(dict.fromkeys(layer.label + alone.label)),
        name=f"{layer.name} and {alone.name}",
        lower=lower,
        places=[*layer.places, *alone.places],
        constants=[*layer.constants, *alone.constants, constants],
        form=(layer.form, alone.form, expression, *map(form, step.axes)),
        overflow_message=layer.overflow_message,
    )


def _layout(place: Place) -> cpu.Layout:
    return cpu.Layout(place.shape, place.strides, place.dtype)


def _described(label: Sequence[Source]) -> str:
    return ", ".join(f"node {name!r} ({kind})" for name, kind in label)


class Lowering:
    """Constant weights are packed here, once."""

    def __init__(self, schedule: Schedule, kernel: cpu.Kernel) -> None:
        self._schedule, self.kernel = schedule, kernel
        self.steps: list[PreparedStep] = []
        numbers: dict[Hashable, int] = {}  # each form is replaced by a number, which is quicker to hash
        row_kernel = cache(partial(cpu.RowKernel, self.kernel.isa))
        prepare_loop = partial(_prepare_loop, self.kernel, row_kernel)
        for step in schedule.steps:
            if isinstance(step, Joined):
                prepared = _prepare_joined(
                    row_kernel, step, self._prepare_operator(step.layer), prepare_loop(step.sequel)
                )
            else:
                prepared = prepare_loop(step) if isinstance(step, Loop) else self._prepare_operator(step)
            self.steps.append(prepared._replace(form=numbers.setdefault(prepared.form, len(numbers))))

    def _product(self, step: OperatorStep, op: ops.Product) -> ops.Native:
        a, b, zero_point, *_ = step.tensor.inputs
        weights = None if step.operands[1] else b.value
        known = None if zero_point.value is None else int(zero_point.value)
        example = cpu.ArraySpec(a.shape, a.dtype)
        product = cpu.IntegerProduct(self.kernel, example, weights, known, op.b_zero_point, op.bias, op.output)
        return ops.Native("product", product.lower, product.form, product.constants, lambda: product.overflow_message)

    def _convolution(self, step: OperatorStep, op: ops.Convolution) -> ops.Native:
        w, zero_point = (tensor.value for tensor in step.tensor.inputs[1:3])
        assert w is not None
        if zero_point is None:
            dtype = step.tensor.inputs[0].dtype
            late = DynamicConvolution(self.kernel, dtype, w, op.window, op.w_zero_point, op.bias, op.output)
            key = late.form and (late.form, form(op.sizes))
            return ops.Native("convolution", late.lower_windows, key, late.constants, lambda: late.overflow_message)
        terms: tuple[Any, ...] = int(zero_point), op.w_zero_point, op.bias, op.output
        convolution = cpu.ConvolutionLayer(self.kernel, w, op.window, op.groups, *terms)
        return ops.Native("convolution", convolution.lower, overflow_message=lambda: convolution.overflow_message)

    def _operator(self, step: OperatorStep) -> ops.Native:
        isa = self.kernel.isa
        match op := step.tensor.op:
            case ops.Pool():
                return ops.Native(
                    "pool", lambda machine, x, out: cpu.pool.lower(isa, machine, op.kind, op.window, x, out)
                )
            case ops.Gather():
                return ops.Native(
                    "gather", lambda machine, *x, out: cpu.gather.lower(isa, machine, op.axis, x[0], x[1], out)
                )
            case ops.Operator():
                return op.prepare(self.kernel, step.tensor)
            case ops.MatMul():
                return ops.Native("float product", partial(cpu.matmul.lower, isa), ops.MatMul)
            case ops.Product():
                return self._product(step, op)
            case ops.BlockProduct():
                blocks = cpu.BlockLayer(isa, op.weights, op.bias)
                return ops.Native("block product", blocks.lower, blocks.form, blocks.constants)
            case ops.Convolution():
                return self._convolution(step, op)
        raise TypeError(f"{type(op).__name__} is not an operator of the graph")

    def _prepare_operator(self, step: OperatorStep) -> PreparedStep:
        operator = self._operator(step)
        operands = (*step.operands, step.result)

        def lower(machine: cpu.Machine, starts: Sequence[cpu.Late]) -> list[cpu.Dispatch]:
            unused = iter(starts)
            *arrays, out = (place and cpu.Array(next(unused), _layout(place)) for place in operands)
            return operator.lower(machine, *arrays, out=out)

        layouts = tuple(place and (place.dtype, form(place.shape), form(place.strides)) for place in operands)
        key = step.tensor if operator.form is None else (operator.form, layouts)
        places = [*filter(None, operands)]
        return PreparedStep(
            step.tensor.label, operator.name, lower, places, operator.constants, key, operator.overflow_message
        )

    def plan(
        self, machine: cpu.Machine, interface: cpu.Interface, assumptions: Sequence[Assumptions], timed: bool = False
    ) -> cpu.ModelPlan:
        """If it is `timed`, its first result is the clock's reading before the first step and after each."""
        frame = _Frame(self._schedule, machine)
        ticks = cpu.Array.argument(cpu.Layout.contiguous((len(self.steps) + 1,), np.dtype(np.int64)))
        dispatches: list[tuple[cpu.Dispatch, cpu.Blame]] = []

        def read_clock(number: int) -> None:
            if timed:
                dispatches.append((cpu.clock.lower(self.kernel.isa, ticks.start + _WORD * number), cpu.Blame("", None)))

        read_clock(0)
        for number, step in enumerate(self.steps, 1):
            lowered = frame.dispatches(step)
            message = step.overflow_message()
            can_fail = message or step.name in _CHECK_INDICES
            blame = cpu.Blame(_described(step.label) if can_fail else "", message)
            dispatches += [(dispatch, blame) for dispatch in lowered]
            read_clock(number)
        results = [ticks, *frame.results] if timed else frame.results
        plan = cpu.make_plan(machine, interface, (frame.inputs, results), dispatches, assumptions)
        return plan._replace(overwrites=self._schedule.overwrites)
