"""Gathers Maps and Reduces into loops, and gives a tensor memory only when another step needs it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lowp._graph import ops
from lowp._graph.loops import Axes, Fused, Loop, Term
from lowp._graph.places import Place, long_axes, typical
from lowp._graph.primitives import FLOAT32
from lowp._graph.sizes import Shape, equal, is_one, is_zero, same
from lowp._graph.tensor import Source, Tensor

# Guesses
_MOST_TERMS = 400  # in a loop, so that compiling stays quick
_LEAST_PARTIAL_ROW = 32  # shorter rows are not worth reducing one by one

_Members = dict[Loop, list[tuple[Tensor, Axes]]]  # a Map's operands that each loop computes


class Call(NamedTuple):
    """A step that is one operator. An operand is None if it is a constant that the operator keeps."""

    tensor: Tensor
    operands: tuple[Place | None, ...]
    result: Place


def _new_loop(shape: Shape) -> tuple[Loop, Axes]:
    axes = long_axes(shape)
    numbers = {axis: number for number, axis in enumerate(axes)}
    return Loop(tuple(shape[axis] for axis in axes)), tuple(map(numbers.get, range(len(shape))))


def _long_sizes(shape: Shape) -> Shape:
    return tuple(shape[axis] for axis in long_axes(shape))


def _spanned(shape: Shape, axes: Axes) -> list[int | None]:
    return [axes[axis] for axis in long_axes(shape)]


def _is_scalar(tensor: Tensor) -> bool:
    return isinstance(tensor.op, ops.Constant) and tensor.op.value.size == 1


def _has_sizes(loop: Loop, shape: Shape, axes: Axes) -> bool:
    return all((own := axes[axis]) is not None and equal(shape[axis], loop.domain[own]) for axis in long_axes(shape))


def _all_agree(operands: Sequence[tuple[Tensor, Axes]], axes: Axes) -> bool:
    """Whether broadcasting each against a tensor of these `axes` takes it where its loop already has it."""
    return all(
        own == axes or all(own[axis] == axes[axis - operand.ndim] for axis in long_axes(operand.shape))
        for operand, own in operands
    )


def _can_absorb(loop: Loop, other: Loop) -> bool:
    return (
        loop.is_open
        and other.is_open
        and same(other.domain, loop.domain)
        and (None in (loop.reduced, other.reduced) or loop.reduced == other.reduced)
        and len(loop.terms) + len(other.terms) < _MOST_TERMS
    )


class Fusion:
    """`steps` are in the order that they run. A loop joins them when the first step needs one of its values."""

    def __init__(self) -> None:
        self.steps: list[Loop | Call] = []
        self.places: dict[Tensor, Place] = {}
        self.fused: dict[Tensor, Fused] = {}
        self._loads: dict[tuple[Loop, Tensor, Axes], Term] = {}

    def finish(self) -> list[Loop | Call]:
        """The steps. Terms forget their loops, so that no cycle keeps a model's weights."""
        loops = {fused.term.loop for fused in self.fused.values()}.union(x for x in self.steps if isinstance(x, Loop))
        for loop in loops:
            for term in loop.terms:
                del term.loop
        return self.steps

    # Memory

    def place(self, tensor: Tensor) -> Place:
        if tensor not in self.places:
            self.places[tensor] = self._stored(tensor) if tensor.value is None else Place.of(tensor.value)
        return self.places[tensor]

    def _stored(self, tensor: Tensor) -> Place:
        term, axes = self.fused[tensor]
        loop, spanned = term.loop, _spanned(tensor.shape, axes)
        order = self._close(loop)
        if term.stored is None:
            shape = tuple(size if axis in spanned else 1 for axis, size in enumerate(loop.domain))
            term.stored = loop.spread(Place.new(shape, term.dtype, order), tuple(range(len(shape))))
            loop.stores.append((term, term.stored))
        strides = tuple(0 if axis is None else term.stored.strides[axis] for axis in axes)
        return term.stored._replace(shape=tensor.shape, strides=strides)

    def _close(self, loop: Loop) -> list[int]:
        if loop.is_open:
            loop.close()
            for term in loop.terms:
                if term.source and not loop.reduces_along_one_stride(term.source):
                    term.source = self.copy(term.source, loop.order, loop.label)
            self.steps.append(loop)
        assert loop.order is not None
        return loop.order

    def copy(self, source: Place, order: Sequence[int] | None, label: Iterable[Source]) -> Place:
        target = Place.new(source.shape, source.dtype, order)
        self.move(source, target, label)
        return target

    def move(self, source: Place, target: Place, label: Iterable[Source]) -> None:
        loop, axes = _new_loop(target.shape)
        loop.label = dict.fromkeys(label)
        loop.stores.append((loop.load(source, axes), loop.spread(target, axes)))
        self._close(loop)

    def fill(self, target: Place, value: np.generic, label: Iterable[Source]) -> None:
        self.move(Place.of(np.array(value)).broadcast(target.shape), target, label)

    def write(self, tensor: Tensor, target: Place, label: Iterable[Source]) -> None:
        """Puts `tensor` in `target`: straight from its loop, if that walks memory in the same order."""
        if (fused := self.fused.get(tensor)) and (loop := fused.term.loop).is_open:
            spread = loop.spread(target, fused.axes)
            inward = [axis for axis in reversed(loop.memory_order()) if not is_zero(spread.strides[axis])]
            if loop.reduces_along_one_stride(spread) and (not inward or spread.is_contiguous_along(inward[0])):
                loop.stores.append((fused.term, spread))
                self._close(loop)
                return
        self.move(self.place(tensor), target, label)

    # Views

    def view(self, tensor: Tensor) -> bool:
        """Whether it only renames the axes of a loop's value, and so stays in that loop."""
        (source,), op = tensor.inputs, tensor.op
        if (fused := self.fused.get(source)) is None:
            return False
        if isinstance(op, ops.Transpose):
            self.fused[tensor] = Fused(fused.term, tuple(fused.axes[axis] for axis in op.axes))
        elif isinstance(op, ops.Reshape) and same(source.shape, tensor.shape):
            self.fused[tensor] = fused
        elif isinstance(op, ops.Reshape) and same(_long_sizes(source.shape), _long_sizes(tensor.shape)):
            spanned = iter(_spanned(source.shape, fused.axes))
            self.fused[tensor] = Fused(fused.term, tuple(None if is_one(n) else next(spanned) for n in tensor.shape))
        return tensor in self.fused

    # Maps

    def map(self, tensor: Tensor, primitive: str, operands: Sequence[Tensor], table: np.ndarray | None = None) -> None:
        members: _Members = {}
        for operand in operands:
            if fused := self.fused.get(operand):
                members.setdefault(fused.term.loop, []).append((operand, fused.axes))
        loop, axes = self._host(tensor.shape, operands, members)
        for other, own in members.items():
            if other is not loop and _can_absorb(loop, other) and _all_agree(own, axes):
                loop.absorb(other)
        terms = [self._term(loop, axes, tensor.shape, operand) for operand in operands]
        loop.label |= dict.fromkeys(tensor.label)
        self.fused[tensor] = Fused(loop.add(primitive, tensor.dtype, *terms, values=table), axes)

    def _host(self, shape: Shape, operands: Sequence[Tensor], members: _Members) -> tuple[Loop, Axes]:
        """The loop of an operand, if that can also compute a result of this `shape`. Or else a new one."""
        for loop, own in members.items():
            for operand, own_axes in own:
                axes = (None,) * (len(shape) - len(own_axes)) + own_axes
                spanned = _spanned(shape, axes)
                if operand.shape is not shape and not _has_sizes(loop, shape, axes):
                    continue
                if len(spanned) != len(loop.domain) and set(spanned) != set(loop.kept):
                    continue
                # Once a loop has its turn it can read nothing new, and a large result would be kept for longer.
                is_free = loop.is_open or (not spanned and len(own) + sum(map(_is_scalar, operands)) == len(operands))
                if is_free and len(loop.terms) < _MOST_TERMS and _all_agree(own, axes):
                    return loop, axes
        return _new_loop(shape)

    def _term(self, loop: Loop, axes: Axes, shape: Shape, operand: Tensor) -> Term:
        if (fused := self.fused.get(operand)) and fused.term.loop is loop:
            return fused.term
        if _is_scalar(operand):
            return loop.add("constant", operand.dtype, values=operand.value)
        key = loop, operand, _axes_key(shape, axes)
        if key not in self._loads:
            self._loads[key] = loop.load(self.place(operand).broadcast(shape), axes)
        return self._loads[key]

    # Reductions

    def reduce(self, tensor: Tensor, op: ops.Reduce) -> None:
        (source,) = tensor.inputs
        in_any_order = op.kind != "sum" or tensor.dtype != FLOAT32
        chosen = [axis for axis in op.axes if not is_one(source.shape[axis])]
        is_whole = in_any_order and len(chosen) == len(long_axes(source.shape)) > 1

        def reduced_in(loop: Loop, axes: Axes) -> tuple[int, ...]:
            wanted = [number for axis in chosen if (number := axes[axis]) is not None]
            if not in_any_order:
                return tuple(wanted)
            if loop.reduced and (is_whole or set(loop.reduced) == set(wanted)):
                return loop.reduced
            ordered = tuple(axis for axis in loop.memory_order() if axis in wanted)
            return ordered[-1:] if is_whole and typical(loop.domain[ordered[-1]]) >= _LEAST_PARTIAL_ROW else ordered

        fused = self.fused.get(source)
        if not (fused and chosen and _can_reduce(fused, source.shape, reduced_in(fused.term.loop, fused.axes))):
            loop, axes = _new_loop(source.shape)
            fused = Fused(loop.load(self.place(source), axes), axes)
            if chosen:
                self.fused[source] = fused  # so that what else reads it joins this loop
                fused.term.stored = fused.term.source
        loop = fused.term.loop
        loop.reduced = reduced_in(loop, fused.axes)
        loop.label |= dict.fromkeys(tensor.label)
        self.fused[tensor] = Fused(loop.add(op.kind, tensor.dtype, fused.term), fused.axes)
        if len(loop.reduced) < len(chosen):
            self._reduce_partials(tensor, op)

    def _reduce_partials(self, tensor: Tensor, op: ops.Reduce) -> None:
        """The loop has reduced each row, which threads can share. A second one reduces their results."""
        term, _ = self.fused[tensor]
        kept = tuple(term.loop.kept)
        partials = Tensor(ops.Input("partials"), (), tuple(term.loop.domain[axis] for axis in kept), tensor.dtype)
        self.fused[partials] = Fused(term, kept)
        loop, axes = _new_loop(partials.shape)
        rows = loop.load(self.place(partials), axes)
        loop.reduced, loop.label = tuple(loop.memory_order()), dict.fromkeys(tensor.label)
        self.fused[tensor] = Fused(loop.add(op.kind, tensor.dtype, rows), (None,) * tensor.ndim)


def _axes_key(shape: Shape, axes: Axes) -> Axes:
    return tuple(None if is_one(size) else axis for size, axis in zip(shape, axes, strict=True))


def _can_reduce(fused: Fused, shape: Shape, reduced: tuple[int, ...]) -> bool:
    loop = fused.term.loop
    is_full = len(long_axes(shape)) == len(loop.domain)
    return is_full and (loop.reduced == reduced or (loop.reduced is None and loop.is_open))
