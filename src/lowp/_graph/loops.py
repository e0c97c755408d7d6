"""A *loop* is a step that computes many Maps and Reduces in one walk over their shared axes, its *domain*."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from lowp._graph.places import Place, merged, typical
from lowp._graph.sizes import Shape, is_one, is_zero
from lowp._graph.tensor import Source

FEW_COLUMNS = 4  # a guess: rows this short are slower than strided loads and stores

Axes: TypeAlias = "tuple[int | None, ...]"
"""For each axis of a tensor, the axis of the domain that it is, or was before a reduction. None is for a size of 1."""


@dataclass(eq=False, slots=True)
class Term:
    """One value of a loop. It has an element for each point of the domain, or for each that reductions keep."""

    loop: Loop
    primitive: str  # or a kind of reduction, "load", "constant" or "look_up"
    dtype: np.dtype
    inputs: tuple[Term, ...] = ()
    source: Place | None = None  # what a load reads, in the shape of the domain
    values: np.ndarray | None = None  # a constant, or a table
    stored: Place | None = None  # in the shape of the domain


class Fused(NamedTuple):
    """A tensor that a loop computes, and that need not be in memory."""

    term: Term
    axes: Axes

    @property
    def loop(self) -> Loop:
        return self.term.loop


@dataclass(eq=False)
class Loop:
    domain: Shape  # with no size of 1
    reduced: tuple[int, ...] | None = None  # the axes that all its reductions are over, in their order
    terms: list[Term] = field(default_factory=list)
    stores: list[tuple[Term, Place]] = field(default_factory=list)
    label: dict[Source, None] = field(default_factory=dict)
    order: list[int] | None = None  # of its axes, outermost first; set once the loop has its turn among the steps

    @property
    def is_open(self) -> bool:
        """Whether no step depends on it yet, so that it may still come to depend on any."""
        return self.order is None

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(len(self.domain)) if axis not in (self.reduced or ())]

    @property
    def loads(self) -> list[Place]:
        return [term.source for term in self.terms if term.source]

    @property
    def operands(self) -> list[Place]:
        return [*self.loads, *(place for _, place in self.stores)]

    def note(self, label: Iterable[Source]) -> None:
        """Records that the loop does the work of these nodes."""
        self.label |= dict.fromkeys(label)

    def add(self, primitive: str, dtype: np.dtype, *inputs: Term, values: np.ndarray | None = None) -> Term:
        self.terms.append(Term(self, primitive, dtype, inputs, values=values))
        return self.terms[-1]

    def load(self, place: Place, axes: Axes) -> Term:
        term = self.add("load", place.dtype)
        term.source = self.spread(place, axes)
        return term

    def spread(self, place: Place, axes: Axes) -> Place:
        """`place` in the shape of the domain."""
        strides = {
            axis: step for axis, step, size in zip(axes, place.strides, place.shape, strict=True) if not is_one(size)
        }
        return place._replace(shape=self.domain, strides=tuple(strides.get(i, 0) for i in range(len(self.domain))))

    def absorb(self, other: Loop) -> None:
        for term in other.terms:
            term.loop = self
        self.terms += other.terms
        self.label |= other.label
        self.reduced = other.reduced if self.reduced is None else self.reduced

    def memory_order(self) -> list[int]:
        """The axes, outermost first, as they lie in the first load that moves along all of them."""
        whole = (place for place in self.loads if not any(map(is_zero, place.strides)))
        return next((place.order for place in whole), list(range(len(self.domain))))

    def close(self) -> None:
        """Settles the order of the axes. The reduced ones go together: innermost, or else just outside that."""
        in_memory = self.memory_order()
        reduced = list(self.reduced or ())
        kept = [axis for axis in in_memory if axis not in reduced]
        if not reduced or in_memory[-1] in reduced:
            self.order = [*kept, *reduced]
        else:
            self.order = [*kept[:-1], *reduced, kept[-1]]

    @property
    def across(self) -> bool:
        """Whether each lane of a vector has a reduction of its own."""
        return bool(self.reduced and self.order and self.order[-1] not in self.reduced)

    def _reduced_walks(self, operands: list[Place]) -> list[Shape]:
        """The reduced axes, joined where they can be. If one is empty, it stands for them all."""
        walks = [self.walk(axis, operands) for axis in reversed(self.reduced or ())]
        return [walk for walk in walks if is_zero(walk[0])][:1] or merged(walks)

    def walk(self, axis: int, operands: list[Place]) -> Shape:
        """An axis's length, and then each operand's stride along it."""
        return (self.domain[axis], *(place.strides[axis] for place in operands))

    def reduces_along_one_stride(self, place: Place) -> bool:
        return len(self._reduced_walks([place])) <= 1

    def axes(self, operands: list[Place]) -> list[Shape]:
        """The columns, the rows and then any others. Each is its length, then each operand's stride."""
        assert self.order is not None
        unit = (1, *[0] * len(operands))
        walks = merged(self.walk(axis, operands) for axis in reversed(self.order) if axis in self.kept)
        if self.reduced is not None:
            (reduced,) = self._reduced_walks(operands) or [unit]
            walks.insert(1 if self.across else 0, reduced)
        # Short rows are walked as columns. A typical length of 0 is a difference of sizes, which may really be large.
        elif len(walks) > 1 and 0 < typical(walks[0][0]) <= FEW_COLUMNS < typical(walks[1][0]):
            walks[:2] = walks[1], walks[0]
        return walks + [unit] * (2 - len(walks))
