"""From a graph to its steps and their memory: once, for all of the sizes that its symbols may have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lowp._graph import ops, reference
from lowp._graph.fusion import Call, Fusion
from lowp._graph.operators.count import Count
from lowp._graph.operators.float_convolution import FloatConvolution
from lowp._graph.places import Buffer, Place, long_axes
from lowp._graph.primitives import FLOAT32, INT8, INT16, INT32, INT64, UINT8
from lowp._graph.sequels import with_sequels
from lowp._graph.sizes import form, is_zero, same
from lowp._graph.tensor import Tensor, constant, labelled, select
from lowp._spec.stages import Accumulator, Dequantize

_BYTE_VALUES = 256


def _uncoded(x: Tensor) -> Tensor:
    while isinstance(x.op, ops.Reshape) and same(x.shape, x.inputs[0].shape):
        x = x.inputs[0]
    return x


def _without_pad(tensor: Tensor, op: ops.Convolution | FloatConvolution | ops.Pool) -> Tensor:
    """The window's own padding can stand for a Pad of what adds nothing to its result."""
    x, *others = tensor.inputs
    pad = _uncoded(x).op
    if (
        not isinstance(pad, ops.Pad)
        or not all(map(is_zero, pad.widths[0] + pad.widths[3]))
        or op.window.padding is None
    ):
        return tensor
    if isinstance(op, ops.Pool):
        nothing: Any = None if x.dtype == FLOAT32 else reference.neutral(op.kind, x.dtype)
    else:
        nothing = others[1].value if isinstance(op, ops.Convolution) else 0
    if nothing is None or pad.value != nothing:
        return tensor
    down, across = (
        (own[0] + more[0], own[1] + more[1]) for own, more in zip(op.window.padding, pad.widths[1:3], strict=True)
    )
    widened = replace(op, window=op.window._replace(padding=(down, across)))
    label = tuple(dict.fromkeys(_uncoded(x).label + tensor.label))
    return replace(tensor, op=widened, inputs=(_uncoded(x).inputs[0], *others), label=label)


def _without_widening(tensor: Tensor, op: ops.Pool) -> Tensor:
    """A pool widens the codes that it sums."""
    x = _uncoded(tensor.inputs[0])
    is_cast = isinstance(x.op, ops.Map) and x.op.primitive == "cast"
    widens = is_cast and x.dtype in (INT32, INT64) and x.inputs[0].dtype in (INT8, UINT8, INT16)
    return replace(tensor, inputs=x.inputs) if widens and op.kind == "sum" else tensor


def _without_late_terms(tensor: Tensor, op: ops.Convolution) -> Tensor:
    """Filters in groups are packed with their zero point and stage, so those of a run are applied around them."""
    x, w, zero_point, *factor = tensor.inputs
    if zero_point.value is None:
        if x.dtype == INT16:
            raise NotImplementedError("a convolution of int16 needs a constant zero point; quantize it statically")
        if op.groups == 1:
            return tensor
        x, zero_point = x.cast(INT16) - zero_point.cast(INT16), constant(0, zero_point.dtype)
    if not factor:
        return tensor if x is tensor.inputs[0] else replace(tensor, inputs=(x, w, zero_point))
    stage = op.output
    assert isinstance(stage, Dequantize)
    sums = replace(tensor, op=replace(op, output=Accumulator(np.int64)), inputs=(x, w, zero_point), dtype=INT64)
    y = sums.cast(FLOAT32) * (factor[0] * stage.scale)
    y = y if stage.float_bias is None else y + stage.float_bias
    low, high = stage._real_limits
    return select(y < low, low, select(y > high, high, y))


def _simplified(tensor: Tensor) -> Tensor:
    """An equal tensor that is nearer to what the operators do, or else `tensor` itself."""
    op = tensor.op
    if isinstance(op, FloatConvolution):
        return _without_pad(tensor, op)
    if not isinstance(op, ops.Convolution | ops.Pool):
        return tensor
    unpadded = _without_pad(tensor, op)
    if unpadded is not tensor:
        return unpadded
    if isinstance(op, ops.Pool):
        return _without_widening(tensor, op)
    with labelled(*tensor.label):
        return _without_late_terms(tensor, op)


