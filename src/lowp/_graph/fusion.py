"""Gathers Maps and Reduces into loops, and gives a tensor memory only when another step needs it.

A schedule hands over each tensor once, after its inputs. A loop is *open* until something needs one of its values in
memory. It is then closed: it takes its turn among the steps, and can load nothing new.
"""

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

# Both of these are guesses.
_MOST_TERMS = 400  # in a loop, so that compiling stays quick
_LEAST_PARTIAL_ROW = 32  # shorter rows are not worth reducing one by one

_Members = list[tuple[Tensor, Axes]]  # those of a Map's operands that one loop computes, and their axes in it


class OperatorStep(NamedTuple):
    """A step that is one operator. An operand is None if it is a constant that the operator keeps."""

    tensor: Tensor
    operands: tuple[Place | None, ...]
    result: Place


class Fusion:
    """The steps so far, in the order that they run, and where each tensor is: in a loop, in memory, or in both."""

    def __init__(self) -> None:
        self.steps: list[Loop | OperatorStep] = []
        self.places: dict[Tensor, Place] = {}
        self.fused: dict[Tensor, Fused] = {}
        self._loads: dict[tuple[Loop, Tensor, Axes], Term] = {}

    def finish(self) -> list[Loop | OperatorStep]:
        """The steps. Terms forget their loops, so that no cycle keeps a model's weights."""
        loops = {fused.loop for fused in self.fused.values()}
        loops.update(step for step in self.steps if isinstance(step, Loop))
        for loop in loops:
            for term in loop.terms:
                del term.loop
        return self.steps

    def alias(self, tensor: Tensor, equal_tensor: Tensor) -> None:
        """From now on, `tensor` is wherever `equal_tensor` is."""
        if equal_tensor in self.fused:
            self.fused[tensor] = self.fused[equal_tensor]
        else:
            self.places[tensor] = self.place(equal_tensor)

    # Memory

    def place(self, tensor: Tensor) -> Place:
        """Where the tensor lies in memory. If only a loop has it, that loop is closed and made to store it."""
        if tensor not in self.places:
            self.places[tensor] = self._stored(tensor) if tensor.value is None else Place.of(tensor.value)
        return self.places[tensor]

    def _stored(self, tensor: Tensor) -> Place:
        term, axes = self.fused[tensor]
        self._close(term.loop)
        if term.stored is None:
            term.stored = _room_in(term.loop, _spanned(tensor.shape, axes), term.dtype)
            term.loop.stores.append((term, term.stored))
        strides = tuple(0 if axis is None else term.stored.strides[axis] for axis in axes)
        return term.stored._replace(shape=tensor.shape, strides=strides)

    def _close(self, loop: Loop) -> None:
        """Gives an open loop its turn. A load whose reduced axes no one stride can walk is copied first."""
        if not loop.is_open:
            return
        loop.close()
        for term in loop.terms:
            if term.source and not loop.reduces_along_one_stride(term.source):
                term.source = self.copy(term.source, loop.order, loop.label)
        self.steps.append(loop)

    def copy(self, source: Place, order: Sequence[int] | None, label: Iterable[Source]) -> Place:
        """New memory with the same elements. `order` is as for `Place.new`."""
        target = Place.new(source.shape, source.dtype, order)
        self.move(source, target, label)
        return target

    def move(self, source: Place, target: Place, label: Iterable[Source]) -> None:
        loop, axes = _new_loop(target.shape)
        loop.note(label)
        loop.stores.append((loop.load(source, axes), loop.spread(target, axes)))
        self._close(loop)

    def fill(self, target: Place, value: np.generic, label: Iterable[Source]) -> None:
        self.move(Place.of(np.array(value)).broadcast(target.shape), target, label)

    def write(self, tensor: Tensor, target: Place, label: Iterable[Source]) -> None:
        """Puts `tensor` in `target`: straight from its loop, if that walks memory in the same order."""
        fused = self.fused.get(tensor)
        if fused and fused.loop.is_open:
            spread = fused.loop.spread(target, fused.axes)
            if _stores_in_order(fused.loop, spread):
                fused.loop.stores.append((fused.term, spread))
                self._close(fused.loop)
                return
        self.move(self.place(tensor), target, label)

    # Views

    def view(self, tensor: Tensor) -> bool:
        """Keeps a view in its input's loop if it only renames axes, and says whether it did."""
        source = self.fused.get(tensor.inputs[0])
        if source is None or (axes := _renamed_axes(tensor, source.axes)) is None:
            return False
        self.fused[tensor] = Fused(source.term, axes)
        return True

    # Maps

    def map(self, tensor: Tensor, primitive: str, operands: Sequence[Tensor], table: np.ndarray | None = None) -> None:
        """Adds a Map to the loop of one of its operands if it can, and joins the other operands' loops to that."""
        members_by_loop = self._members_by_loop(operands)
        loop, axes = _host(tensor.shape, operands, members_by_loop) or _new_loop(tensor.shape)
        for other, members in members_by_loop.items():
            if other is not loop and _can_absorb(loop, other) and _all_agree(members, axes):
                loop.absorb(other)
        terms = [self._term(loop, axes, tensor.shape, operand) for operand in operands]
        loop.note(tensor.label)
        self.fused[tensor] = Fused(loop.add(primitive, tensor.dtype, *terms, values=table), axes)

    def _members_by_loop(self, operands: Sequence[Tensor]) -> dict[Loop, _Members]:
        found: dict[Loop, _Members] = {}
        for operand in operands:
            if fused := self.fused.get(operand):
                found.setdefault(fused.term.loop, []).append((operand, fused.axes))
        return found

    def _term(self, loop: Loop, axes: Axes, shape: Shape, operand: Tensor) -> Term:
        """An operand as a value of `loop`: one that it computes, a constant, or a load that its Maps share."""
        if (fused := self.fused.get(operand)) and fused.term.loop is loop:
            return fused.term
        if _is_scalar(operand):
            return loop.add("constant", operand.dtype, values=operand.value)
        key = loop, operand, _without_unit_axes(shape, axes)
        if key not in self._loads:
            self._loads[key] = loop.load(self.place(operand).broadcast(shape), axes)
        return self._loads[key]

    # Reductions

    def reduce(self, tensor: Tensor, op: ops.Reduce) -> None:
        """Adds a Reduce to the loop of its input if it can, and otherwise to a new loop that loads the input."""
        (source,) = tensor.inputs
        reduction = _Reduction.of(op, source)
        fused = self.fused.get(source)
        if fused is None or not reduction.can_join(fused):
            fused = self._loaded(source, is_shared=bool(reduction.axes))
        loop = fused.loop
        loop.reduced = reduction.axes_in(fused)
        loop.note(tensor.label)
        self.fused[tensor] = Fused(loop.add(op.kind, tensor.dtype, fused.term), fused.axes)
        if len(loop.reduced) < len(reduction.axes):
            self._reduce_partials(tensor, op)

    def _loaded(self, tensor: Tensor, is_shared: bool) -> Fused:
        """The tensor in a new loop. If that `is_shared`, the tensor's later readers may join it."""
        loop, axes = _new_loop(tensor.shape)
        fused = Fused(loop.load(self.place(tensor), axes), axes)
        if is_shared:
            fused.term.stored = fused.term.source
            self.fused[tensor] = fused
        return fused

    def _reduce_partials(self, tensor: Tensor, op: ops.Reduce) -> None:
        """The loop has reduced each row, which threads can share. A second one reduces their results."""
        by_row = self.fused[tensor]
        kept = tuple(by_row.loop.kept)
        shape = tuple(by_row.loop.domain[axis] for axis in kept)
        partials = Tensor(ops.Input("partials"), (), shape, tensor.dtype)
        self.fused[partials] = Fused(by_row.term, kept)
        rows = self._loaded(partials, is_shared=False)
        loop = rows.loop
        loop.reduced = tuple(loop.memory_order())
        loop.note(tensor.label)
        self.fused[tensor] = Fused(loop.add(op.kind, tensor.dtype, rows.term), (None,) * tensor.ndim)


