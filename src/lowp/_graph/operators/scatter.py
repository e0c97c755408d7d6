"""A matrix with some of its rows replaced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lowp._cpu.kernels import Kernel
from lowp._cpu.ops.scatter import lower
from lowp._graph import ops, reference
from lowp._graph.primitives import INT64
from lowp._graph.tensor import Tensor, make
from lowp._spec.checks import check_dtype


def scatter(x: Tensor, places: Tensor, updates: Tensor) -> Tensor:
    """Row `places[i]` becomes `updates[i]`."""
    check_dtype("a scatter's places", places.dtype, [INT64])
    check_dtype("a scatter's updates", updates.dtype, [x.dtype])
    if x.ndim != 2 or places.ndim != 1 or updates.shape != (places.shape[0], x.shape[1]):
        raise ValueError(f"updates of shape {updates.shape} do not fit {places.shape} places in the shape {x.shape}")
    return make(Scatter(), [x, places, updates], x.shape, x.dtype)


@dataclass(frozen=True, eq=False)
class Scatter(ops.Operator):
    """The last of equal places wins. A place below 0 or past the end is an IndexError."""

    def define(self, inputs: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        x, places, updates = inputs
        sources = np.arange(len(x))
        reference.check_indices(places, len(x))
        np.maximum.at(sources, places, len(x) + np.arange(len(places)))
        return np.concatenate([x, updates])[sources]

    def prepare(self, kernel: Kernel, tensor: Tensor) -> ops.Native:
        return ops.Native("scatter", partial(lower, kernel.isa), Scatter)

    def contiguous_axis(self, number: int) -> int | None:
        return None if number == 1 else -1