def _in_order(outputs: Sequence[Tensor]) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
    """All that `outputs` need, each after its inputs; and the tensors that stand for simpler ones.

    The deepest input comes first, so that a shortcut's arithmetic is not begun until the branch beside it is done.
    """
    simpler: dict[Tensor, Tensor] = {}
    depths: dict[Tensor, int] = {}
    for tensor in reference.ordered(outputs):
        depths[tensor] = 1 + max(map(depths.__getitem__, tensor.inputs), default=0)
    done: dict[Tensor, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        tensor = stack[-1]
        if tensor not in done and tensor not in simpler and (other := _simplified(tensor)) is not tensor:
            simpler[tensor] = other
        sources = [simpler[tensor]] if tensor in simpler else tensor.inputs
        if waiting := [source for source in sources if source not in done]:
            stack.extend(sorted(waiting, key=lambda source: -depths.get(source, len(depths)))[::-1])
        else:
            done[stack.pop()] = None
    return list(done), simpler


def _wanted_orders(tensors: Sequence[Tensor]) -> dict[Tensor, tuple[int, ...]]:
    """A result that is transposed and then reshaped, as attention's heads are, is best written in that order."""
    orders = {}
    for tensor in tensors:
        moved = _uncoded(tensor.inputs[0]) if isinstance(tensor.op, ops.Reshape) else tensor
        if moved is not tensor and isinstance(moved.op, ops.Transpose) and moved.op.axes[-1] == moved.ndim - 1:
            orders[_uncoded(moved.inputs[0])] = moved.op.axes
    return orders


class _Part(NamedTuple):
    """Where a concatenation takes an operator's result."""

    whole: Tensor
    number: int
    axes: tuple[int, ...]  # of the whole, for each of the result's


def _channel_parts(tensors: Sequence[Tensor], simpler: Mapping[Tensor, Tensor]) -> dict[Tensor, _Part]:
    """The results that are joined along their last axis, and so can be written where they will be."""
    parts: dict[Tensor, _Part] = {}
    for whole in tensors:
        if not isinstance(whole.op, ops.Concatenate):
            continue
        first_axes = None
        for number, x in enumerate(map(_uncoded, whole.inputs)):
            axes = tuple(range(whole.ndim))
            while x in simpler or isinstance(x.op, ops.Transpose):
                if isinstance(x.op, ops.Transpose):
                    axes = tuple(axes[x.op.axes.index(axis)] for axis in range(x.ndim))
                x = _uncoded(simpler[x] if x in simpler else x.inputs[0])
            if isinstance(x.op, ops.Convolution | ops.Product | ops.Pool) and axes[-1] == whole.op.axis:
                first_axes = first_axes or axes
                if axes == first_axes:
                    parts.setdefault(x, _Part(whole, number, axes))
    return parts


def _rooms_of_parts(room: Place, whole: Tensor) -> list[Place]:
    assert isinstance(whole.op, ops.Concatenate)
    axis, rooms, start = whole.op.axis, [], 0
    for part in whole.inputs:
        rooms.append(room.sliced(tuple(start if each == axis else 0 for each in range(whole.ndim)), part.shape))
        start += part.shape[axis]
    return rooms


class _Joining(NamedTuple):
    """A concatenation's memory."""

    whole: Place
    parts: list[Place]
    written: set[int]

    @classmethod
    def of(cls, room: Place, tensor: Tensor) -> _Joining:
        return cls(room, _rooms_of_parts(room, tensor), set())


class Schedule:
    """`inputs` and `results` are each the whole of a buffer of its own, in C order.

    The last `in_place` outputs have no results. The final steps write them over as many of the last inputs, so a run
    that fails leaves those as they were.
    """

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], in_place: int = 0) -> None:
        self._fusion = fusion = Fusion()
        self.inputs = [Place.new(tensor.shape, tensor.dtype) for tensor in inputs]
        fusion.places.update(zip(inputs, self.inputs, strict=True))
        tensors, simpler = _in_order(outputs)
        self._orders, self._parts = _wanted_orders(tensors), _channel_parts(tensors, simpler)
        self._begun: dict[Tensor, _Joining] = {}
        self._counts: dict[tuple[object, ...], Place] = {}
        for tensor in tensors:
            if tensor in simpler and simpler[tensor] in fusion.fused:
                fusion.fused[tensor] = fusion.fused[simpler[tensor]]
            elif tensor in simpler:
                fusion.places[tensor] = fusion.place(simpler[tensor])
            elif tensor not in fusion.places:
                self._add(tensor)
        taken = {place.buffer for place in self.inputs}
        kept = len(outputs) - in_place
        self.results = [self._result(tensor, taken) for tensor in outputs[:kept]]
        self._overwrite(self.inputs[len(inputs) - in_place :], outputs[kept:])
        self.overwrites = in_place > 0
        self.steps = with_sequels(fusion.finish(), self.results)

    def _overwrite(self, targets: Sequence[Place], tensors: Sequence[Tensor]) -> None:
        fusion, changing = self._fusion, {target.buffer for target in targets}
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
            case ops.Constant():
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
                key = form((op.start, *tensor.shape))
                fusion.places[tensor] = self._counts[key] = self._counts.get(key) or self._call(tensor)
            case _:
                fusion.places[tensor] = self._call(tensor)

    def _call(self, tensor: Tensor) -> Place:
        call = Call(tensor, self._operands(tensor), self._room_for_result(tensor))
        self._fusion.steps.append(call)
        return call.result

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
            outward = fused.term.loop.order or fused.term.loop.memory_order()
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
        place, op = self._fusion.place, tensor.op
        if isinstance(op, ops.Operator):
            return tuple(self._adjoining(x, op.contiguous_axis(i), tensor) for i, x in enumerate(tensor.inputs))
        if isinstance(op, ops.Convolution) and tensor.inputs[2].value is None:
            return self._adjoining(tensor.inputs[0], -1, tensor), *(
                place(x).broadcast((1, 1)) for x in tensor.inputs[2:]
            )
        if isinstance(op, ops.Convolution | ops.Pool | ops.BlockProduct):
            return (self._adjoining(tensor.inputs[0], -1, tensor),)
        if isinstance(op, ops.Product):
            a, b, zero_point, *factor = tensor.inputs
            late_b = None if b.value is not None and b.ndim == 2 else self._over_batch(b, tensor)
            scalars = [place(zero_point) if zero_point.value is None else None, *map(place, factor)]
            return self._over_batch(a, tensor), late_b, *(scalar and scalar.broadcast((1, 1)) for scalar in scalars)
        if isinstance(op, ops.MatMul):
            return tuple(self._over_batch(operand, tensor) for operand in tensor.inputs)
        return tuple(map(place, tensor.inputs))

    def _adjoining(self, operand: Tensor, axis: int | None, reader: Tensor) -> Place:
        place = self._fusion.place(operand)
        if axis is None or place.is_contiguous_along(axis):
            return place
        outer = [each for each in range(operand.ndim) if each != axis % operand.ndim]
        return self._fusion.copy(place, [*outer, axis % operand.ndim], reader.label)

    def _over_batch(self, operand: Tensor, product: Tensor) -> Place:
        """A symbolic size may be one that broadcasts, which only its stride can then show."""
        batch = product.shape[-operand.ndim : -2]
        return self._fusion.place(operand).broadcast((*batch, *operand.shape[-2:]))


def _is_look_up(data: Tensor, indices: Tensor) -> bool:
    return indices.dtype == UINT8 and data.value is not None and data.value.shape == (_BYTE_VALUES,)
