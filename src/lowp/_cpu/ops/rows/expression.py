"""All that a row kernel's code depends on. Sizes, strides and the values of constants are its job's data."""

from __future__ import annotations

from typing import NamedTuple

LANES = 16  # of a reduction; the order of a sum of floats depends on it
REDUCTIONS = ("sum", "max", "min")

# Which element of an operand the next column has.
SAME = "same"
NEXT = "next"
STRIDED = "strided"


class ExpressionNode(NamedTuple):
    """One value: a primitive or a reduction of earlier nodes, a "load", a "constant", or a "look_up" in 256 entries."""

    primitive: str
    dtype: str  # NumPy's name
    inputs: tuple[int, ...] = ()
    slot: int = 0  # which operand is loaded, or at which byte of the constants a value or a table is


class Access(NamedTuple):
    """How an operand lies over the matrix."""

    moves_by_row: bool
    next_column: str


class Store(NamedTuple):
    node: int
    operand: int


class Expression(NamedTuple):
    """It runs over a batch of matrices, with columns in the lanes of vectors."""

    nodes: tuple[ExpressionNode, ...]
    stores: tuple[Store, ...]
    operands: tuple[Access, ...]
    across: bool = False  # whether reductions go down each column, and not along each row

    @property
    def reduces(self) -> bool:
        return any(node.primitive in REDUCTIONS for node in self.nodes)


class Passes:
    """When each node is computed. A *pass* goes along the reduced axis, and the next can use what it reduced.

    A *streaming* node has a value for each element of a pass. The others are computed between passes.
    """

    def __init__(self, expression: Expression) -> None:
        nodes, operands = expression.nodes, expression.operands
        # For each operand, whether a pass moves through it.
        self.moving = [access.moves_by_row if expression.across else access.next_column != SAME for access in operands]
        # For each node:
        self.streams: list[bool] = []
        self.varies: list[bool] = []  # whether it differs from place to place within a matrix
        self.turn: list[int] = []  # the pass in which, or before which, it is computed
        for primitive, _, inputs, slot in nodes:
            reduces = primitive in REDUCTIONS
            if primitive == "load":
                self.streams.append(self.moving[slot])
                self.varies.append(operands[slot] != Access(moves_by_row=False, next_column=SAME))
            else:
                self.streams.append(not reduces and any(self.streams[index] for index in inputs))
                self.varies.append(reduces or any(self.varies[index] for index in inputs))
            self.turn.append(max((self.turn[index] for index in inputs), default=0) + reduces)
        self.count = max(self.turn) + 1

        # A streaming node that a later pass needs too is *kept* in scratch. To keep few, each waits for its first use.
        uses: list[list[int]] = [[] for _ in nodes]
        for index, node in reversed(list(enumerate(nodes))):
            if self.streams[index] and uses[index]:
                self.turn[index] = min(uses[index])
            for source in node.inputs:
                uses[source].append(self.turn[index] - (node.primitive in REDUCTIONS))
        computed = (index for index, node in enumerate(nodes) if self.streams[index] and node.inputs)
        self.kept = [index for index in computed if max(uses[index], default=0) > self.turn[index]]
