"""A problem as a `BoxedProduct` of strided views, and the `DeviceProgram` that each device makes of one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lowp._spec.problem import Problem, Sizes, Spec
from lowp._spec.stages import FixedPoint, IntegerScale
from lowp.gpu._adapters import Adapter
from lowp.gpu._views import K, M, N, StridedView, dense_view, merge_axes

if TYPE_CHECKING:
    from lowp.gpu._device import Device, DeviceBuffer


@dataclass(frozen=True)
class Plan:
    """What `matmul` would do."""

    shape: tuple[int, ...]
    dtype: np.dtype
    adapter: Adapter
    kernel: str  # tiled, few_rows, mma or wgmma
    tile: tuple[int, int]  # the rows and columns that one workgroup computes
    dispatches: int

    @property
    def backend(self) -> str:
        return self.adapter.backend

    def __str__(self) -> str:
        return (
            f"result      {self.shape} {self.dtype}\n"
            f"adapter     {self.adapter}\n"
            f"kernel      {self.kernel}, {self.tile[0]}x{self.tile[1]} per workgroup\n"
            f"dispatches  {self.dispatches}"
        )


class FloatProblem(NamedTuple):
    """A checked `alpha * a @ b + beta * c`."""

    sizes: Sizes
    dtype: np.dtype
    alpha: float
    beta: float
    c_shape: tuple[int, ...] | None  # as a stack of matrices; None when c is not read


class BoxedProduct(NamedTuple):
    """A problem as a box and its views. Kernels read an 8-bit B as int8, so `table` has zero points for that."""

    problem: FloatProblem | Problem
    a: Spec
    b: Spec
    dtype: np.dtype  # of the result
    box: tuple[int, ...]
    views: dict[str, StridedView]  # a, b, out, and then c or the table's arrays
    table: dict[str, np.ndarray]  # int32 arrays that broadcast over the result; empty for floats
    prepared: bool  # whether B is as the device's `arrange` left it
    column_sums: np.ndarray | None  # of a prepared 8-bit B

    @property
    def nbytes(self) -> int:
        return math.prod(self.problem.sizes.shape) * self.dtype.itemsize

    @property
    def overflow_message(self) -> str | None:
        """None when every sum is sure to fit."""
        problem = self.problem
        return problem.output._overflow_message if isinstance(problem, Problem) and problem.may_overflow else None


class DeviceProgram(ABC):
    """A product planned for one device, to be run any number of times. It compiles and uploads on its first run."""

    def __init__(
        self, device: Device, product: BoxedProduct, kernel: str, tile: tuple[int, int], dispatches: int
    ) -> None:
        self.plan = Plan(product.problem.sizes.shape, product.dtype, device.adapter, kernel, tile, dispatches)
        self.reads_c = isinstance(product.problem, FloatProblem) and product.problem.c_shape is not None

    @abstractmethod
    def run(self, a: DeviceBuffer, b: DeviceBuffer, c: DeviceBuffer | None) -> DeviceBuffer:
        """Queues the product, and waits only where a sum might overflow. Call it through `Device.call`."""


def flip_of(dtype: np.dtype) -> int:
    """Flipping this bit of a code subtracts it, and leaves an int8."""
    return 128 if dtype == np.uint8 else 0


def as_signed(codes: np.ndarray) -> np.ndarray:
    return (codes ^ flip_of(codes.dtype)).view(np.int8)


def _table_of(problem: Problem) -> dict[str, np.ndarray]:
    stage, weights = problem.output, problem.weights
    table = {
        "a_zero_point": problem.a_zero_point.values,
        "b_zero_point": weights.zero_point.values - flip_of(weights.dtype),
        "bias": weights.bias.values if weights.bias else 0,
        "multiplier": 0,
        "right_shift": 0,
        "offset": 0,
    }
    if isinstance(stage, FixedPoint | IntegerScale):
        offset = stage.zero_point if isinstance(stage, FixedPoint) else stage.offset
        table |= {"multiplier": stage.multiplier, "right_shift": stage.right_shift, "offset": offset}
    return {name: np.asarray(values, np.int32) for name, values in table.items()}


def make_program(
    device: Device,
    a: Spec,
    b: Spec,
    problem: FloatProblem | Problem,
    *,
    prepared: bool = False,
    column_sums: np.ndarray | None = None,
) -> DeviceProgram:
    sizes = problem.sizes
    itemsize = a.dtype.itemsize
    axes = len(problem.sizes.batch)
    dtype = problem.dtype if isinstance(problem, FloatProblem) else problem.output.dtype
    device.check_fits("a", a.shape, math.prod(a.shape) * itemsize)
    device.check_fits("b", b.shape, math.prod(b.shape) * itemsize)
    device.check_fits("the result", sizes.shape, math.prod(sizes.shape) * dtype.itemsize)

    views = {
        "a": dense_view(itemsize, a.shape, axes, constant_along=N),
        "b": dense_view(itemsize, (*b.shape[:-2], sizes.k, sizes.n), axes, constant_along=M),
        "out": dense_view(dtype.itemsize, (*sizes.batch, sizes.m, sizes.n), axes, constant_along=K),
    }
    if isinstance(problem, FloatProblem):
        table = {}
        views["c"] = dense_view(itemsize, problem.c_shape or (), axes, constant_along=K)
    else:
        table = _table_of(problem)
    for name, values in table.items():
        views[name] = dense_view(values.itemsize, values.shape, axes, constant_along=K)
    box, views = merge_axes((*sizes.batch, sizes.m, sizes.k, sizes.n), views)
    return device.program(BoxedProduct(problem, a, b, dtype, box, views, table, prepared, column_sums))
