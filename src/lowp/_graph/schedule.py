"""From a graph to its steps and their memory: once, for all of the sizes that its symbols may have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lowp._graph import ops, reference
from lowp._graph.fusion import Fusion, OperatorStep
from lowp._graph.operators.count import Count
from lowp._graph.places import Buffer, Place, long_axes
from lowp._graph.primitives import UINT8
from lowp._graph.sequels import with_sequels
from lowp._graph.simplifying import simplified, uncoded
from lowp._graph.sizes import form
from lowp._graph.tensor import Tensor

_BYTE_VALUES = 256


def _depths(outputs: Sequence[Tensor]) -> dict[Tensor, int]:
    """The length of the longest chain of tensors that ends in each."""
    depths: dict[Tensor, int] = {}
    for tensor in reference.ordered(outputs):
        depths[tensor] = 1 + max(map(depths.__getitem__, tensor.inputs), default=0)
    return depths


def _in_order(outputs: Sequence[Tensor]) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
    """All that `outputs` need, each after its inputs; and the tensors that stand for simpler ones.

    The deepest input comes first, so that a shortcut's arithmetic is not begun until the branch beside it is done.
    """
    depths = _depths(outputs)
    simpler: dict[Tensor, Tensor] = {}
    done: dict[Tensor, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        tensor = stack[-1]
        if tensor not in done and tensor not in simpler and (other := simplified(tensor)) is not tensor:
            simpler[tensor] = other
        sources = [simpler[tensor]] if tensor in simpler else tensor.inputs
        waiting = [source for source in sources if source not in done]
        if len(waiting) > 1:
            # A tensor that simplifying has made has no depth, and counts as the deepest.
            waiting.sort(key=lambda source: -depths.get(source, len(depths)))
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done), simpler


def _wanted_orders(tensors: Sequence[Tensor]) -> dict[Tensor, tuple[int, ...]]:
    """A result that is transposed and then reshaped, as attention's heads are, is best written in that order."""
    orders = {}
    for tensor in tensors:
        moved = uncoded(tensor.inputs[0]) if isinstance(tensor.op, ops.Reshape) else tensor
        if moved is not tensor and isinstance(moved.op, ops.Transpose) and moved.op.axes[-1] == moved.ndim - 1:
            orders[uncoded(moved.inputs[0])] = moved.op.axes
    return orders


class _Part(NamedTuple):
    """Where a concatenation takes an operator's result."""

    whole: Tensor
    number: int  # among the concatenation's inputs
    axes: tuple[int, ...]  # of the whole, for each of the result's


def _before_transposes(part: Tensor, simpler: Mapping[Tensor, Tensor]) -> tuple[Tensor, tuple[int, ...]]:
    """The tensor that `part` is a transpose of, and which axis of `part` each of its own becomes."""
    x = uncoded(part)
    axes = tuple(range(part.ndim))
    while x in simpler or isinstance(x.op, ops.Transpose):
        if isinstance(x.op, ops.Transpose):
            axes = tuple(axes[x.op.axes.index(axis)] for axis in range(x.ndim))
        x = uncoded(simpler[x] if x in simpler else x.inputs[0])
    return x, axes


def _channel_parts(tensors: Sequence[Tensor], simpler: Mapping[Tensor, Tensor]) -> dict[Tensor, _Part]:
    """The results that are joined along their last axis, and so can be written where they will be."""
    parts: dict[Tensor, _Part] = {}
    for whole in tensors:
        if not isinstance(whole.op, ops.Concatenate):
            continue
        first_axes = None
        for number, part in enumerate(whole.inputs):
            x, axes = _before_transposes(part, simpler)
            if isinstance(x.op, ops.Convolution | ops.Product | ops.Pool) and axes[-1] == whole.op.axis:
                first_axes = first_axes or axes
                if axes == first_axes:
                    parts.setdefault(x, _Part(whole, number, axes))
    return parts


def _rooms_of_parts(room: Place, whole: Tensor) -> list[Place]:
    assert isinstance(whole.op, ops.Concatenate)
    axis = whole.op.axis
    rooms = []
    start = 0
    for part in whole.inputs:
        rooms.append(room.sliced(tuple(start if each == axis else 0 for each in range(whole.ndim)), part.shape))
        start += part.shape[axis]
    return rooms