# The rest of this file makes the decisions. None of it changes a loop that exists.


def _new_loop(shape: Shape) -> tuple[Loop, Axes]:
    """A loop over the long axes of `shape`, and where each of the shape's axes is in it."""
    numbers = {axis: number for number, axis in enumerate(long_axes(shape))}
    return Loop(tuple(shape[axis] for axis in numbers)), tuple(map(numbers.get, range(len(shape))))


def _spanned(shape: Shape, axes: Axes) -> list[int | None]:
    """The axes of a loop along which a tensor of this shape varies."""
    return [axes[axis] for axis in long_axes(shape)]


def _without_unit_axes(shape: Shape, axes: Axes) -> Axes:
    return tuple(None if is_one(size) else axis for size, axis in zip(shape, axes, strict=True))


def _room_in(loop: Loop, spanned: Sequence[int | None], dtype: np.dtype) -> Place:
    """Memory for a value of a closed loop, in the order that the loop walks."""
    shape = tuple(size if axis in spanned else 1 for axis, size in enumerate(loop.domain))
    return loop.spread(Place.new(shape, dtype, loop.order), tuple(range(len(shape))))


def _stores_in_order(loop: Loop, target: Place) -> bool:
    """Whether the loop's innermost steps would write neighbouring elements of `target`."""
    moving = [axis for axis in loop.memory_order() if not is_zero(target.strides[axis])]
    return loop.reduces_along_one_stride(target) and (not moving or target.is_contiguous_along(moving[-1]))


