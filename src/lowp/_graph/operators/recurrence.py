"""A recurrent layer whose cell is any elementwise function, which is all that sets an LSTM apart from a GRU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lowp._cpu.kernels import Kernel
from lowp._cpu.ops.recurrence import Cell, RecurrentWeights
from lowp._cpu.ops.rows.expression import ExpressionNode
from lowp._graph import build, functions, ops, reference
from lowp._graph.primitives import FLOAT32, INT32
from lowp._graph.tensor import Tensor, constant, make, placeholder
from lowp._spec.checks import EIGHT_BIT, check_dtype
from lowp._spec.stages import Dequantize

MOST_UNITS = 2**15  # so that a sum of codes fits int32

CellFunction = Callable[[list[Tensor], list[Tensor], list[Tensor]], Sequence[Tensor]]
"""From the gates' products, the states and the inputs to the next states. Its constants are scalars."""


class GateWeights(NamedTuple):
    """(depth, columns) of float32, or of codes with a scale and a zero point for each column."""

    values: np.ndarray
    scale: np.ndarray | None = None
    zero_point: np.ndarray | None = None

    def times(self, x: Tensor) -> Tensor:
        """`x` times these weights. If they are codes, all of `x` is first quantized with one scale."""
        if self.scale is None:
            return build.matmul(x, constant(self.values))
        codes, scale, zero_point = functions.dynamic_quantize(x)
        zero_points: dict[str, Any] = {"a_zero_point": zero_point, "b_zero_point": self.zero_point}
        return build.product(codes, constant(self.values), **zero_points, output=Dequantize(self.scale), factor=scale)


def recurrence(function: CellFunction, weights: GateWeights, first: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """The states before the first step and after each, as (1 + steps, states, rows, units).

    `first` is (states, rows, units), and the first of them is the hidden one. The inputs are (steps, rows, units).
    """
    units, columns = weights.values.shape
    steps = inputs[0].shape[0]
    check_dtype("recurrent weights", weights.values.dtype, [FLOAT32] if weights.scale is None else EIGHT_BIT)
    if not 0 < units <= MOST_UNITS or columns % units or first.ndim != 3 or first.shape[2] != units:
        raise ValueError(
            f"recurrent weights of shape {weights.values.shape} must have 1 to {MOST_UNITS} units, "
            f"and fit states of shape {first.shape}"
        )
    operands = [first, *(build.broadcast(x, (steps, *first.shape[1:])) for x in inputs)]
    for operand in operands:
        check_dtype("a recurrence's operand", operand.dtype, [FLOAT32])
    counts = columns // units, int(first.shape[0]), len(inputs)
    products, states, others = ([placeholder("", (), FLOAT32) for _ in range(count)] for count in counts)
    op = Recurrence(weights, (*products, *states, *others), tuple(function(products, states, others)))
    return make(op, operands, (1 + steps, counts[1], first.shape[1], units), FLOAT32)


@dataclass(frozen=True, eq=False)
class Recurrence(ops.Operator):
    """The cell is a graph of Maps on scalars, from `loads` to `results`."""

    weights: GateWeights
    loads: tuple[Tensor, ...]
    results: tuple[Tensor, ...]

    def define(self, inputs: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        hidden = placeholder("hidden", shape[2:], FLOAT32)
        product, states = self.weights.times(hidden), [inputs[0]]
        for step in zip(*inputs[1:], strict=True):
            (products,) = reference.run([product], {hidden: states[-1][0]}, {})
            loaded = *np.split(products, products.shape[1] // shape[3], 1), *states[-1], *step
            states.append(np.stack(reference.run(self.results, dict(zip(self.loads, loaded, strict=True)), {})))
        return np.stack(states)

    def _cell(self) -> Cell:
        numbers = {tensor: number for number, tensor in enumerate(reference.ordered(self.results))}
        nodes = []
        for tensor in numbers:
            if isinstance(tensor.op, ops.Map):
                nodes.append(
                    ExpressionNode(tensor.op.primitive, tensor.dtype.name, tuple(numbers[x] for x in tensor.inputs))
                )
            elif tensor.value is not None:
                nodes.append(ExpressionNode("constant", tensor.dtype.name, slot=int(tensor.value.view(INT32))))
            else:
                nodes.append(ExpressionNode("load", tensor.dtype.name, slot=self.loads.index(tensor)))
        units, columns = self.weights.values.shape
        gates, results = columns // units, tuple(numbers[tensor] for tensor in self.results)
        return Cell(tuple(nodes), results, gates, len(self.loads) - gates - len(results))

    def prepare(self, kernel: Kernel, tensor: Tensor) -> ops.Native:
        return ops.Native("recurrence", RecurrentWeights(kernel.isa, self._cell(), *self.weights).lower)

    def contiguous_axis(self, number: int) -> int:
        return -1

    def is_quick_to_define(self, tensor: Tensor) -> bool:
        return False