class _Joining(NamedTuple):
    """A concatenation's memory."""

    whole: Place
    parts: list[Place]
    written: set[int]  # the parts that their operators write in place

    @classmethod
    def of(cls, room: Place, tensor: Tensor) -> _Joining:
        return cls(room, _rooms_of_parts(room, tensor), set())


class Schedule:
    """`inputs` and `results` are each the whole of a buffer of its own, in C order.

    The last `in_place` outputs have no results. The final steps write them over as many of the last inputs, so a run
    that fails leaves those as they were.
    """

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], in_place: int = 0) -> None:
        self._fusion = Fusion()
        self.inputs = [Place.new(tensor.shape, tensor.dtype) for tensor in inputs]
        self._fusion.places.update(zip(inputs, self.inputs, strict=True))
        self.overwrites = in_place > 0

        tensors, simpler = _in_order(outputs)
        self._orders = _wanted_orders(tensors)
        self._parts = _channel_parts(tensors, simpler)
        self._begun: dict[Tensor, _Joining] = {}  # the concatenations into which some operator has written
        self._counts: dict[tuple[object, ...], Place] = {}
        for tensor in tensors:
            if tensor in simpler:
                self._fusion.alias(tensor, simpler[tensor])
            elif tensor not in self._fusion.places:
                self._add(tensor)

        taken = {place.buffer for place in self.inputs}
        result_count = len(outputs) - in_place
        self.results = [self._result(tensor, taken) for tensor in outputs[:result_count]]
        self._overwrite(self.inputs[len(inputs) - in_place :], outputs[result_count:])
        self.steps = with_sequels(self._fusion.finish(), self.results)

    def _overwrite(self, targets: Sequence[Place], tensors: Sequence[Tensor]) -> None:
        """A new value that lies in one of the targets is copied first, since that may be overwritten before it."""
        fusion = self._fusion
        changing = {target.buffer for target in targets}
        sources = [fusion.place(tensor) for tensor in tensors]
        sources = [fusion.copy(source, None, ()) if source.buffer in changing else source for source in sources]
        for tensor, source, target in zip(tensors, sources, targets, strict=True):
            fusion.move(source, target, tensor.label)

    def _result(self, tensor: Tensor, taken: set[Buffer]) -> Place:
        place = self._fusion.place(tensor)
        if not place.is_whole or place.buffer in taken or place.buffer.values is not None:
            place = self._fusion.copy(place, None, tensor.label)
        taken.add(place.buffer)
        return place

    def _add(self, tensor: Tensor) -> None:
        fusion, op = self._fusion, tensor.op
        match op:
            case ops.ConstantArray():
                pass
            case ops.Map():
                fusion.map(tensor, op.primitive, tensor.inputs)
            case ops.Gather() if _is_look_up(*tensor.inputs):
                fusion.map(tensor, "look_up", tensor.inputs[1:], tensor.inputs[0].value)
            case ops.Reduce():
                fusion.reduce(tensor, op)
            case ops.View():
                if not fusion.view(tensor):
                    fusion.places[tensor] = self._view(tensor, fusion.place(tensor.inputs[0]))
            case ops.Concatenate():
                fusion.places[tensor] = self._concatenate(tensor)
            case ops.Pad():
                fusion.places[tensor] = self._pad(tensor, op)
            case ops.Input():
                raise ValueError(f"the outputs depend on {op.name!r}, which is not among the inputs")
            case Count():
                fusion.places[tensor] = self._count(tensor, op)
            case _:
                fusion.places[tensor] = self._step(tensor)

    def _step(self, tensor: Tensor) -> Place:
        """Adds a step of the tensor's own, and gives its result."""
        step = OperatorStep(tensor, self._operands(tensor), self._room_for_result(tensor))
        self._fusion.steps.append(step)
        return step.result

    def _count(self, tensor: Tensor, op: Count) -> Place:
        """Equal runs of integers share one step."""
        key = form((op.start, *tensor.shape))
        if key not in self._counts:
            self._counts[key] = self._step(tensor)
        return self._counts[key]

    def _view(self, tensor: Tensor, source: Place) -> Place:
        match op := tensor.op:
            case ops.Transpose():
                return source.transposed(op.axes)
            case ops.Slice():
                return source.sliced(op.starts, tensor.shape, op.steps)
            case ops.Broadcast():
                return source.broadcast(tensor.shape)
        place = source.reshaped(tensor.shape) or self._fusion.copy(source, None, tensor.label).reshaped(tensor.shape)
        assert place is not None
        return place

    def _room_like(self, tensor: Tensor, part: Tensor) -> Place:
        """Memory for `tensor`, with its axes in the order that those of `part` have."""
        if fused := self._fusion.fused.get(part):
            outward = fused.loop.order or fused.loop.memory_order()
            ranks = [-1 if axis is None else outward.index(axis) for axis in fused.axes]
            order = sorted(range(part.ndim), key=ranks.__getitem__)
        else:
            order = self._fusion.place(part).order
        has_all_axes = long_axes(part.shape) == long_axes(tensor.shape)
        return Place.new(tensor.shape, tensor.dtype, order if has_all_axes else None)

    def _room_for_result(self, tensor: Tensor) -> Place:
        if tensor not in self._parts:
            order = self._orders.get(tensor) if isinstance(tensor.op, ops.MatMul | ops.Product) else None
            return Place.new(tensor.shape, tensor.dtype, order)
        whole, number, axes = self._parts[tensor]
        if whole not in self._begun:
            self._begun[whole] = _Joining.of(Place.new(whole.shape, whole.dtype, axes), whole)
        self._begun[whole].written.add(number)
        return self._begun[whole].parts[number].transposed(axes)

    def _concatenate(self, tensor: Tensor) -> Place:
        joining = self._begun.get(tensor) or _Joining.of(self._room_like(tensor, tensor.inputs[0]), tensor)
        for number, part in enumerate(tensor.inputs):
            if number not in joining.written:
                self._fusion.write(part, joining.parts[number], tensor.label)
        return joining.whole

    def _pad(self, tensor: Tensor, op: ops.Pad) -> Place:
        (x,) = tensor.inputs
        whole = self._room_like(tensor, x)
        self._fusion.fill(whole, op.value, tensor.label)
        self._fusion.write(x, whole.sliced(tuple(before for before, _ in op.widths), x.shape), tensor.label)
        return whole

    def _operands(self, tensor: Tensor) -> tuple[Place | None, ...]:
        match op := tensor.op:
            case ops.Operator():
                return tuple(self._adjoining(x, op.contiguous_axis(i), tensor) for i, x in enumerate(tensor.inputs))
            case ops.Convolution() if tensor.inputs[2].value is None:  # its zero point comes with the run
                images, _, *scalars = tensor.inputs
                return self._adjoining(images, -1, tensor), *map(self._as_matrix, scalars)
            case ops.Convolution() | ops.Pool() | ops.BlockProduct():
                return (self._adjoining(tensor.inputs[0], -1, tensor),)
            case ops.Product():
                return self._product_operands(tensor)
            case ops.MatMul():
                return tuple(self._over_batch(operand, tensor) for operand in tensor.inputs)
        return tuple(map(self._fusion.place, tensor.inputs))

    def _product_operands(self, product: Tensor) -> tuple[Place | None, ...]:
        """The operator keeps B if that is one constant matrix, and the zero point if that is constant."""
        a, b, zero_point, *factor = product.inputs
        late_b = None if b.value is not None and b.ndim == 2 else self._over_batch(b, product)
        late_zero_point = self._as_matrix(zero_point) if zero_point.value is None else None
        late_factor = list(map(self._as_matrix, factor))
        return self._over_batch(a, product), late_b, late_zero_point, *late_factor

    def _as_matrix(self, scalar: Tensor) -> Place:
        return self._fusion.place(scalar).broadcast((1, 1))

    def _adjoining(self, operand: Tensor, axis: int | None, reader: Tensor) -> Place:
        """The operand, or a copy of it, with its elements side by side along `axis`."""
        place = self._fusion.place(operand)
        if axis is None or place.is_contiguous_along(axis):
            return place
        outer = [each for each in range(operand.ndim) if each != axis % operand.ndim]
        return self._fusion.copy(place, [*outer, axis % operand.ndim], reader.label)

    def _over_batch(self, operand: Tensor, product: Tensor) -> Place:
        """The operand, broadcast to the product's batch. Only a stride of 0 can show that a symbolic size is 1."""
        batch = product.shape[-operand.ndim : -2]
        return self._fusion.place(operand).broadcast((*batch, *operand.shape[-2:]))


def _is_look_up(data: Tensor, indices: Tensor) -> bool:
    """Whether a gather reads a table with an entry for each byte, so that no index can be out of range."""
    return indices.dtype == UINT8 and data.value is not None and data.value.shape == (_BYTE_VALUES,)
