"""A graph, ready to run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowp._cpu.models import Executable
from lowp._graph import reference
from lowp._graph.lowering import Lowering
from lowp._graph.schedule import Schedule
from lowp._graph.sizes import Trace, bind
from lowp._graph.tensor import Source, Tensor

MAX_PROGRAMS = 64  # each is for one shape of the inputs


class Step(NamedTuple):
    """One line of `explain`."""

    operators: tuple[Source, ...]
    kernel: str
    seconds: float
    native: bool


def _decline(*arguments: object) -> None:
    """Stands in for a builtin."""


class Model:
    """Computes `outputs` from `inputs`, for all shapes that keep the guards of `trace`. Threads may share it.

    The first run chooses the kernel and packs the weights. `latest(None, *arrays)` is the last run's builtin. It gives
    the only output, or None if there are more or the arrays are not like that run's.
    """

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], trace: Trace | None = None) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self._trace = trace or Trace()
        self._lowering: Lowering | None = None
        self._programs: dict[tuple[tuple[int, ...], ...], Executable] = {}
        self.latest: Callable[..., Any] = _decline
        self._lock = threading.Lock()

    def accepts(self, *arrays: np.ndarray) -> bool:
        """Whether the graph is right for these dtypes and shapes."""
        return self._bind(arrays) is not None

    def run(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """The outputs, in C order, sharing memory with nothing."""
        try:
            result = self.latest(None, *arrays)
            return self._run_any(arrays) if result is None else [result]
        except (IndexError, OverflowError) as error:
            raise self._detailed(error, arrays) from None

    def _run_any(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        shapes = tuple([array.shape for array in arrays])
        program = self._programs.get(shapes)
        if program is None or (results := program.run(arrays)) is None:
            bindings, plain = self._checked(arrays)
            if not self.outputs:
                return []
            while program is None or (results := program.run(plain)) is None:  # as after `set_num_threads`
                program = self._prepared().executable(bindings)
                self._programs = dict([*self._programs.items(), (shapes, program)][-MAX_PROGRAMS:])
        self.latest = program.call or _decline
        return results

    def _detailed(self, error: Exception, arrays: Sequence[np.ndarray]) -> Exception:
        """Native code says only that it failed. The graph's definition also says with which value."""
        bindings, plain = self._checked(arrays)
        try:
            reference.run(self.outputs, dict(zip(self.inputs, plain, strict=True)), bindings)
        except type(error) as detailed:
            return detailed
        return error

    def explain(self, *arrays: np.ndarray) -> list[Step]:
        """Runs the model a few times, and gives each step's least time."""
        (bindings, plain), lowering, times = self._checked(arrays), self._prepared(), None
        while times is None:
            times = lowering.seconds(bindings, plain)
        steps = zip(lowering.steps, times, strict=True)
        return [Step(step.label, f"{lowering.kernel.name} {step.name}", seconds, True) for step, seconds in steps]

    def _prepared(self) -> Lowering:
        if self._lowering is None:
            with self._lock:
                self._lowering = self._lowering or Lowering(Schedule(self.inputs, self.outputs))
        return self._lowering

    def _bind(self, arrays: Sequence[np.ndarray]) -> dict[str, int] | None:
        if [array.dtype.newbyteorder("=") for array in arrays] != [tensor.dtype for tensor in self.inputs]:
            return None
        bindings = bind((tensor.shape for tensor in self.inputs), (array.shape for array in arrays))
        return bindings if bindings is not None and self._trace.holds(bindings) else None

    def _checked(self, arrays: Sequence[np.ndarray]) -> tuple[dict[str, int], list[np.ndarray]]:
        """The symbols' values, and the arrays as a program takes them."""
        bindings = self._bind(arrays)
        if bindings is None:
            found = [f"{array.dtype} {array.shape}" for array in arrays]
            raise ValueError(f"this graph, of inputs {list(self.inputs)}, does not hold for {found}; build another")
        pairs = zip(arrays, self.inputs, strict=True)
        # Two dtypes can be equal, as long and long long are, and yet be numbered differently.
        return bindings, [np.asarray(array, tensor.dtype, order="C").view(tensor.dtype) for array, tensor in pairs]