def _long_sizes(shape: Shape) -> Shape:
    return tuple(shape[axis] for axis in long_axes(shape))


def _renamed_axes(view: Tensor, source_axes: Axes) -> Axes | None:
    """A view's axes in its input's loop, if it only reorders axes, or adds and drops those of size 1."""
    (source,) = view.inputs
    if isinstance(view.op, ops.Transpose):
        return tuple(source_axes[axis] for axis in view.op.axes)
    if not isinstance(view.op, ops.Reshape):
        return None
    if same(source.shape, view.shape):
        return source_axes
    if not same(_long_sizes(source.shape), _long_sizes(view.shape)):
        return None
    spanned = iter(_spanned(source.shape, source_axes))
    return tuple(None if is_one(size) else next(spanned) for size in view.shape)


def _host(shape: Shape, operands: Sequence[Tensor], members_by_loop: dict[Loop, _Members]) -> tuple[Loop, Axes] | None:
    """The first of the operands' loops that can also compute a Map of this `shape`, and the Map's axes in it."""
    for loop, members in members_by_loop.items():
        for member, member_axes in members:
            axes = (None,) * (len(shape) - len(member_axes)) + member_axes
            spanned = _spanned(shape, axes)
            if (
                (member.shape is shape or _has_sizes(loop, shape, axes))
                and _is_whole_or_reduced(loop, spanned)
                and (loop.is_open or _may_join_late(spanned, members, operands))
                and len(loop.terms) < _MOST_TERMS
                and _all_agree(members, axes)
            ):
                return loop, axes
    return None


def _has_sizes(loop: Loop, shape: Shape, axes: Axes) -> bool:
    """Whether each long axis of `shape` is an axis of the loop, and has its size."""
    return all((own := axes[axis]) is not None and equal(shape[axis], loop.domain[own]) for axis in long_axes(shape))


def _is_whole_or_reduced(loop: Loop, spanned: Sequence[int | None]) -> bool:
    """A loop's values vary along all of its axes, or along just those that its reductions keep."""
    return len(spanned) == len(loop.domain) or set(spanned) == set(loop.kept)


def _may_join_late(spanned: Sequence[int | None], members: _Members, operands: Sequence[Tensor]) -> bool:
    """Whether a closed loop may take a Map.

    The Map must load nothing new. It must also give one element, since an early result is kept for longer.
    """
    return not spanned and len(members) + sum(map(_is_scalar, operands)) == len(operands)


def _is_scalar(tensor: Tensor) -> bool:
    return isinstance(tensor.op, ops.ConstantArray) and tensor.op.value.size == 1


def _all_agree(members: _Members, axes: Axes) -> bool:
    """Whether broadcasting each member against a result with these `axes` keeps the axes that it has in its loop."""
    return all(
        own == axes or all(own[axis] == axes[axis - member.ndim] for axis in long_axes(member.shape))
        for member, own in members
    )


def _can_absorb(loop: Loop, other: Loop) -> bool:
    return (
        loop.is_open
        and other.is_open
        and same(other.domain, loop.domain)
        and (None in (loop.reduced, other.reduced) or loop.reduced == other.reduced)
        and len(loop.terms) + len(other.terms) < _MOST_TERMS
    )


class _Reduction(NamedTuple):
    """What a Reduce asks of the loop that computes it."""

    axes: list[int]  # of its input, without those of size 1
    rank: int  # how many long axes its input has
    in_any_order: bool  # only a sum of floats depends on the order of its elements

    @classmethod
    def of(cls, op: ops.Reduce, source: Tensor) -> _Reduction:
        axes = [axis for axis in op.axes if not is_one(source.shape[axis])]
        return cls(axes, len(long_axes(source.shape)), op.kind != "sum" or source.dtype != FLOAT32)

    def can_join(self, source: Fused) -> bool:
        """Whether its input's loop can compute it. All of a loop's reductions are over the same axes."""
        loop = source.loop
        if not self.axes or self.rank != len(loop.domain):
            return False
        return loop.is_open if loop.reduced is None else loop.reduced == self.axes_in(source)

    def axes_in(self, source: Fused) -> tuple[int, ...]:
        """The loop's axes to reduce, in order. Where all elements become one, these may be only some of them."""
        loop = source.loop
        wanted = tuple(number for axis in self.axes if (number := source.axes[axis]) is not None)
        if not self.in_any_order:
            return wanted
        may_be_partial = len(self.axes) == self.rank > 1
        if loop.reduced and (may_be_partial or set(loop.reduced) == set(wanted)):
            return loop.reduced
        ordered = tuple(axis for axis in loop.memory_order() if axis in wanted)
        if may_be_partial and typical(loop.domain[ordered[-1]]) >= _LEAST_PARTIAL_ROW:
            return ordered[-1:]
        return ordered
