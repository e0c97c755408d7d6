"""Running sums along one axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lowp._cpu.kernels import Kernel
from lowp._cpu.ops.running_sum import lower
from lowp._graph import build
from lowp._graph.ops import Native, Operator
from lowp._graph.primitives import NUMBERS
from lowp._graph.sizes import count
from lowp._graph.tensor import Tensor, make
from lowp._spec.checks import check_dtype


def running_sum(x: Tensor, axis: int) -> Tensor:
    check_dtype("a running sum's input", x.dtype, NUMBERS)
    axis = build.check_axis(axis, x.ndim)
    matrices = build.reshape(x, (count(x.shape[:axis]), x.shape[axis], count(x.shape[axis + 1 :])))
    return build.reshape(make(RunningSum(), [matrices], matrices.shape, x.dtype), x.shape)


@dataclass(frozen=True, eq=False)
class RunningSum(Operator):
    """Along the middle of three axes, in order, from 0. Integers wrap."""

    def define(self, inputs: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        (x,) = inputs
        return x.cumsum(1, x.dtype) + x.dtype.type(0)

    def prepare(self, kernel: Kernel, tensor: Tensor) -> Native:
        return Native("running sum", partial(lower, kernel.isa), RunningSum)
