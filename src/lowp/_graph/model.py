"""A graph, ready to run."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowp._graph import ops, reference
from lowp._graph.sizes import Trace, bind
from lowp._graph.tensor import Source, Tensor


class Step(NamedTuple):
    """One line of `explain`."""

    operators: tuple[Source, ...]
    kernel: str
    seconds: float
    native: bool


class Model:
    """Computes `outputs` from `inputs`, for all shapes that keep the guards of `trace`. Threads may share it."""

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], trace: Trace | None = None) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self._trace = trace or Trace()

    def accepts(self, *arrays: np.ndarray) -> bool:
        """Whether the graph is right for these dtypes and shapes."""
        return self._bind(arrays) is not None

    def run(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """The outputs, in C order, sharing memory with nothing."""
        feeds = dict(zip(self.inputs, arrays, strict=True))
        return [np.array(y, order="C") for y in reference.run(self.outputs, feeds, self._checked_bindings(arrays))]

    def explain(self, *arrays: np.ndarray) -> list[Step]:
        """Runs the model, and times each step."""
        bindings = self._checked_bindings(arrays)
        values = dict(zip(self.inputs, arrays, strict=True))
        steps = []
        for tensor in reference.ordered(self.outputs):
            if tensor not in values:
                start = time.perf_counter()
                values[tensor] = reference.evaluate(tensor, [values[source] for source in tensor.inputs], bindings)
                if not isinstance(tensor.op, ops.Constant | ops.View):
                    steps.append(Step(tensor.label, type(tensor.op).__name__, time.perf_counter() - start, False))
        return steps

    def _bind(self, arrays: Sequence[np.ndarray]) -> dict[str, int] | None:
        if [array.dtype for array in arrays] != [tensor.dtype for tensor in self.inputs]:
            return None
        bindings = bind((tensor.shape for tensor in self.inputs), (array.shape for array in arrays))
        return bindings if bindings is not None and self._trace.holds(bindings) else None

    def _checked_bindings(self, arrays: Sequence[np.ndarray]) -> dict[str, int]:
        bindings = self._bind(arrays)
        if bindings is None:
            found = [f"{array.dtype} {array.shape}" for array in arrays]
            raise ValueError(f"this graph, of inputs {list(self.inputs)}, does not hold for {found}; build another")
        return bindings
