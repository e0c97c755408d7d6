"""How a checked product will run on a device: its kernel, tile and blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lowp._spec.problem import Problem, Spec
from lowp.gpu._adapters import Adapter
from lowp.gpu._arguments import FloatProblem, Operand
from lowp.gpu._arithmetic import Arithmetic, arithmetic_of
from lowp.gpu._blocks import K, M, N, View, choose_steps, count_dispatches, dense_view, merge_axes
from lowp.gpu._device import Device
from lowp.gpu._panels import panel_view
from lowp.gpu._tiles import Tile, choose_tile

# Multiplies in one dispatch, since drivers reset a GPU that is busy for seconds. Guesses, for a fraction of a second.
_MAX_WORK_DISCRETE = 2**37
_MAX_WORK = 2**31


@dataclass(frozen=True)
class Plan:
    """What `matmul` would do."""

    shape: tuple[int, ...]
    dtype: np.dtype
    adapter: Adapter
    kernel: str  # tiled or few_rows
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


class Schedule(NamedTuple):
    """A plan in full."""

    device: Device
    shape: tuple[int, ...]
    arithmetic: Arithmetic
    tile: Tile
    panels: bool  # whether B is in the layout of _panels.py
    box: tuple[int, ...]
    steps: tuple[int, ...]
    views: dict[str, View]  # a, b, out, and then c or the table's arrays

    def summary(self) -> Plan:
        tile, dispatches = self.tile, count_dispatches(self.box, self.steps)
        dtype = self.arithmetic.result_dtype
        return Plan(self.shape, dtype, self.device.adapter, tile.kernel, (tile.rows, tile.columns), dispatches)


def make_schedule(
    device: Device, a: Operand | Spec, b: Operand | Spec, problem: FloatProblem | Problem, *, panels: bool
) -> Schedule:
    sizes, limits, kind = problem.sizes, device.limits, device.adapter.kind
    arithmetic = arithmetic_of(problem)
    itemsize, result_itemsize, axes = a.dtype.itemsize, arithmetic.result_dtype.itemsize, len(sizes.batch)
    limits.check_fits("a", a.shape, math.prod(a.shape) * itemsize)
    limits.check_fits("b", b.shape, math.prod(b.shape) * itemsize)
    limits.check_fits("the result", sizes.shape, math.prod(sizes.shape) * result_itemsize)

    b_rows = dense_view(itemsize, (*b.shape[:-2], sizes.k, sizes.n), axes, constant_along=M)
    views = {
        "a": dense_view(itemsize, a.shape, axes, constant_along=N),
        "b": panel_view(axes, sizes.k, b.dtype) if panels else b_rows,
        "out": dense_view(result_itemsize, (*sizes.batch, sizes.m, sizes.n), axes, constant_along=K),
    }
    if isinstance(problem, FloatProblem):
        views["c"] = dense_view(itemsize, problem.c_shape or (), axes, constant_along=K)
    for name, values in arithmetic.table.items():
        views[name] = dense_view(values.itemsize, values.shape, axes, constant_along=K)

    box, views = merge_axes((*sizes.batch, sizes.m, sizes.k, sizes.n), views)
    tile = choose_tile(kind, limits.threads, limits.workgroup_bytes, math.prod(box[:M]), box[M], box[N])
    a_view, b_view, out_view, *others = views.values()
    max_work = _MAX_WORK_DISCRETE if kind == "discrete" else _MAX_WORK
    steps = choose_steps(box, [[a_view], [b_view], [out_view], others], tile, limits, max_work)
    return Schedule(device, sizes.shape, arithmetic, tile, panels, box, steps, views)
