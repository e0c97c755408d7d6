"""Consecutive integers, which is how a symbolic size becomes a value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lowp._cpu.kernels import Kernel
from lowp._cpu.ops import count
from lowp._graph.ops import Native, Operator
from lowp._graph.primitives import INT64
from lowp._graph.sizes import Size, as_shape, form
from lowp._graph.tensor import Tensor, make


def consecutive(start: Size, length: Size) -> Tensor:
    return make(Count(*as_shape([start])), [], as_shape([length]), INT64)


@dataclass(frozen=True, eq=False)
class Count(Operator):
    """A vector of int64."""

    start: Size
    sized = ("start",)

    def define(self, inputs: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        return self.start + np.arange(shape[0], dtype=INT64)

    def prepare(self, kernel: Kernel, tensor: Tensor) -> Native:
        return Native("count", partial(count.lower, kernel.isa, self.start), form=(Count, form([self.start])))
