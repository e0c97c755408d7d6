"""A graph, ready to plan."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lowp._cache import Cache
from lowp._cpu import models as cpu
from lowp._graph import ops
from lowp._graph.lowering import Lowering
from lowp._graph.operators.float_layer import with_weights_packed
from lowp._graph.rewriting import rewritten, with_sizes
from lowp._graph.schedule import Schedule
from lowp._graph.sizes import Size, Trace, bind, is_fixed
from lowp._graph.tensor import Source, Tensor, constant, placeholder
from lowp._spec.symbols import Assumptions

MAX_PLANS = 16  # each is for a range of sizes and a count of threads


class Step(NamedTuple):
    """One line of `explain`."""

    operators: tuple[Source, ...]
    kernel: str
    seconds: float
    native: bool


class Model:
    """Computes `outputs` from `inputs`, for all sizes that keep the guards of `trace`. Threads may share it.

    Its *arguments* are an array for each input, and then an integer for each of `numbers`, which are symbols.
    Its first plan for a kernel packs the weights.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        trace: Trace | None = None,
        numbers: Sequence[Size] = (),
    ) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self._numbers = tuple(numbers)
        self._trace = trace or Trace()
        self._lowerings: Cache[tuple[cpu.Kernel, int], Lowering] = Cache(2)
        self._plans: Cache[int, tuple[cpu.Team | None, cpu.BoundPlan]] = Cache(MAX_PLANS)

    def accepts(self, *arguments: Any) -> bool:
        """Whether the graph is right for these dtypes, shapes and numbers."""
        return self.bind(arguments) is not None

    def bind(self, arguments: Sequence[Any]) -> dict[str, int] | None:
        """The symbols' values, if the graph is right for these arguments."""
        arrays, numbers = arguments[: len(self.inputs)], arguments[len(self.inputs) :]
        dtypes = [array.dtype.newbyteorder("=") if isinstance(array, np.ndarray) else "object" for array in arrays]
        if dtypes != [tensor.dtype for tensor in self.inputs]:
            return None
        symbols = bind([*(x.shape for x in self.inputs), self._numbers], [*(x.shape for x in arrays), numbers])
        if symbols is None or not Assumptions(self._trace, symbols).keeps(self._trace.first.guards):
            return None
        return symbols

    def plan(
        self, arguments: Sequence[Any], kernel: cpu.Kernel, machine: cpu.Machine, timed: bool = False, in_place: int = 0
    ) -> cpu.ModelPlan:
        """It holds for these arguments, and for all others that keep its guards.

        `timed` is as `Lowering.plan`'s, and `in_place` as `Schedule`'s.
        """
        symbols = self.bind(arguments)
        if symbols is None:
            found = [f"{x.dtype} {x.shape}" if isinstance(x, np.ndarray) else x for x in arguments]
            raise ValueError(f"this graph, of inputs {list(self.inputs)}, does not hold for {found}; build another")
        lowering = self._lowering(kernel, in_place)
        interface = cpu.Interface([cpu.ArraySpec(x.shape, x.dtype) for x in self.inputs], self._numbers)
        with self._trace.assuming(symbols) as assumed:
            return lowering.plan(machine, interface, [self._trace.first, assumed], timed)

    def run(self, *arguments: Any, team: cpu.Team | None = None) -> list[np.ndarray]:
        """The outputs, in C order, sharing memory with nothing. A session has a `Runner` for this."""
        plain = list(map(as_plans_take, arguments))
        results = self._run_known(team, plain)
        while results is None:
            bound = cpu.BoundPlan.of(partial(self.plan, plain, cpu.choose_kernel(None)), team)
            self._plans.add((team, bound))
            if (results := bound.run(*plain)) is None:
                bound.check_outdated()
        return results

    def try_run(self, team: cpu.Team | None, *arguments: Any) -> list[np.ndarray] | None:
        """As `run`, or None if the graph is not right for these arguments."""
        results = self._run_known(team, arguments)
        return self.run(*arguments, team=team) if results is None and self.accepts(*arguments) else results

    def _run_known(self, team: cpu.Team | None, arguments: Sequence[Any]) -> list[np.ndarray] | None:
        for its_team, bound in self._plans.newest:
            if its_team == team and (results := bound.run(*arguments)) is not None:
                return results
        return None

    def explain(self, *arguments: Any, kernel: cpu.Kernel | None = None, team: cpu.Team | None = None) -> list[Step]:
        """Runs the model a few times, and gives each step's least time."""
        plain, kernel = list(map(as_plans_take, arguments)), kernel or cpu.choose_kernel(None)
        times = cpu.time_steps(partial(self.plan, plain, kernel, timed=True), team, plain)
        steps = zip(self._lowering(kernel).steps, times, strict=True)
        return [Step(step.label, f"{kernel.name} {step.name}", seconds, True) for step, seconds in steps]

    def _lowering(self, kernel: cpu.Kernel, in_place: int = 0) -> Lowering:
        return self._lowerings.fetch((kernel, in_place), lambda: Lowering(self._schedule(in_place), kernel))

    def _schedule(self, in_place: int) -> Schedule:
        tensors = [*self.inputs, *self.outputs]
        if substitute := self._trace.substitution():
            tensors = rewritten(tensors, partial(with_sizes, substitute))
        tensors = rewritten(tensors, lambda tensor: with_weights_packed(_with_constant_product_folded(tensor)))
        return Schedule(tensors[: len(self.inputs)], tensors[len(self.inputs) :], in_place)


def _with_constant_product_folded(tensor: Tensor) -> Tensor:
    """Folds a float product of constants with native code. `folded` leaves large ones, as NumPy is too slow."""
    values = [source.value for source in tensor.inputs]
    if not isinstance(tensor.op, ops.MatMul) or not is_fixed(tensor.shape) or any(x is None for x in values):
        return tensor
    inputs = [placeholder("operand", source.shape, source.dtype) for source in tensor.inputs]
    return constant(Model(inputs, [Tensor(tensor.op, tuple(inputs), tensor.shape, tensor.dtype)]).run(*values)[0])


def as_plans_take(argument: Any) -> Any:
    """An array in C order, with the dtype that NumPy usually gives its kind and size.

    Plans tell apart dtypes that NumPy calls equal, such as C's long and long long.
    """
    if not isinstance(argument, np.ndarray) or argument.dtype.kind not in "biuf":
        return argument
    dtype = np.dtype(argument.dtype.name)
    plain = np.asarray(argument, dtype, order="C")
    return plain if plain.dtype.num == dtype.num else plain.view(dtype)
